"""Area-adjusted accuracy and class areas from a stratified random sample.

These are the estimators of Stehman 2014 (International Journal of Remote Sensing 35, 4923-4939),
which allow any strata. If the strata are the mapped classes, they equal those of Olofsson et al.
2014 (Remote Sensing of Environment 148, 42-57).
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

MAX_BERNOULLI_VARIANCE = 0.25
Z_95 = 1.96  # standard errors in the margin of a 95 % confidence interval

_FRACTION_DECIMALS = 10  # beyond these, a ratio of summed areas holds only rounding errors


@dataclass(frozen=True)
class StratifiedSample:
    """Test pixels with their strata.

    Attributes
    ----------
    true, mapped, strata : ndarray of shape (n_test_pixels,)
        The index of each pixel's true class, mapped class and stratum.
    stratum_areas : ndarray of shape (n_strata,)
        The area of each stratum that has a labelled point.
    sample_sizes : ndarray of shape (n_strata,)
        The number of labelled points in each stratum, including any at which the map has no class.
    pixel_area
        The area of a pixel, for the finite population correction; 0 for none.
    """

    true: np.ndarray
    mapped: np.ndarray
    strata: np.ndarray
    stratum_areas: np.ndarray
    sample_sizes: np.ndarray
    pixel_area: float = 0

    @classmethod
    def from_mapped_classes(
        cls, true: np.ndarray, mapped: np.ndarray, mapped_areas: np.ndarray
    ) -> Self:
        """Take the mapped classes for the strata."""
        classes, strata, sizes = np.unique(mapped, return_inverse=True, return_counts=True)
        return cls(true, mapped, strata, mapped_areas[classes], sizes)

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Join independent samples of separate areas."""
        offsets = np.cumsum([0] + [len(part.sample_sizes) for part in parts[:-1]])
        strata = [part.strata + offset for part, offset in zip(parts, offsets, strict=True)]
        return cls(
            np.concatenate([part.true for part in parts]),
            np.concatenate([part.mapped for part in parts]),
            np.concatenate(strata),
            np.concatenate([part.stratum_areas for part in parts]),
            np.concatenate([part.sample_sizes for part in parts]),
        )

    @property
    def point_weights(self) -> np.ndarray:
        """The area that one point of each stratum represents."""
        return self.stratum_areas / self.sample_sizes

    @property
    def sampled_area(self) -> float:
        """The area that all test pixels represent."""
        return float(self.point_weights[self.strata].sum())

    def scale_to(self, sampled_area: float) -> Self:
        """Return the sample with stratum areas at which it represents `sampled_area`."""
        return replace(self, stratum_areas=self.stratum_areas * sampled_area / self.sampled_area)

    def count_pixels(self, classes: np.ndarray, class_count: int, where: np.ndarray) -> np.ndarray:
        """Return the number of pixels ``(stratum, class)`` under the mask `where`."""
        cells = self.strata[where] * class_count + classes[where]
        counts = np.bincount(cells, minlength=len(self.sample_sizes) * class_count)
        return counts.reshape(-1, class_count)

    def estimate_ratios(
        self, numerators: np.ndarray, denominators: np.ndarray, max_weight: np.ndarray | float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return ratios of two areas, and their margins. Both are NaN for an area of 0.

        Parameters
        ----------
        numerators, denominators
            Pixel counts ``(stratum, ratio)``. The pixels of a numerator are in its denominator.
        max_weight
            The largest weight of a point that could fall in each denominator.
        """
        totals = self.point_weights @ denominators
        totals = np.where(totals > 0, totals, np.nan)
        ratios = self.point_weights @ numerators / totals

        # The variance in each stratum of the residuals, numerator - ratio * denominator.
        sizes = self.sample_sizes[:, None]
        sums = numerators - ratios * denominators
        squares = numerators * (1 - ratios) ** 2 + (denominators - numerators) * ratios**2
        variances = (squares - sums**2 / sizes).clip(min=0) / np.maximum(sizes - 1, 1)
        variances = np.where((sizes == 1) & (denominators > 0), MAX_BERNOULLI_VARIANCE, variances)
        unsampled_weights = (self.point_weights - self.pixel_area).clip(min=0)
        standard_errors = np.sqrt((self.stratum_areas * unsampled_weights) @ variances) / totals

        # A sample that happens to miss a rare error shows no variance, so the standard error is at
        # least the effect of one more point. Without that, most intervals of a rare class's area
        # miss the truth.
        min_errors = max_weight / (totals + max_weight)
        return ratios, np.minimum(Z_95 * np.maximum(standard_errors, min_errors), 1)


@dataclass(frozen=True, eq=False)
class AreaAdjusted:
    """Estimates for the whole map. Each margin is the half-width of a 95 % confidence interval.

    Attributes
    ----------
    overall_accuracy, margin : float
        The fraction of the map's area that is classified correctly.
    per_class : pandas.DataFrame
        ``mapped_area``, the estimated true ``area``, ``users_accuracy`` and
        ``producers_accuracy``, with ``area_margin``, ``users_margin`` and ``producers_margin``.
    unit : {"ha", "pixels"}
        The unit of the areas: pixels for a map without a CRS.
    unsampled : float
        The fraction of the map in strata that contain no test pixel. It is left out of the
        estimates, and added to the margins of the areas and of the overall accuracy.
    proportions : pandas.DataFrame of shape (n_classes, n_classes)
        The estimated fraction of the sampled area with each true (row) and mapped (column) class.
    """

    overall_accuracy: float
    margin: float
    per_class: pd.DataFrame
    unit: str
    unsampled: float
    proportions: pd.DataFrame

    @classmethod
    def from_sample(
        cls, sample: StratifiedSample, titles: Sequence[str], mapped_areas: np.ndarray, unit: str
    ) -> Self:
        """Estimate from a sample of the classes `titles`, and from their mapped areas."""
        class_count, is_correct = len(titles), sample.true == sample.mapped
        is_any = np.ones_like(is_correct)
        true_counts = sample.count_pixels(sample.true, class_count, is_any)
        mapped_counts = sample.count_pixels(sample.mapped, class_count, is_any)
        correct_counts = sample.count_pixels(sample.true, class_count, is_correct)
        totals = true_counts.sum(axis=1, keepdims=True)

        weights = sample.point_weights
        max_weight = weights.max()
        max_mapped_weights = np.max(weights[:, None] * (mapped_counts > 0), axis=0)
        correct_totals = correct_counts.sum(axis=1, keepdims=True)
        overall, overall_margin = sample.estimate_ratios(correct_totals, totals, max_weight)
        fractions, fraction_margins = sample.estimate_ratios(true_counts, totals, max_weight)
        users = sample.estimate_ratios(correct_counts, mapped_counts, max_mapped_weights)
        producers = sample.estimate_ratios(correct_counts, true_counts, max_weight)

        total_area, sampled_area = float(mapped_areas.sum()), sample.sampled_area
        unsampled = abs(round(1 - sampled_area / total_area, _FRACTION_DECIMALS))
        per_class = {
            "mapped_area": mapped_areas,
            "area": fractions * sampled_area,
            "area_margin": fraction_margins * sampled_area + unsampled * total_area,
            "users_accuracy": users[0],
            "users_margin": users[1],
            "producers_accuracy": producers[0],
            "producers_margin": producers[1],
        }
        proportions = np.zeros((class_count, class_count))
        np.add.at(proportions, (sample.true, sample.mapped), weights[sample.strata])
        rows, columns = pd.Index(titles, name="true"), pd.Index(titles, name="mapped")
        return cls(
            overall_accuracy=overall.item(),
            margin=overall_margin.item() + unsampled,
            per_class=pd.DataFrame(per_class, pd.Index(titles)),
            unit=unit,
            unsampled=unsampled,
            proportions=pd.DataFrame(proportions / proportions.sum(), rows, columns),
        )
