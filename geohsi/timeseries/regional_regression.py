"""Robust ridge regression whose coefficients vary smoothly between regions of an image.

Targets and predictors are expected in units of each band's typical error.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

_MIN_REGION_SPACING = 64  # pixels between two centres
_MIN_SAMPLE_SIZE_PER_REGION = 128

_BASE_PENALTY = 0.002  # for each pixel
_NOISE_PENALTY = 0.3  # for each pixel and unit of residual variance
# A region's coefficients shrink to the global ones with the weight of this many pixels.
_SLOPE_PRIOR_COUNT, _INTERCEPT_PRIOR_COUNT = 30, 10
_FIT_PIXEL_COUNT = 1024  # for the global fit; each region with a gap adds its own sample size
_MEDIAN_PIXEL_COUNT = 255

_HALF_CONFIDENCE_RESIDUAL = 2.5
_INTERVAL_FACTOR = 2.1  # the half-width of a 90 % interval, in mean absolute residuals
_VARIANCE_FLOOR = 1e-6


@dataclass(frozen=True)
class RegionGrid:
    """Overlapping regions, whose centres form a regular grid from corner to corner of an image.

    Attributes
    ----------
    image_shape : tuple of int
        The image's height and width.
    grid_shape : tuple of int
        The number of centres along each axis.
    """

    image_shape: tuple[int, int]
    grid_shape: tuple[int, int] = (1, 1)

    @classmethod
    def from_sample_size(cls, image_shape: tuple[int, int], sample_size: int) -> Self:
        """Build as many regions as `sample_size` pixels can fit."""
        max_count = max(sample_size // _MIN_SAMPLE_SIZE_PER_REGION, 4)
        height, width = image_shape
        spacing = max(
            _MIN_REGION_SPACING,
            np.sqrt(height * width / max_count),
            2 * max(image_shape) / max_count,
        )
        row_count, column_count = (max(round(size / spacing), 1) + 1 for size in image_shape)
        return cls(image_shape, (row_count, column_count))

    def __len__(self) -> int:
        return self.grid_shape[0] * self.grid_shape[1]

    def compute_weights(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Compute the bilinear weights of some pixels in the regions around them.

        Parameters
        ----------
        positions : ndarray of shape (2, pixel)
            Rows and columns. A pixel outside the image has NaN, and gets no weight.

        Returns
        -------
        regions : ndarray of shape (region,)
            The indexes of the regions that the pixels' bounding box touches.
        weights : ndarray of shape (region, pixel)
        """
        indexes, weights = [], []
        for axis, count in enumerate(self.grid_shape):
            scale = (count - 1) / max(self.image_shape[axis] - 1, 1)
            coordinates = (positions[axis] * scale).astype(np.float32)
            first, last = int(np.nanmin(coordinates)), int(np.nanmax(coordinates)) + 1
            centres = np.arange(count)[first : last + 1]
            indexes.append(centres)
            weights.append(np.fmax(1 - np.abs(coordinates - centres.astype("f4")[:, None]), 0))
        regions = indexes[0][:, None] * self.grid_shape[1] + indexes[1]
        return regions.ravel(), (weights[0][:, None] * weights[1]).reshape(regions.size, -1)


@dataclass(frozen=True, eq=False)
class PredictorDistribution:
    """A probabilistic PCA of a regression's predictors, which measures how far it extrapolates.

    Attributes
    ----------
    mean : ndarray of shape (predictor, 1)
    components : ndarray of shape (component, predictor)
    variances : ndarray of shape (component, 1)
    residual_variances : ndarray of shape (band, 1)
        The variance of each band's predictors outside the components.
    """

    mean: np.ndarray
    components: np.ndarray
    variances: np.ndarray
    residual_variances: np.ndarray

    @classmethod
    def fit(cls, predictors: np.ndarray, band_count: int) -> Self:
        """Fit to `predictors` (predictor, pixel), which hold `band_count` bands for each date."""
        predictor_count, pixel_count = predictors.shape
        mean = predictors.mean(axis=1, keepdims=True)
        centred = predictors - mean
        variances, vectors = np.linalg.eigh(centred @ centred.T / pixel_count)
        variances = variances.clip(min=0) + _VARIANCE_FLOOR
        component_count = min(predictor_count // 4, pixel_count // 16)
        split = predictor_count - component_count  # eigenvalues are in ascending order
        by_predictor = vectors[:, :split] ** 2 @ variances[:split]
        by_band = by_predictor.reshape(-1, band_count).mean(axis=0) + _VARIANCE_FLOOR
        return cls(mean, vectors[:, split:].T, variances[split:, None], by_band[:, None])

    def compute_distances(self, predictors: np.ndarray) -> np.ndarray:
        """Return Mahalanobis distances (band, pixel), scaled to about 1 for the fitted pixels."""
        predictor_count, pixel_count = predictors.shape
        centred = predictors - self.mean
        scores = self.components @ centred
        residuals = centred - self.components.T @ scores
        by_band = residuals.reshape(-1, len(self.residual_variances), pixel_count)
        inside = (scores**2 / self.variances).sum(axis=0)
        outside = (predictor_count - len(scores)) * (by_band**2).mean(axis=0)
        return np.sqrt((inside + outside / self.residual_variances) / predictor_count)


@dataclass(frozen=True, eq=False)
class RegionalRegression:
    """A linear model for each region, from the bands of several dates to the bands of one.

    Attributes
    ----------
    coefficients : ndarray of shape (region, band, predictor)
    intercepts : ndarray of shape (region, band)
    confidences : ndarray of shape (region,)
        From 1 for a close fit to 0 for a useless one.
    half_widths : ndarray of shape (region, band)
        Of 90 % intervals, for pixels that resemble the fitted ones.
    distribution : PredictorDistribution, optional
        Needed by `compute_half_widths`.
    """

    coefficients: np.ndarray
    intercepts: np.ndarray
    confidences: np.ndarray
    half_widths: np.ndarray
    distribution: PredictorDistribution | None

    @classmethod
    def fit(
        cls,
        predictors: np.ndarray,
        targets: np.ndarray,
        region_weights: np.ndarray,
        *,
        prior_coefficients: np.ndarray,
        extra_penalties: np.ndarray,
        with_intervals: bool,
    ) -> Self:
        """Fit one model to all pixels, then refine it in each region that has a gap.

        Parameters
        ----------
        predictors : ndarray of shape (predictor, pixel)
            Pixels in random order, since only as many are used as the fit needs.
        targets : ndarray of shape (band, pixel)
            NaN in the gaps.
        region_weights : ndarray of shape (region, pixel)
        prior_coefficients : ndarray of shape (band, predictor)
            What the ridge penalty shrinks towards.
        extra_penalties : ndarray of shape (predictor,)
            Added to the ridge penalty of unreliable predictors.
        with_intervals : bool
            Whether to fit the `distribution`.
        """
        is_clear = np.isfinite(targets).all(axis=0)
        gap_weights = region_weights @ ~is_clear
        gap_fractions = (gap_weights + 1e-3) / (region_weights.sum(axis=1) + 1e-3)
        size = _FIT_PIXEL_COUNT + _MIN_SAMPLE_SIZE_PER_REGION * np.count_nonzero(gap_weights)
        pixels = np.flatnonzero(is_clear)[:size]
        predictors = predictors.take(pixels, axis=1)
        region_weights = region_weights.take(pixels, axis=1)
        targets = targets[:, pixels] - prior_coefficients @ predictors
        means = predictors.mean(axis=1)
        design = np.vstack([predictors - means[:, None], np.ones(len(pixels), np.float32)])

        global_solution, residuals, inflation = _fit_global_model(design, targets, extra_penalties)
        solutions = np.tile(global_solution, (len(region_weights), 1, 1))
        local_residuals = residuals.copy()
        if len(region_weights) > 1:
            for region in np.flatnonzero((gap_weights > 0) & region_weights.any(axis=1)):
                members = np.flatnonzero(region_weights[region])
                weights, local_design = (
                    region_weights[region, members],
                    design.take(members, axis=1),
                )
                update = _fit_regional_update(local_design, residuals[:, members], weights)
                solutions[region] += update
                local_residuals[:, members] -= weights * (update @ local_design)

        # The mean absolute residual of each region and band, shrunk to that of the global model.
        sums = region_weights @ np.abs(local_residuals).T
        sums += _INTERCEPT_PRIOR_COUNT * np.abs(residuals).mean(axis=1)
        counts = region_weights.sum(axis=1, keepdims=True) + _INTERCEPT_PRIOR_COUNT
        mean_errors = inflation * sums / counts + 1e-9
        return cls(
            coefficients=solutions[..., :-1] + prior_coefficients,
            intercepts=solutions[..., -1] - solutions[..., :-1] @ means,
            confidences=1 / (1 + (mean_errors.mean(axis=1) / _HALF_CONFIDENCE_RESIDUAL) ** 4),
            half_widths=_INTERVAL_FACTOR * mean_errors * (1 + gap_fractions[:, None]),
            distribution=(
                PredictorDistribution.fit(predictors, len(targets)) if with_intervals else None
            ),
        )

    def predict(
        self, predictors: np.ndarray, regions: np.ndarray, weights: np.ndarray
    ) -> np.ndarray:
        """Predict the targets (band, pixel) from `predictors` (predictor, pixel).

        `regions` and `weights` are the result of `RegionGrid.compute_weights` for the pixels.
        """
        stacked = self.coefficients[regions].reshape(-1, len(predictors))
        by_region = (stacked @ predictors).reshape(len(regions), -1, predictors.shape[1])
        return np.einsum("rbp,rp->bp", by_region, weights) + self.intercepts[regions].T @ weights

    def compute_half_widths(
        self, predictors: np.ndarray, regions: np.ndarray, weights: np.ndarray
    ) -> np.ndarray:
        """Return the intervals (band, pixel) of `predict`, wider for pixels unlike those fitted."""
        assert self.distribution is not None
        distances = self.distribution.compute_distances(predictors)
        return (self.half_widths[regions].T @ weights) * np.maximum(distances, 1)


def _fit_global_model(
    design: np.ndarray, targets: np.ndarray, extra_penalties: np.ndarray
) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the solution, its residuals, and the ratio of out-of-sample errors to those."""
    pixel_count = design.shape[1]
    residuals, inflation = targets - _approximate_median(targets), 1.0
    for _ in range(2):
        weights, noise = _compute_robust_weights(residuals)
        # Residuals are mostly patches of haze, which a close fit would copy into the gaps.
        penalties = _BASE_PENALTY + _NOISE_PENALTY * (inflation * noise) ** 2 + extra_penalties
        penalties = np.append(penalties, 0) * pixel_count
        gram, moments = _build_normal_equations(design, targets, weights, penalties)
        inverse = np.linalg.inv(gram)
        solution = (inverse @ moments).T.astype(np.float32)
        residuals = targets - solution @ design
        # Generalised cross-validation: a fit to few pixels has misleadingly small residuals.
        degrees_of_freedom = len(design) - float(inverse.diagonal() @ penalties)
        inflation = pixel_count / max(pixel_count - degrees_of_freedom, 1)
    return solution, residuals, inflation


def _fit_regional_update(
    design: np.ndarray, residuals: np.ndarray, region_weights: np.ndarray
) -> np.ndarray:
    """Return the change (band, predictor + 1) to the global solution that fits one region."""
    weights, noise = _compute_robust_weights(residuals - _approximate_median(residuals))
    slope_penalty = _SLOPE_PRIOR_COUNT + _NOISE_PENALTY * noise**2 * region_weights.sum()
    penalties = np.full(len(design), slope_penalty)
    penalties[-1] = _INTERCEPT_PRIOR_COUNT
    equations = _build_normal_equations(design, residuals, weights * region_weights, penalties)
    return np.linalg.solve(*equations).T.astype(np.float32)


def _build_normal_equations(
    design: np.ndarray, targets: np.ndarray, weights: np.ndarray, penalties: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return both sides of the normal equations of a weighted ridge regression."""
    roots = np.sqrt(weights)
    weighted = design * roots
    return weighted @ weighted.T + np.diag(penalties), weighted @ (targets * roots).T


def _compute_robust_weights(residuals: np.ndarray) -> tuple[np.ndarray, float]:
    """Return weights (pixel,) with a mean of 1 that fall with the residual, and its mean size."""
    sizes = np.sqrt(np.square(residuals).mean(axis=0))
    weights = 1 / np.sqrt(1 + np.square(sizes / (1.5 * _approximate_median(sizes) + 1e-6)))
    return weights / weights.mean(), float(sizes.mean())


def _approximate_median(values: np.ndarray) -> np.ndarray:
    """Return the median (..., 1) of the first pixels of `values` (..., pixel)."""
    ordered = np.sort(values[..., :_MEDIAN_PIXEL_COUNT])
    return ordered[..., ordered.shape[-1] // 2, None]
