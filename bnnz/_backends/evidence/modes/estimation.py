"""The last stage of an evidence backend, which adds the modes that its run lacks."""

import contextlib
import dataclasses
import math
from collections.abc import Sequence

import numpy as np
from scipy.special import logsumexp, softmax

from bnnz._backends import requirements, rounding
from bnnz._backends.base import Outcome, Rounds
from bnnz._backends.evidence.effort import Aim
from bnnz._backends.evidence.modes.bridge import ModeSampler
from bnnz._backends.evidence.modes.survey import LEAST_SHARE, MOST_ERROR, Survey, explored
from bnnz._compile.blocks import join
from bnnz._core.errors import SamplingError
from bnnz._diagnostics import evidence, mixing
from bnnz._diagnostics.report import Check
from bnnz._target.target import Target

_AIM = Aim(error=0.15, most_effort=4)  # for each mode's share of the error
_ROUGH = 0.5  # an error of the run that the modes' own estimates may improve on
_MINOR = 0.1  # a share of the evidence whose estimate need not pass its checks
_MOST_EXCESS = 3.0  # nats: an unbiased estimate is so much too high in under 5% of runs
_EXCESS_ERRORS = 3
_ERRORS = 2  # between the estimate and each of its bounds
_FEWEST_STARTS = 8  # where mass lies in modes that fewer reached, others were reached by none
_LOWER_BOUND = "Read log Z as a lower bound. A network with wider layers has fewer separate modes."


class ModeStage:
    """It explores once. A run that is repeated with more effort keeps the modes that were found."""

    def __init__(
        self, target: Target, target_error: float | None = None, time_limit: float | None = None
    ) -> None:
        self.target = target
        is_unlimited = target_error is not None and time_limit is None
        self.aim = Aim(
            min(target_error or math.inf, _AIM.error),
            _AIM.most_effort ** (3 if is_unlimited else 1),
        )
        self.survey: Survey | None = None
        self.parts: dict[int, Outcome] = {}
        self.is_done = False

    def completed(self, run: Outcome, position: np.ndarray, is_ample: bool) -> Rounds[Outcome]:
        """The run's outcome, with the modes that it lacks and the check `modes`.

        Args:
            position: That of each of the run's points.
            is_ample: Whether a failed check is the posterior's doing. If the user has asked for
                little effort, it is more likely theirs, and the run is left as it is.
        """
        is_sound = all(check.ok for check in run.checks)
        if not ((is_sound or is_ample) and requirements.is_differentiable(self.target)):
            return run
        survey = self.survey = self.survey or (yield from explored(self.target, run, position))
        survey.examine(run, position)
        # A sound nested run is kept whatever its error, for the sake of its contours.
        is_coarse = run.contours is None and (run.log_evidence_error or 0) > _ROUGH
        is_rough = is_ample and (mixing.has_failed(run.checks) or is_coarse)
        if not self.is_done and (
            is_rough
            or self._left_out(survey, run) > LEAST_SHARE
            or _worth_estimating(survey, is_rough)
        ):
            yield from self._estimate_modes(survey, is_rough)
        outcome, shares = self._combined(survey, position) if self.parts else (run, np.zeros(0))
        left_out = self._left_out(survey, outcome)
        error = math.hypot(outcome.log_evidence_error or 0.0, math.log1p(left_out))
        check = self._check(survey, shares, left_out)
        excess = [] if self.parts else _check_excess(survey)
        return dataclasses.replace(outcome, log_evidence_error=error).adding([check, *excess])

    def _estimate_modes(self, survey: Survey, is_rough: bool) -> Rounds[None]:
        self.is_done = True
        yield from survey.complete()
        chosen = _worth_estimating(survey, is_rough)
        for number in chosen:
            yield from survey.refine(number)
        for number, share in chosen.items():
            aim = self.aim._replace(error=self.aim.error / share**0.5)
            with contextlib.suppress(SamplingError):  # its region then keeps the run's mass
                self.parts[number] = yield from ModeSampler(survey, number, aim).rounds()

    def _left_out(self, survey: Survey, whole: Outcome) -> float:
        assert survey.run.log_evidence is not None and whole.log_evidence is not None
        given = survey.shares * math.exp(survey.run.log_evidence - whole.log_evidence)
        is_counted = np.isin(np.arange(len(given)), list(self.parts))
        return survey.left_out(given, whole.log_evidence, is_counted)

    def _combined(self, survey: Survey, position: np.ndarray) -> tuple[Outcome, np.ndarray]:
        """The modes' own estimates in their regions and the run's elsewhere; the modes' shares."""
        run = survey.run
        assert run.weights is not None and run.log_evidence is not None
        rest = run.weights.copy()
        matters = rest > rest.max() * np.finfo(np.float32).eps
        rest[matters] *= ~np.isin(survey.regions(position[matters])[0], list(self.parts))
        rest[~matters] = 0
        outcomes = [run, *self.parts.values()]
        with np.errstate(divide="ignore"):
            logs = np.array([o.log_evidence for o in outcomes]) + np.log(
                [rest.sum(), *[1] * len(self.parts)]
            )
        value, shares = float(logsumexp(logs)), softmax(logs)
        error = float(np.linalg.norm(shares * [o.log_evidence_error for o in outcomes]))
        error = math.hypot(error, min(LEAST_SHARE, self.aim.error / 2))  # for minor modes
        parts = [rest / (rest.sum() or 1), *(part.weights for part in self.parts.values())]
        weights = np.concatenate([share * part for share, part in zip(shares, parts, strict=True)])
        log_likelihood = np.concatenate([o.log_likelihood for o in outcomes])
        sizes = [o.diagnostics["effective_sample_size"] for o in outcomes]
        figures = {
            "annealed_log_evidence": run.log_evidence,
            "kl_divergence": evidence.kl_divergence(log_likelihood, weights, value),
            "effective_sample_size": float(1 / np.sum(shares**2 / sizes)),
        }
        if "upper_log_evidence" in run.diagnostics:
            leads = [o.diagnostics["upper_log_evidence"] - o.log_evidence for o in outcomes]
            lead = float(logsumexp(np.minimum(leads, _MOST_EXCESS), b=shares))
            figures["lower_log_evidence"] = value - _ERRORS * error
            figures["upper_log_evidence"] = value + max(_ERRORS * error, lead)
        return dataclasses.replace(
            run,
            points=join([o.points for o in outcomes]),
            log_likelihood=log_likelihood,
            weights=weights,
            log_evidence=value,
            log_evidence_error=error,
            checks=_checks(outcomes, shares),
        ).adding([], **figures), shares[1:]

    def _check(self, survey: Survey, shares: np.ndarray, left_out: float) -> Check:
        is_complete = left_out < _MINOR and not _is_out_of_reach(survey)
        if self.parts:
            is_rare = survey.counts(survey.end_points) < _FEWEST_STARTS
            if all(check.ok for check in survey.run.checks if check.name == "replicates"):
                is_rare &= survey.shares < 1 - _MINOR  # or all of them found it
            is_complete &= survey.is_exhausted and shares @ is_rare[list(self.parts)] < _MINOR
        finding = f"A search described {len(survey.modes)} of the posterior's modes. "
        if self.parts:
            finding += (
                f"It estimated {len(shares)} separately, with {shares.sum():.0%} of the mass."
            )
        else:
            finding += "None was added to the run."
        if not is_complete:
            finding += " The result probably lacks others that matter."
        return Check("modes", bool(is_complete), float(shares.sum()), finding, _LOWER_BOUND)


def _is_out_of_reach(survey: Survey) -> bool:
    """Whether the network has several layers of two units, and learns its noise or its scales.

    Neither annealing nor the optimiser reaches such a network's best modes, so a search that finds
    nothing shows nothing.
    """
    num_weights_and_biases = 2 * (len(survey.layers) + 1)  # as sites
    has_hyperparameters = len(survey.target.program.latents) > num_weights_and_biases
    return has_hyperparameters and sum(len(layer.incoming) == 2 for layer in survey.layers) > 1


def _worth_estimating(survey: Survey, is_rough: bool) -> dict[int, float]:
    """The modes to estimate apart from the run, by number, and their rough shares of the mass.

    If the run lacks one, or is rough, those are all that matter and that a Student-t can cover.
    """
    run, given, masses, errors = survey.run, survey.shares, survey.masses, survey.errors
    assert run.log_evidence is not None
    is_lacking = survey.lacking(given, run.log_evidence)
    if not (is_rough or is_lacking.any()):
        return {}
    # Where the pilot finds far less than the run did, a region holds more than one mode.
    with np.errstate(divide="ignore"):
        is_covered = masses > run.log_evidence + np.log(given) - _MOST_EXCESS
    shares = np.exp(masses - max(logsumexp([-math.inf, *masses]), run.log_evidence))
    is_chosen = is_lacking | (is_covered & (errors < MOST_ERROR))
    return {n: shares[n] for n in np.flatnonzero(is_chosen & (shares > LEAST_SHARE)).tolist()}


def _check_excess(survey: Survey) -> list[Check]:
    """Where one mode is the whole posterior, its pilot estimate can show that a run is too high."""
    run = survey.run
    assert run.log_evidence is not None and run.log_evidence_error is not None
    is_alone = (survey.shares > 1 - _MINOR) & (survey.errors < MOST_ERROR)
    if not is_alone.any():
        return []
    gap = run.log_evidence - float(survey.masses[is_alone][0])
    if gap > _MOST_EXCESS:  # which may be the rounding of the prior's normaliser
        gap += rounding.prior_shift(survey.target, survey.modes[is_alone.argmax()].draws.position)
    error = math.hypot(run.log_evidence_error, survey.errors[is_alone][0])
    finding = (
        f"Bridge sampling at the one mode gives a log Z that differs by {-gap:+.2f} ± {error:.2f}."
    )
    remedy = "Fit again with more live points or particles."
    return [Check("excess", gap <= max(_EXCESS_ERRORS * error, _MOST_EXCESS), gap, finding, remedy)]


def _checks(outcomes: Sequence[Outcome], shares: np.ndarray) -> tuple[Check, ...]:
    """The run's checks. Those of its moves give way to the worst of the parts that matter."""
    found = {check.name: check for check in outcomes[0].checks if check.name not in mixing.CHECKS}
    for number in np.argsort(shares):
        for check in outcomes[number].checks:
            is_due = shares[number] >= min(_MINOR, shares.max()) and check.name in mixing.CHECKS
            if is_due and (check.name not in found or found[check.name].ok):
                remedy = _LOWER_BOUND if number else check.remedy
                found[check.name] = dataclasses.replace(check, remedy=remedy)
    return tuple(found.values())
