"""Filling under a cloud by regressing the date's clear pixels on the same pixels at other dates."""

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from dask.system import CPU_COUNT
from scipy.ndimage import correlate1d

from ..core.threads import limit_blas_threads
from .cloud_detection import CloudDetector
from .gap_simulation import COVERAGE, FillSample
from .regional_regression import RegionalRegression, RegionGrid
from .smoothing import WhittakerSmoother, WhittakerSolver, apply_in_batches, split_gaps

HALO = 6  # pixels over which the residuals at a cloud's edge fade into it

_MIN_CLEAR_PIXEL_COUNT = 30
_MIN_CLEAR_FRACTION = 0.02
# The few clear pixels of an overcast date are often missed cloud or shadow, so a date that lies
# far from the smooth curves needs more of them.
_OUTLIER_RESIDUAL = 3  # in typical errors
_MIN_OUTLIER_CLEAR_FRACTION = 0.25
_THIN_CLOUD_PRIOR_COUNT = 100  # a region's test also counts the whole date as this many pixels

_MIN_REFERENCE_FRACTION = 0.4  # of the clearest date's clear fraction
_MAX_REFERENCE_COUNT = 16
_MAX_PREDICTOR_COUNT = 64
_IMPUTATION_PENALTY = 0.3  # the extra ridge penalty on a reference date that is wholly imputed
_RESIDUAL_PIXEL_COUNT = 512
_MAX_THREAD_COUNT = 4

_MAX_CALIBRATION_DATE_COUNT = 128
_CALIBRATION_PRIOR_COUNT = 3  # dates
_MISSING_FRACTION_EXPONENT = 4

_EDGE_KERNEL = (1 - np.abs(np.arange(-HALO, HALO + 1)) / (HALO + 1)) ** 3
_EDGE_PRIOR_WEIGHT = 0.03  # as a fraction of the kernel
_MAX_EDGE_RESIDUAL = 2  # in typical errors


@dataclass(frozen=True, eq=False)
class ReferenceDates:
    """The mostly clear dates that serve as predictors.

    Attributes
    ----------
    smoother : WhittakerSmoother
    indexes, days : ndarray of shape (reference,)
        The dates, as indexes into the series and as days.
    offsets : ndarray of shape (reference, band, 1)
        How far each date as a whole lies from the smooth curves, on the compressed scale.
    """

    smoother: WhittakerSmoother
    indexes: np.ndarray
    days: np.ndarray
    offsets: np.ndarray

    def standardize(self, values: np.ndarray) -> np.ndarray:
        """Return `values` (..., band, pixel) compressed, in units of each band's typical error."""
        return self.smoother.compress(values) / self.smoother.typical_errors

    def unstandardize(self, standardized: np.ndarray) -> np.ndarray:
        """Return the inverse of `standardize`."""
        return self.smoother.expand(standardized * self.smoother.typical_errors)

    def impute(self, values: np.ndarray) -> np.ndarray:
        """Select the reference dates of `values` (time, band, pixel), standardised and gap-free.

        A gap is imputed without the other dates' offsets and with its own date's, so that pixels
        which were clear on different dates stay comparable. A pixel that is clear on no reference
        date is NaN.
        """
        return apply_in_batches(self._impute_batch, values[self.indexes])

    def _impute_batch(self, values: np.ndarray) -> np.ndarray:
        zero_filled, is_clear = split_gaps(values)
        compressed = self.smoother.compress(zero_filled)
        solver = WhittakerSolver(is_clear, self.days, self.smoother.strength)
        imputed = solver.solve(compressed - self.offsets) + self.offsets
        return (compressed + imputed * (1 - is_clear)) / self.smoother.typical_errors


@dataclass(frozen=True, eq=False)
class _DateModel:
    """One date's regression, and its predictors as indexes into the reference dates."""

    references: np.ndarray
    regression: RegionalRegression


@dataclass(frozen=True, eq=False)
class SameDayRegression:
    """A regression on nearby reference dates, for each date with enough reliable clear pixels.

    Attributes
    ----------
    references : ReferenceDates
    grid : RegionGrid
    models : mapping from int to model
        The regressions, by the index of their date.
    interval_factor : float
        Scales the regressions' intervals. It is set by `calibrate`.
    """

    references: ReferenceDates
    grid: RegionGrid
    models: Mapping[int, _DateModel]
    interval_factor: float = 1

    @classmethod
    def fit(
        cls,
        sample: FillSample,
        grid: RegionGrid,
        detector: CloudDetector,
        is_requested: np.ndarray,
        *,
        with_intervals: bool = False,
        min_pixel_count: int = _MIN_CLEAR_PIXEL_COUNT,
    ) -> Self:
        """Fit a regression for each requested date that has enough clear pixels.

        Parameters
        ----------
        sample : FillSample
        grid : RegionGrid
        detector : CloudDetector
            Finds the regions whose clear pixels are thin cloud. Those get a confidence of 0.
        is_requested : ndarray of shape (time,)
        with_intervals : bool
            Whether `correct` will be asked for intervals.
        min_pixel_count : int
            The number of clear pixels that a date needs.
        """
        days, smoother, fractions = sample.days, sample.smoother, sample.clear_fractions
        offsets, deviations = smoother.compute_date_residuals(
            sample.values[..., :_RESIDUAL_PIXEL_COUNT], days
        )
        indexes = np.flatnonzero(fractions >= _MIN_REFERENCE_FRACTION * fractions.max())
        references = ReferenceDates(smoother, indexes, days[indexes], offsets[indexes])
        imputed = references.impute(sample.values)
        is_usable = np.isfinite(imputed[0]).all(axis=0)
        if not is_usable.any():
            return cls(references, grid, {})
        values = sample.values.compress(is_usable, axis=-1)
        imputed = imputed.compress(is_usable, axis=-1)
        regions, weights = grid.compute_weights(sample.positions[:, is_usable])
        region_weights = np.zeros((len(grid), values.shape[-1]), np.float32)
        region_weights[regions] = weights
        expected = apply_in_batches(
            lambda batch: smoother.predict_leave_one_out(batch, days), values
        )
        # A reference date is worse the patchier its haze is, and the more of it is imputed.
        costs = (deviations[indexes] + 0.3) / np.square(fractions[indexes] + 1e-3)
        band_count = values.shape[1]
        reference_count = np.clip(_MAX_PREDICTOR_COUNT // band_count, 2, _MAX_REFERENCE_COUNT)

        def fit_date(date: int) -> _DateModel:
            distances = np.abs(references.days - days[date]) + 5
            order = np.argsort(distances * costs, kind="stable")
            selected = order[indexes[order] != date][:reference_count]
            # The prior is an inverse-distance weighted mean of the selected dates, band by band.
            prior = (1 / distances[selected]) / (1 / distances[selected]).sum()
            imputed_fractions = 1 - fractions[indexes[selected]]
            regression = RegionalRegression.fit(
                _stack_predictors(imputed, selected),
                references.standardize(values[date]),
                region_weights,
                prior_coefficients=np.kron(prior, np.eye(band_count)).astype(np.float32),
                extra_penalties=_IMPUTATION_PENALTY * imputed_fractions.repeat(band_count),
                with_intervals=with_intervals,
            )
            if not detector.is_snowy[date]:
                is_cloud = _find_thin_cloud(detector, values[date], expected[date], region_weights)
                confidences = np.where(is_cloud, 0, regression.confidences)
                regression = replace(regression, confidences=confidences)
            return _DateModel(selected, regression)

        residual_sizes = np.sqrt(np.square(offsets / smoother.typical_errors).mean(axis=(1, 2)))
        is_outlier = residual_sizes > _OUTLIER_RESIDUAL
        is_fitted = fractions >= np.where(
            is_outlier, _MIN_OUTLIER_CLEAR_FRACTION, _MIN_CLEAR_FRACTION
        )
        is_fitted &= np.isfinite(values).all(axis=1).sum(axis=1) >= min_pixel_count
        if len(indexes) == 1:  # a date cannot be its own predictor
            is_fitted[indexes] = False
        dates = np.flatnonzero(is_requested & is_fitted).tolist()
        with limit_blas_threads(), ThreadPoolExecutor(min(CPU_COUNT, _MAX_THREAD_COUNT)) as pool:
            return cls(references, grid, dict(zip(dates, pool.map(fit_date, dates), strict=True)))

    def calibrate(self, sample: FillSample, detector: CloudDetector, seed: int) -> Self:
        """Scale the intervals to cover 90 % of the values under clouds simulated in `sample`."""
        rng = np.random.default_rng(seed)
        dates = rng.permutation(self.references.indexes)[:_MAX_CALIBRATION_DATE_COUNT]
        ratios: list[np.ndarray] = []
        for half in np.array_split(dates, 2):  # so that each half keeps clear references
            ratios.extend(self._measure_error_ratios(sample, detector, half, rng))
        if not any(len(date_ratios) for date_ratios in ratios):
            return self
        quantile = np.quantile(np.concatenate(ratios), COVERAGE)
        shrinkage = len(ratios) / (len(ratios) + _CALIBRATION_PRIOR_COUNT)
        return replace(self, interval_factor=float(quantile**shrinkage))

    def find_confident_dates(self) -> list[int]:
        """Return the indexes of the dates on which other estimates get almost no weight."""
        models = self.models.items()
        return [date for date, model in models if model.regression.confidences.min() > 0.9]

    def correct(
        self,
        tile: np.ndarray,
        positions: np.ndarray,
        halo: int,
        estimates: Mapping[int, np.ndarray],
    ) -> None:
        """Move estimates from other dates towards the regression's, in place.

        Parameters
        ----------
        tile : ndarray of shape (time, band, y, x)
            With a margin of `halo` pixels.
        positions : ndarray of shape (2, y, x)
            The tile's rows and columns.
        halo : int
            0 for a table, whose pixels have no neighbours.
        estimates : mapping from int to ndarray of shape (layer, band, pixel)
            By the index of a date, the estimate inside the margin and, optionally, the half-width
            of its interval.
        """
        dates = [date for date in estimates if date in self.models]
        if not dates:
            return
        image_shape = tile.shape[2:]

        def crop(array: np.ndarray) -> np.ndarray:
            images = array.reshape(*array.shape[:-1], *image_shape)
            return crop_halo(images, halo).reshape(*array.shape[:-1], -1)

        references = self.references
        values = tile.reshape(*tile.shape[:2], -1)
        imputed = references.impute(values)
        is_usable = np.isfinite(imputed[0]).all(axis=0)
        imputed[..., ~is_usable] = 0
        is_clear = np.isfinite(values).all(axis=1) & is_usable
        regions, weights = self.grid.compute_weights(positions.reshape(2, -1))
        inner_weights, is_inner_usable = crop(weights), crop(is_usable)

        for date in dates:
            layers, model = estimates[date], self.models[date]
            predictors = _stack_predictors(imputed, model.references)
            predicted = model.regression.predict(predictors, regions, weights)
            if halo and is_clear[date].any():
                residuals = references.standardize(values[date]) - predicted
                predicted += _diffuse_residuals(residuals, is_clear[date], image_shape)
            confidence = model.regression.confidences[regions] @ inner_weights
            temporal = references.standardize(layers[0])
            blended = references.unstandardize(temporal + confidence * (crop(predicted) - temporal))
            np.copyto(layers[0], blended, where=is_inner_usable)
            if len(layers) == 1:
                continue

            half_widths = crop(model.regression.compute_half_widths(predictors, regions, weights))
            half_widths *= self.interval_factor * references.smoother.typical_errors
            half_widths *= references.smoother.compute_expansion_slope(blended)
            # Where the predictors are mostly imputed, the regression adds little certainty.
            is_observed = is_clear[references.indexes[model.references]]
            missing_fractions = 1 - crop(is_observed.mean(axis=0, dtype=np.float32))
            weight = confidence * (1 - missing_fractions**_MISSING_FRACTION_EXPONENT)
            # The small constant keeps an infinite interval from being multiplied by 0.
            half_widths = weight * half_widths + (1 - weight + 1e-9) * layers[1]
            np.copyto(layers[1], half_widths, where=is_inner_usable)

    def _measure_error_ratios(
        self,
        sample: FillSample,
        detector: CloudDetector,
        dates: np.ndarray,
        rng: np.random.Generator,
    ) -> Iterator[np.ndarray]:
        """Hide stripes on `dates`, refit, and yield each date's errors over their half-widths."""
        values = sample.values.copy()
        for date in dates:
            distances = rng.standard_normal(2) @ sample.positions
            phases = distances / (np.ptp(distances) + 1) * rng.uniform(2, 12) + rng.uniform(0, 7)
            values[date][:, np.sin(phases) > np.median(np.sin(phases))] = np.nan
        refitted = self.fit(
            replace(sample, values=values),
            self.grid,
            detector,
            np.isin(np.arange(len(values)), dates),
            with_intervals=True,
            min_pixel_count=_MIN_CLEAR_PIXEL_COUNT // 2,
        )
        imputed = refitted.references.impute(values)
        regions, weights = self.grid.compute_weights(sample.positions)
        for date, model in refitted.models.items():
            predictors = _stack_predictors(imputed, model.references)
            targets = refitted.references.standardize(sample.values[date])
            errors = np.abs(targets - model.regression.predict(predictors, regions, weights))
            ratios = errors / model.regression.compute_half_widths(predictors, regions, weights)
            yield ratios[np.isnan(values[date]) & np.isfinite(errors)]


def crop_halo(tile: np.ndarray, halo: int) -> np.ndarray:
    """Return a view of `tile` (..., y, x) without a margin of `halo` pixels."""
    height, width = tile.shape[-2:]
    return tile[..., halo : height - halo, halo : width - halo]


def _stack_predictors(imputed: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Stack some dates of `imputed` (reference, band, pixel) as (predictor, pixel)."""
    return imputed[references].reshape(-1, imputed.shape[-1])


def _find_thin_cloud(
    detector: CloudDetector, observed: np.ndarray, expected: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return for each region whether the clear values of `observed` (band, pixel) are cloud."""
    pixels = np.flatnonzero(np.isfinite(observed + expected).all(axis=0))
    if not len(pixels):
        return np.zeros(len(weights), bool)
    weights = weights.take(pixels, axis=1) + _THIN_CLOUD_PRIOR_COUNT / len(pixels)
    weights /= weights.sum(axis=1, keepdims=True)
    return detector.find_thin_cloud(
        observed.take(pixels, axis=1), expected.take(pixels, axis=1), weights
    )


def _diffuse_residuals(
    residuals: np.ndarray, is_clear: np.ndarray, image_shape: tuple[int, ...]
) -> np.ndarray:
    """Extend the clear pixels' `residuals` (band, pixel) into gaps by normalised convolution."""
    clipped = np.where(is_clear, residuals, 0).clip(-_MAX_EDGE_RESIDUAL, _MAX_EDGE_RESIDUAL)
    sums = np.vstack([clipped, is_clear[None]]).reshape(-1, *image_shape)
    for axis in (1, 2):
        sums = correlate1d(sums, _EDGE_KERNEL / _EDGE_KERNEL.sum(), axis, mode="constant")
    return (sums[:-1] / (sums[-1] + _EDGE_PRIOR_WEIGHT)).reshape(residuals.shape)
