"""Resuming a run, and refusing another's checkpoint. test_processes.py kills real processes."""

import contextlib
import errno
import itertools
import os

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import bnnz
from bnnz._kernels.population import Points
from bnnz._running import checkpoint, driver, job
from bnnz._running.packing import pack, unpack
from bnnz._running.pool import worker
from tests.problems import Conjugate, assert_identical, fit

PROBLEM = Conjugate()
QUICK = bnnz.MAP(num_steps=3000)
pytestmark = pytest.mark.filterwarnings("ignore::bnnz.SamplingWarning")


@contextlib.contextmanager
def interrupted(after=None, each_step=lambda: None):
    """Press Ctrl-C once `after` steps are done. Yields a list with an entry for each step."""
    steps, run_round = [], driver._run_round

    def watch(replicates, *rest):
        advance = replicates.advance_group

        def counted(states):
            if len(steps) == after:
                raise KeyboardInterrupt
            steps.append(each_step())
            return advance(states)

        replicates.advance_group = counted
        return run_round(replicates, *rest)

    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
        patch.setattr(driver, "_run_round", watch)
        patch.setattr(driver, "num_cores", lambda: 1)
        yield steps


def in_pieces(size, run):
    """The result of a run that is interrupted every `size` steps, and the steps that it took."""
    for attempt in range(100):
        with interrupted(size) as steps:
            return run(), attempt * size + len(steps)
    raise AssertionError("The run makes no progress.")


@pytest.mark.parametrize(
    "backend",
    [
        bnnz.Nested(num_live=60),
        bnnz.Nested(num_live=60, moves="slice", target_error=0.3),
        bnnz.SMC(num_particles=64),
        bnnz.HMC(num_chains=2, num_warmup=60, num_draws=60),
        bnnz.SGHMC(num_chains=2, num_cycles=6, cycle_length=50, batch_size=10),
        bnnz.MAP(batch_size=10),
    ],
    ids=["nested", "slices to a target", "smc", "hmc", "sghmc", "map"],
)
def test_a_resumed_run_is_identical_and_repeats_no_step(backend, tmp_path):
    def run():
        return PROBLEM.fit(backend, temperature=0.5, checkpoint=tmp_path / "new" / "run")

    with interrupted() as steps:
        whole = PROBLEM.fit(backend, temperature=0.5)
    resumed, num_steps = in_pieces(len(steps) // 7, run)
    assert_identical(resumed, whole)
    assert num_steps == len(steps) >= 10
    again, num_steps = in_pieces(1, run)
    assert_identical(again, whole)
    assert num_steps == 0
    assert os.listdir(tmp_path / "new") == ["run"]


def test_a_time_limit_counts_the_time_before_an_interruption(tmp_path, monkeypatch):
    """Here each step takes a second, so the limit is on the steps."""
    seconds = [0.0]

    def tick():
        seconds[0] += 1

    def run():
        backend = bnnz.SMC(num_particles=64, target_error=1e-4, time_limit=2000)
        return PROBLEM.fit(backend, checkpoint=tmp_path / "run")

    monkeypatch.setattr(checkpoint, "time", type("Clock", (), {"monotonic": lambda: seconds[0]}))
    monkeypatch.setattr(checkpoint, "_INTERVAL", 1e9)
    with interrupted(1200, tick):
        run()
    seconds[0] += 1e6  # the days until someone resumes it
    stopped = job.make_job(PROBLEM.model, PROBLEM.x, PROBLEM.y, checkpoint=tmp_path / "run")
    assert worker.attempt(stopped).seconds == pytest.approx(1200, abs=60)  # which paces `compare`
    with interrupted(None, tick) as steps:
        result = run()
    assert 200 < len(steps) < 1500
    assert result.backend.num_replicates > 4
    assert_identical(run(), result)


def test_it_is_renewed_as_the_run_goes(tmp_path, monkeypatch):
    sizes = set()
    monkeypatch.setattr(checkpoint, "_INTERVAL", 0.0)
    monkeypatch.setattr(checkpoint, "_PATIENCE", 0)
    monkeypatch.setattr(driver, "_TURN_SECONDS", 0.0)
    with interrupted(None, lambda: sizes.add((tmp_path / "run").stat().st_size)):
        PROBLEM.fit(bnnz.Nested(num_live=60), checkpoint=tmp_path / "run")
    assert len(sizes) > 10


NETWORK = {"model": bnnz.MLP((2,)), "x": PROBLEM.x, "y": PROBLEM.y, "backend": QUICK}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": PROBLEM.x + np.eye(30, 3) * 1e-3}, "run: x differs\\."),
        ({"y": PROBLEM.y * 2}, "run: y differs\\."),
        ({"y": PROBLEM.y + 1}, "run: y differs\\."),
        ({"x": PROBLEM.x[1:], "y": PROBLEM.y[1:]}, "x differs; y differs"),
        ({"model": bnnz.MLP((3,))}, r"hidden was \(2,\), and is now \(3,\)"),
        ({"model": bnnz.MLP((2,), activation="relu")}, "activation was 'tanh', and is now 'relu'"),
        ({"model": bnnz.MLP((2,), prior=bnnz.NormalPrior())}, "and is now 'NormalPrior'\\."),
        ({"model": bnnz.MLP((2,), prior=bnnz.HierarchicalPrior("layer", rate=2))}, "prior.rate"),
        ({"model": PROBLEM.model}, "model was 'MLP', and is now 'your own'"),
        ({"temperature": bnnz.Temperature(prior=0.5)}, "prior temperature was 1.0, and is now 0.5"),
        ({"backend": bnnz.MAP(num_steps=3001)}, "num_steps was 3000, and is now 3001"),
        ({"backend": "smc"}, "backend was 'MAP', and is now 'SMC'\\."),
        ({"seed": 1}, "seed was 0, and is now 1"),
        ({"standardize": False}, "standardize was True, and is now False\\."),
    ],
)
def test_another_runs_checkpoint_is_refused_and_left_alone(change, message, tmp_path):
    with interrupted(1):
        fit(**NETWORK, checkpoint=tmp_path / "run")
    before = (tmp_path / "run").read_bytes()
    with pytest.raises(ValueError, match=message):
        fit(**NETWORK | change, checkpoint=tmp_path / "run")
    assert (tmp_path / "run").read_bytes() == before


def test_the_same_run_spelt_otherwise_is_accepted(tmp_path):
    first = fit(**NETWORK, checkpoint=tmp_path / "run")
    spelt = {"y": PROBLEM.y[:, None].tolist(), "backend": bnnz.MAP(num_steps=np.int64(3000))}
    with interrupted(0):
        second = fit(**NETWORK | spelt, seed=np.int32(0), checkpoint=str(tmp_path / "run"))
    np.testing.assert_equal(first.draws, second.draws)


def own_model(scale, link=jnp.tanh):
    def model(x, y=None):
        w = numpyro.sample("w", dist.Normal(0, scale[0]).expand([3]).to_event(1))
        numpyro.sample("y", dist.Normal(link(x @ w), 1.0), obs=y)

    return model


def through_python(function):
    return lambda a: jax.pure_callback(function, a, a, vmap_method="expand_dims")


@pytest.mark.parametrize(
    "link", [lambda f: getattr(jnp, f), lambda f: through_python(getattr(np, f))]
)
def test_a_model_is_known_by_what_it_computes(link, tmp_path):
    def run(model):
        backend = bnnz.Nested(num_live=20, moves="slice")
        with interrupted(1) as steps:
            fit(model, PROBLEM.x, PROBLEM.y, backend=backend, checkpoint=tmp_path / "run")
        return steps

    run(model := own_model(scale := [1.0], link("tanh")))
    assert run(own_model([1.0], link("tanh")))
    scale[0] = 1.001
    for other in (model, own_model([1.0], link("sin"))):
        with pytest.raises(ValueError, match="code or captured values differ"):
            run(other)


def test_another_version_is_refused(tmp_path, monkeypatch):
    PROBLEM.fit(QUICK, checkpoint=tmp_path / "run")
    monkeypatch.setitem(job._versions(), "the version of jax", "99")
    with pytest.raises(ValueError, match=r"version of jax was .*, and is now '99'"):
        PROBLEM.fit(QUICK, checkpoint=tmp_path / "run")


def test_other_files_are_refused_and_left_alone(tmp_path):
    PROBLEM.fit(QUICK, checkpoint=tmp_path / "run").save(tmp_path / "result")
    (tmp_path / "cut").write_bytes((tmp_path / "run").read_bytes()[:-50])
    (tmp_path / "notes").write_text("mine")
    for name in ("result", "cut", "notes"):
        before = (tmp_path / name).read_bytes()
        with pytest.raises(ValueError, match="not a bnnz checkpoint"):
            PROBLEM.fit(QUICK, checkpoint=tmp_path / name)
        assert (tmp_path / name).read_bytes() == before
    with pytest.raises(ValueError, match="but a bnnz checkpoint"):
        bnnz.load(tmp_path / "run")
    for path, kind in [
        (tmp_path, IsADirectoryError),
        (tmp_path / "notes/x", OSError),
        (1, TypeError),
    ]:
        with pytest.raises(kind), interrupted(0):
            PROBLEM.fit(QUICK, checkpoint=path)


def test_a_full_disk_loses_neither_the_run_nor_the_last_checkpoint(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    backend = bnnz.Nested(num_live=60)
    with interrupted(5):
        PROBLEM.fit(backend, checkpoint=tmp_path / "run")
    before = (tmp_path / "run").read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.warns(RuntimeWarning, match="No space left") as caught:
        result = PROBLEM.fit(backend, checkpoint=tmp_path / "run")
    assert sum(warning.category is RuntimeWarning for warning in caught) == 1
    assert_identical(result, PROBLEM.fit(backend))
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


ARRAYS = hnp.arrays(
    st.sampled_from([np.float32, np.float64, np.uint32, bool]),
    hnp.array_shapes(min_dims=0, min_side=0),
)
LEAVES = st.none() | st.integers() | st.floats() | ARRAYS | ARRAYS.map(lambda a: a.T[()])
STATES = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner).map(tuple)
        | st.dictionaries(st.text(), inner)
        | st.builds(Points, inner, inner, inner)
    ),
    max_leaves=8,
)


@given(STATES)
def test_packing_loses_nothing(state):
    def flat(tree):
        leaves, structure = jax.tree.flatten(tree)
        return structure, [(type(a), repr(a), np.isfortran(np.asarray(a))) for a in leaves]

    assert flat(unpack(pack(state), ["bnnz"])) == flat(state)


def test_packing_keeps_jaxs_types():
    state = (jnp.arange(3), jnp.asarray(0.1), jnp.float32(0.1), jax.random.key(5))
    for old, new in zip(state, unpack(pack(state), ["bnnz"]), strict=True):
        assert jax.typeof(old) == jax.typeof(new)
        assert (old == new).all()


def test_a_checkpoint_cannot_name_code_to_run():
    for module, name in itertools.product(["os", "bnnz._core.child"], ["system", "Child"]):
        structure = f'["tuple", ["{module}", "{name}"], []]'.encode()
        with pytest.raises((ValueError, KeyError, TypeError)):
            unpack((np.frombuffer(structure, np.uint8), np.zeros(0, np.uint8)), ["bnnz"])
