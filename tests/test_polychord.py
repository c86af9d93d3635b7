"""PolyChord: the real library where it is installed, and stand-ins for its failures."""

import dataclasses
import importlib.util
import sys
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import bnnz
from bnnz._backends.base import make_sampler
from bnnz._backends.evidence.polychord import child, resume
from bnnz._backends.evidence.polychord.run import (
    _check_against,
    _PolyChordSampler,
    export_likelihood,
    read_run,
)
from bnnz._compile.options import PLAIN_OPTIONS
from bnnz._diagnostics.report import Check
from bnnz._results.result import parts_of
from bnnz._running.preparation import prepare
from tests.problems import (
    Conjugate,
    assert_anesthetic_agrees,
    assert_evidence,
    failed,
    fit,
    fit_function,
    needs_polychord,
    paper_network,
    reference,
)

PROBLEM = Conjugate()
TRAIN, _ = bnnz.datasets.boston(split=7)


def test_the_default_sizes_are_the_papers(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: True)
    target, _ = prepare(bnnz.MLP((2,)), *TRAIN, None)
    assert make_sampler(bnnz.PolyChord(), target).settings == bnnz.PolyChord(
        num_live=1000, num_repeats=180
    )


def test_exported_function_is_the_likelihood_of_the_cube():
    target, _ = prepare(paper_network("", "single"), *TRAIN, None)
    function = jax.export.deserialize(bytearray(export_likelihood(target))).call
    cube = np.random.default_rng(0).uniform(size=16)
    weights = stats.norm.ppf(cube[1:15]) / stats.expon.ppf(cube[0]) ** 0.5
    noise = stats.expon.ppf(cube[15]) ** -0.5
    exact = stats.norm.logpdf(TRAIN.y, TRAIN.x @ weights[:13] + weights[13], noise).sum()
    assert function(stats.norm.ppf(cube).astype(np.float32)) == pytest.approx(exact, rel=1e-4)


@pytest.mark.parametrize("options", [PLAIN_OPTIONS, {"xla_no_such_option": True}])
def test_the_child_compiles_with_any_options_that_its_xla_knows(options):
    target, _ = prepare(PROBLEM.model, PROBLEM.x, PROBLEM.y, None)
    exported = jax.export.deserialize(bytearray(export_likelihood(target)))
    found = child._compiled(exported, options)(np.zeros(3, np.float32))
    assert found == pytest.approx(stats.norm.logpdf(PROBLEM.y, 0, 0.5).sum(), rel=1e-5)


def test_reading_a_run(tmp_path):
    rows = ["0.1 -0.1E+030 -0.1E+031", "0.4 -0.2E+001 -0.3E+001", "0.2 -0.3E+001 -0.1E+031"]
    rows += ["0.3 -0.1E+001 -0.1E+030", "0.9 -0.3E+001 -0.3E+001"]
    (tmp_path / "run").write_text("\n".join(rows))
    scores, contours = read_run(tmp_path / "run")
    np.testing.assert_array_equal(scores.ravel(), [0.1, 0.2, 0.4, 0.3])
    np.testing.assert_array_equal(contours.death, [-np.inf, -3, -2, -1])
    np.testing.assert_array_equal(contours.birth, [np.nan, np.nan, -3, -np.inf])
    np.testing.assert_array_equal(contours.num_live, [2, 2, 2, 1])


def test_absent(monkeypatch):
    monkeypatch.setitem(sys.modules, "pypolychord", None)
    with pytest.raises(bnnz.SamplingError, match=r"not installed.*non-commercial.*github"):
        PROBLEM.fit("polychord")


def test_too_few_live_points():
    with pytest.raises(ValueError, match="more live points than the model's 3 dimensions"):
        PROBLEM.fit(bnnz.PolyChord(num_live=3))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("raise ImportError('libchord.so is missing')", "failed to import.*libchord.so is missing"),
        ("import os; print('STOP: bad grades', flush=True); os._exit(0)", r"(?s)early.*bad grades"),
        ("import os; os.kill(os.getpid(), 9)", "exit status -9"),
    ],
    ids=["import error", "fortran stop", "killed"],
)
def test_failures_leave_the_caller_alive_and_no_files(source, message, tmp_path, monkeypatch):
    (tmp_path / "pypolychord.py").write_text(source)
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(scratch)
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    with pytest.raises(bnnz.SamplingError, match=message):
        PROBLEM.fit("polychord")
    assert not list(scratch.iterdir())


@needs_polychord
def test_conjugate_regression():
    result = PROBLEM.fit(bnnz.PolyChord(num_live=200))
    assert_evidence(result, PROBLEM.log_evidence())
    assert result.log_evidence == pytest.approx(
        result.diagnostics["polychord_log_evidence"], abs=0.1
    )
    assert_anesthetic_agrees(result)
    mean, sd = PROBLEM.predictive()
    np.testing.assert_allclose((result.predict(PROBLEM.test_x).mean - mean) / sd, 0, atol=0.2)
    assert PROBLEM.fit(bnnz.PolyChord(num_live=200)).log_evidence == result.log_evidence


@needs_polychord
@pytest.mark.parametrize(
    ("function", "exact"),
    [
        (lambda theta, _: -3 + 0 * theta[0], -3),
        (lambda theta, _: jnp.where(theta[0] > 0, 0.0, -jnp.inf), np.log(0.5)),
        (lambda theta, _: jnp.where(theta[0] > 0, 0.0, -2.0), np.log((1 + np.exp(-2)) / 2)),
        (lambda theta, _: jnp.where(theta[0] > 0, -4 * theta[1] ** 2, -jnp.inf), -np.log(6)),
    ],
    ids=["constant", "half excluded", "two levels", "half a bell"],
)
def test_plateaus(function, exact):
    assert_evidence(fit_function(function, bnnz.PolyChord(num_live=400)), exact)


@needs_polychord
def test_an_interrupted_run_goes_on_from_its_dead_points(tmp_path, monkeypatch):
    backend, advance, saved = bnnz.PolyChord(num_live=200), _PolyChordSampler.advance, []

    def interrupt(self, state):
        if state.resume is not None and 0.3 < state.share < 1:
            saved.append(state)
            raise KeyboardInterrupt
        return advance(self, state)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(_PolyChordSampler, "advance", interrupt)
        PROBLEM.fit(backend, checkpoint=tmp_path / "run")
    resumed, whole = PROBLEM.fit(backend, checkpoint=tmp_path / "run"), PROBLEM.fit(backend)
    assert_evidence(resumed, PROBLEM.log_evidence())
    assert resumed.log_evidence != whole.log_evidence
    assert resumed.diagnostics["num_evaluations"] > saved[0].figures["num_evaluations"] > 0
    early = [result.weighted.log_likelihood[:400] for result in (resumed, whole)]
    np.testing.assert_allclose(*early, rtol=1e-12)
    monkeypatch.setattr(_PolyChordSampler, "_launch", None)
    assert PROBLEM.fit(backend, checkpoint=tmp_path / "run").log_evidence == resumed.log_evidence


@pytest.mark.slow
@needs_polychord
@pytest.mark.parametrize("prior", ["fixed", "single", "layer"])
def test_linear_models(prior):
    result = fit(paper_network("", prior), *TRAIN, backend=bnnz.PolyChord(num_live=200))
    assert "annealing" not in failed(result)
    assert_evidence(
        result, reference("linear_exact").set_index("split").loc[7, f"log_evidence_{prior}"]
    )


@needs_polychord
@pytest.mark.filterwarnings("ignore::bnnz.SamplingWarning")
def test_a_run_that_is_two_nats_high_fails_the_check_against_annealing(monkeypatch):
    outcome_of = _PolyChordSampler._outcome

    def raised(self, state):
        outcome = outcome_of(self, state)
        return dataclasses.replace(outcome, log_evidence=outcome.log_evidence + 2)

    monkeypatch.setattr(_PolyChordSampler, "_outcome", raised)
    assert set(failed(PROBLEM.fit(bnnz.PolyChord(num_live=200)))) == {"annealing"}


def test_an_annealing_run_that_failed_a_check_confirms_nothing():
    own = parts_of(PROBLEM.fit(bnnz.SMC())).outcome
    assert _check_against(own, own).ok
    check = _check_against(own, own.adding([Check("modes", False, 0.0, "", "")]))
    assert not check.ok and "`modes`" in check.finding


@pytest.mark.slow
@needs_polychord
@pytest.mark.filterwarnings("ignore::bnnz.SamplingWarning")
def test_a_run_on_a_hierarchical_network_is_right_or_flagged():
    """Such runs are usually several nats high."""
    result = fit(paper_network("2", "layer"), *TRAIN, backend=bnnz.PolyChord(num_live=100))
    is_right = abs(result.log_evidence + 142.22) < 3 * result.log_evidence_error
    assert is_right or "annealing" in failed(result)


def test_a_checkpoint_leaves_out_the_phantom_points(tmp_path):
    head = (
        "=== Number of phantom points in each cluster ===\n{:12}\n=== live points ===\n---\n 1.5\n"
    )
    tail = "=== phantom points ===\n---\n{}=== weighted posterior points ===\n---\n"
    (tmp_path / "run").write_text((head + tail).format(1000, " 0.25\n" * 1000))
    resume.write(tmp_path / "again", resume.read(tmp_path / "run"))
    assert (tmp_path / "again").read_text() == (head + tail).format(0, "")
