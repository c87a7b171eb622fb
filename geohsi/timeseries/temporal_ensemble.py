"""An ensemble of estimators that fill a pixel's gaps from other dates.

The members' weights are fitted on simulated gaps, for each band and each depth in a gap.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Self

import numpy as np

from .gap_simulation import (
    DEPTH_INDEX_COUNT,
    ErrorQuantiles,
    FillSample,
    SimulatedGaps,
    build_depth_basis,
    compute_depth_indexes,
    select_validation_dates,
    simulate_gaps,
    simulate_sparse_series,
)
from .seasonality import TREND_STRENGTH, SeasonalDecomposition
from .smoothing import (
    WhittakerSmoother,
    WhittakerSolver,
    interpolate_linear,
    smooth_leave_one_out,
    split_gaps,
)

# Takes the values and the smoother's estimate (time, band, pixel), the mask (time, pixel) of the
# values to estimate, and the days. Returns a corrected estimate.
Corrector = Callable[[np.ndarray, np.ndarray, np.ndarray, np.ndarray], np.ndarray]

_SEASONAL_MEMBERS = ("long_term", "medium_term", "short_term")
_MEDIUM_TERM_STRENGTH = 25.0  # days

_INTERIOR_KNOTS, _EXTERIOR_KNOTS = (2, 8, 24), (8, 32, 96)
_DEPTH_BASIS = build_depth_basis(_INTERIOR_KNOTS, _EXTERIOR_KNOTS)
_IS_FAR_EXTRAPOLATION = np.array([False, False, False, False, True, True])  # for each knot
_MIN_KNOT_WEIGHT = np.float32(0.01)  # of every example, at every knot
_WEIGHT_STEP_COUNT = 5  # candidate weights are multiples of a fifth
_MAX_EXAMPLE_COUNT = 2**14
_LOSS_TOLERANCE = 0.004  # relative

# The network has trained on the weeks around its validation dates, which a real gap lacks. Its
# validation error is therefore optimistic, and its weight is capped.
_NETWORK_WEIGHTS = np.linspace(0, 0.5, 6, dtype=np.float32)
_MIN_NETWORK_GAIN = 0.003
_NETWORK_VALIDATION_PIXEL_COUNT = 192

_SCENE_PIXEL_COUNT = 512
_PIXEL_EFFECT_STRENGTH = 60.0  # days
_CLEAR_FRACTION_EXPONENT = 0.25  # pixels of a date are correlated, so a few tell nearly as much

_MIN_NOISE = 0.2  # in typical errors
_NOISE_PRIOR_COUNT = 1  # clear dates


@dataclass(frozen=True, eq=False)
class SceneEffect:
    """The part of each date's compressed values that all pixels share, such as snow or green-up.

    It lets a pixel learn from the dates on which only other pixels were clear.

    Attributes
    ----------
    offsets : ndarray of shape (time, band, 1)
    weights : ndarray of shape (time, band or 1, 1)
        0 on a date with no clear pixel.
    """

    offsets: np.ndarray
    weights: np.ndarray

    @classmethod
    def fit(cls, sample: FillSample) -> Self:
        """Separate the dates' effects from the pixels' slowly varying effects, by backfitting."""
        values, smoother = sample.values[..., :_SCENE_PIXEL_COUNT], sample.smoother
        zero_filled, robust_weights = smoother.compute_robust_weights(values, sample.days)
        is_clear = robust_weights > 0
        compressed = np.ma.masked_invalid(smoother.compress(values))
        offsets = (compressed - compressed.mean(axis=0)).mean(axis=2, keepdims=True).filled(0)
        solver = WhittakerSolver(is_clear.astype(np.float32), sample.days, _PIXEL_EFFECT_STRENGTH)
        for _ in range(2):
            pixel_effects = solver.solve(zero_filled - offsets.astype(np.float32))
            offsets = np.ma.median(compressed - pixel_effects, axis=2, keepdims=True).filled(0)

        clear_counts = is_clear.sum(axis=2, keepdims=True).clip(min=1)
        weights = np.nansum(robust_weights, axis=2, keepdims=True) / clear_counts
        weights *= sample.clear_fractions[:, None, None] ** _CLEAR_FRACTION_EXPONENT
        return cls(offsets.astype(np.float32), weights.astype(np.float32))


@dataclass(frozen=True, eq=False)
class TemporalEnsemble:
    """A weighted mean of estimates from each pixel's other dates.

    ============= =============================================================================
    Member        Estimate
    ============= =============================================================================
    linear        Linear interpolation.
    whittaker     The robust Whittaker smoother.
    long_term     The pixel's climatology plus its anomalies, smoothed over months.
    medium_term   The same, smoothed over weeks.
    short_term    The same, smoothed over days, and pooled over pixels by the `SceneEffect`.
    network       The Whittaker smoother's estimate, corrected by `corrector`.
    ============= =============================================================================

    Attributes
    ----------
    weights : mapping from str to ndarray of shape (band or 1, depth index)
        The members and their weights.
    smoother : WhittakerSmoother
    days, clear_fractions : ndarray of shape (time,)
    denoise : bool
        Whether the estimates at clear dates are used too.
    scene_effect : SceneEffect, optional
        Needed by the short-term member.
    corrector : callable, optional
        Needed by the network member.
    is_corrected : ndarray of shape (time,), optional
        The dates on which the corrector runs.
    error_quantiles : ErrorQuantiles, optional
        Set by `calibrate`.
    """

    weights: Mapping[str, np.ndarray]
    smoother: WhittakerSmoother
    days: np.ndarray
    clear_fractions: np.ndarray
    denoise: bool = False
    scene_effect: SceneEffect | None = None
    corrector: Corrector | None = None
    is_corrected: np.ndarray | None = None
    error_quantiles: ErrorQuantiles | None = None

    @classmethod
    def from_member(cls, name: str, sample: FillSample, *, denoise: bool = False) -> Self:
        """Build an ensemble of one member: "linear", "whittaker" or "network"."""
        weights = {name: np.ones((1, DEPTH_INDEX_COUNT), np.float32)}
        return cls(weights, sample.smoother, sample.days, sample.clear_fractions, denoise)

    @classmethod
    def fit(cls, sample: FillSample, seed: int, *, denoise: bool = False) -> Self:
        """Weight the linear and seasonal members by their errors on simulated gaps."""
        # Linear interpolation passes through every clear value, so it removes no noise.
        names = _SEASONAL_MEMBERS if denoise else ("linear", *_SEASONAL_MEMBERS)
        scene_effect = SceneEffect.fit(sample)
        ensemble = cls(
            {}, sample.smoother, sample.days, sample.clear_fractions, denoise, scene_effect
        )
        gaps = simulate_gaps(sample, seed)
        members = _MemberEstimates(ensemble, gaps.inputs, gaps.is_hidden)
        estimates = [members.compute_estimate(name) for name in names]

        candidates = _enumerate_weights(len(names))
        # Weeks after the last date, a constant ignores the season. A short series cannot show
        # that, because its simulated gaps hide seasons that it has seen only once.
        has_linear = candidates[:, np.equal(names, "linear")].any(axis=1)
        is_excluded = _IS_FAR_EXTRAPOLATION[:, None] & has_linear
        # Haze dominates the visible bands and growth the infrared, so each band has its weights.
        tables = []
        for is_band in np.eye(sample.values.shape[1], dtype=bool):
            is_scored = gaps.is_scored & is_band[:, None]
            tables.append(_fit_weights(candidates, estimates, gaps, is_scored, is_excluded)[0])
        return replace(ensemble, weights=dict(zip(names, np.stack(tables, axis=1), strict=True)))

    def add_network(self, corrector: Corrector, sample: FillSample, seed: int) -> Self:
        """Return the ensemble with a weight for the network, if that lowers the error.

        The network is scored only on the dates that pretraining leaves out, if there are any.
        """
        gaps = simulate_gaps(sample, seed)
        is_requested = gaps.is_scored.any(axis=1)
        is_requested[:, _NETWORK_VALIDATION_PIXEL_COUNT:] = False
        is_validation_date = select_validation_dates(sample.days, sample.clear_fractions)
        if is_validation_date.any():
            is_requested &= is_validation_date[:, None]

        members = _MemberEstimates(self, gaps.inputs, gaps.is_hidden)
        estimates = [
            members.compute_weighted_mean(),
            corrector(gaps.inputs, members.compute_estimate("whittaker"), is_requested, gaps.days),
        ]
        candidates = np.stack([1 - _NETWORK_WEIGHTS, _NETWORK_WEIGHTS], axis=1)
        is_scored = gaps.is_scored & is_requested[:, None]
        (remainder, network_weights), gain = _fit_weights(candidates, estimates, gaps, is_scored)
        if gain < _MIN_NETWORK_GAIN:
            return self
        weights = {name: table * remainder for name, table in self.weights.items()}
        return replace(self, weights=weights | {"network": network_weights[None]})

    def calibrate(self, sample: FillSample, seed: int) -> Self:
        """Return the ensemble with prediction intervals, measured on simulated gaps.

        The network has trained on the hidden values, so the smoother stands in for it.
        """
        weights = dict(self.weights)
        if "network" in weights:
            weights["whittaker"] = weights.pop("network")
        examples = []
        for gaps in (simulate_gaps(sample, seed), simulate_sparse_series(sample, seed)):
            members = _MemberEstimates(replace(self, weights=weights), gaps.inputs, gaps.is_hidden)
            estimate = members.compute_weighted_mean()
            errors = np.abs(estimate - gaps.targets) / members.estimate_noise(estimate)
            errors[~gaps.is_scored] = np.nan
            scored = np.random.default_rng(0).permutation(np.argwhere(gaps.is_scored.any(axis=1)))
            dates, pixels = scored[:_MAX_EXAMPLE_COUNT].T
            counts = np.broadcast_to(members.clear_counts, errors.shape)[dates, :, pixels]
            examples.append((errors[dates, :, pixels], counts, gaps.depth_indexes[dates, pixels]))
        errors, counts, depths = (np.concatenate(part) for part in zip(*examples, strict=True))
        quantiles = ErrorQuantiles.fit(errors, counts, depths, int(np.ptp(sample.days)))
        return replace(self, error_quantiles=quantiles)

    def extend_to(self, days: np.ndarray) -> Self:
        """Return the ensemble for `days`, which include its own, with nothing clear on the rest."""
        effect = self.scene_effect
        if effect is not None:
            offsets = insert_dates(effect.offsets, self.days, days, fill_value=0)
            effect = SceneEffect(
                offsets, insert_dates(effect.weights, self.days, days, fill_value=0)
            )
        clear_fractions = insert_dates(self.clear_fractions, self.days, days, fill_value=0)
        return replace(self, days=days, clear_fractions=clear_fractions, scene_effect=effect)

    def predict(self, values: np.ndarray) -> np.ndarray:
        """Estimate every date of `values` (time, band, pixel).

        Returns
        -------
        ndarray of shape (layer, time, band, pixel)
            The estimate and, if the ensemble is calibrated, the half-width of its 90 % interval.
        """
        members = _MemberEstimates(self, values)
        estimate = members.compute_weighted_mean()
        if self.error_quantiles is None:
            return estimate[None]
        quantiles = self.error_quantiles.look_up(members.clear_counts, members.depth_indexes)
        return np.stack([estimate, quantiles * members.estimate_noise(estimate)])


@dataclass(frozen=True, eq=False)
class _MemberEstimates:
    """The members' estimates for one batch of pixels, with their shared steps cached.

    `is_hidden` (time, pixel) marks simulated gaps, which the scene effect must not see either.
    """

    ensemble: TemporalEnsemble
    values: np.ndarray
    is_hidden: np.ndarray | None = None

    def compute_weighted_mean(self) -> np.ndarray:
        """Return the ensemble's estimate (time, band, pixel)."""
        if len(self.ensemble.weights) == 1:
            (name,) = self.ensemble.weights
            return self.compute_estimate(name)
        total = np.zeros_like(self.values)
        for name, table in self.ensemble.weights.items():
            weights = table.take(self.depth_indexes, axis=1).swapaxes(0, 1)
            total += weights * self.compute_estimate(name)
        return total

    def compute_estimate(self, name: str) -> np.ndarray:
        """Return one member's estimate (time, band, pixel)."""
        match name:
            case "linear":
                return interpolate_linear(self.values, self.ensemble.days)
            case "whittaker":
                return self.ensemble.smoother.smooth(self.values, self.ensemble.days)
            case "network":
                return self._compute_network_estimate()
            case "long_term":
                anomalies = self._decomposition.smooth_anomalies(TREND_STRENGTH)
            case "medium_term":
                anomalies = self._decomposition.smooth_anomalies(_MEDIUM_TERM_STRENGTH)
            case "short_term":
                anomalies = self._pool_anomalies()
        return self.ensemble.smoother.expand(self._decomposition.climatology + anomalies)

    def estimate_noise(self, estimate: np.ndarray) -> np.ndarray:
        """Return the scale (time, band, pixel) of each pixel's errors at each time of year."""
        smoother, counts = self.ensemble.smoother, self.clear_counts
        own_noise = self._decomposition.estimate_noise() + _MIN_NOISE * smoother.typical_errors
        # A curve passes through a lone value, so few dates show no noise. Shrink to the sample's.
        prior_noise = _NOISE_PRIOR_COUNT * smoother.typical_errors
        noise = (counts * own_noise + prior_noise) / (counts + _NOISE_PRIOR_COUNT)
        return noise * smoother.compute_expansion_slope(estimate)

    @cached_property
    def depth_indexes(self) -> np.ndarray:
        return compute_depth_indexes(self.values, self.ensemble.days)

    @cached_property
    def clear_counts(self) -> np.ndarray:
        return self._decomposition.count_clear_dates()

    @cached_property
    def _decomposition(self) -> SeasonalDecomposition:
        smoother = self.ensemble.smoother
        zero_filled, is_clear = split_gaps(self.values)
        # What passes as clear on a cloudy date is often hazy.
        date_weights = self.ensemble.clear_fractions + 0.02
        return SeasonalDecomposition.fit(
            smoother.compress(zero_filled),
            is_clear,
            self.ensemble.days,
            smoother.typical_errors,
            date_weights,
        )

    def _pool_anomalies(self) -> np.ndarray:
        """Smooth the scene effect over the scene's dates, and the rest over the pixel's own."""
        effect, days = self.ensemble.scene_effect, self.ensemble.days
        assert effect is not None
        strength, decomposition = self.ensemble.smoother.strength, self._decomposition
        weights = effect.weights
        if self.is_hidden is not None:
            weights = weights * ~self.is_hidden[:, None]
        shared = WhittakerSolver(weights, days, strength).solve(effect.offsets)
        if not self.ensemble.denoise:
            # A date's own offset may be thin cloud. Only the same-day regression tests for that.
            from_other_dates = smooth_leave_one_out(effect.offsets, weights, days, strength)
            shared = np.where(np.isnan(from_other_dates), shared, from_other_dates)
        solver = WhittakerSolver(decomposition.robust_weights, days, strength)
        return solver.solve(decomposition.anomalies - effect.offsets) + np.nan_to_num(shared)

    def _compute_network_estimate(self) -> np.ndarray:
        """Run the corrector where its estimate will be used."""
        ensemble = self.ensemble
        assert ensemble.corrector is not None
        assert ensemble.is_corrected is not None
        is_used = ensemble.denoise | ~np.isfinite(self.values).all(axis=1)
        is_requested = ensemble.is_corrected[:, None] & is_used
        baseline = self.compute_estimate("whittaker")
        return ensemble.corrector(self.values, baseline, is_requested, ensemble.days)


def insert_dates(
    values: np.ndarray, days: np.ndarray, all_days: np.ndarray, fill_value: float = np.nan
) -> np.ndarray:
    """Return `values` (time, ...) on `all_days`, a sorted superset of `days`."""
    if len(all_days) == len(days):
        return values
    extended = np.full((len(all_days), *values.shape[1:]), fill_value, values.dtype)
    extended[all_days.searchsorted(days)] = values
    return extended


def _enumerate_weights(member_count: int) -> np.ndarray:
    """Return a regular grid (candidate, member) of weights that sum to 1."""
    grid = product(range(_WEIGHT_STEP_COUNT + 1), repeat=member_count)
    steps = [point for point in grid if sum(point) == _WEIGHT_STEP_COUNT]
    return np.array(steps, np.float32) / _WEIGHT_STEP_COUNT


def _fit_weights(
    candidates: np.ndarray,
    estimates: Sequence[np.ndarray],
    gaps: SimulatedGaps,
    is_scored: np.ndarray,
    is_excluded: np.ndarray | bool = False,
) -> tuple[np.ndarray, float]:
    """Return weights (member, depth index), and their relative gain over the first candidate.

    At each knot the weights are a softmin average of the `candidates` (candidate, member) by
    absolute error, since a few dozen dates cannot rank those near the best. `is_excluded` (knot,
    candidate) marks the candidates to leave out.
    """
    examples = np.random.default_rng(0).permutation(np.flatnonzero(is_scored))[:_MAX_EXAMPLE_COUNT]
    errors = np.stack([estimate.take(examples) for estimate in estimates])
    errors -= gaps.targets.take(examples)
    dates, _, pixels = np.unravel_index(examples, is_scored.shape)
    knot_weights = _DEPTH_BASIS[:, gaps.depth_indexes[dates, pixels]] + _MIN_KNOT_WEIGHT
    losses = knot_weights @ np.abs(candidates @ errors).T.astype(np.float64) + 1e-30

    allowed_losses = np.where(is_excluded, np.inf, losses)
    relative_losses = allowed_losses / allowed_losses.min(axis=1, keepdims=True)
    probabilities = np.exp((1 - relative_losses) / _LOSS_TOLERANCE)
    probabilities /= probabilities.sum(axis=1, keepdims=True)
    table = (probabilities @ candidates).T @ _DEPTH_BASIS
    gain = 1 - (probabilities * losses).sum() / losses[:, 0].sum()
    return table.astype(np.float32), float(gain)
