"""Matching the bands of one scene to those of another, and interpolating missing bands."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from ..core.errors import GeohsiError, format_list
from .projection import Projection
from .scene import SceneArrays

MAX_MISSING_FRACTION = 0.1  # of the bands, in a whole scene
MIN_PRESENT_FRACTION = 0.5  # of the bands, in one pixel

_SHIFT_TOLERANCE = 0.5  # nm
_DEFAULT_SPACING = 10.0  # nm, for a scene of one band
_MAX_SHIFT = 0.6  # relative to the band spacing
_NEIGHBOUR_COUNT = 64  # bands that a missing band is regressed on
_RIDGE = 1e-4  # relative to a band's variance


@dataclass(frozen=True, eq=False)
class BandSet:
    """The number of a scene's bands, and their wavelengths and numbers where known."""

    count: int
    wavelength: np.ndarray | None
    numbers: np.ndarray | None

    @classmethod
    def from_scene(cls, arrays: SceneArrays) -> Self:
        """Return the bands of a scene."""
        return cls(len(arrays.spectra), arrays.wavelength, arrays.band_numbers)

    def match(self, scene: "BandSet", required: np.ndarray, owner: str = "model") -> "BandMatch":
        """Locate the bands with the indexes `required` among those of `scene`.

        `owner` names the holder of these bands in messages.
        """
        if self.wavelength is not None and scene.wavelength is not None:
            return BandMatch.from_positions(
                self.wavelength, scene.wavelength, required, owner, " nm"
            )
        if scene.count != self.count:
            raise GeohsiError(
                f"The {owner} has {self.count} bands, but the scene has {scene.count}. Bands can "
                "be selected only if both have wavelengths."
            )
        positions = scene_positions = np.arange(1.0, self.count + 1)
        numbers = positions if self.numbers is None else self.numbers
        # A file numbers its bands from 1 even if it is a subset, so only a permutation counts.
        if scene.numbers is not None and _is_permutation(scene.numbers, numbers):
            order = numbers.argsort()
            scene_positions = positions[order][numbers[order].searchsorted(scene.numbers)]
        return BandMatch.from_positions(positions, scene_positions, required, owner, "")


@dataclass(frozen=True, eq=False)
class BandMatch:
    """The scene's nearest band to each required band.

    Attributes
    ----------
    required, available
        The spectral positions of the required bands and of the scene's bands.
    nearest
        For each required band, the index of the nearest band of the scene.
    max_shifts
        For each required band, the distance beyond which it counts as missing.
    owner, unit
        For messages: who requires the bands, and the unit of the positions.
    """

    required: np.ndarray
    available: np.ndarray
    nearest: np.ndarray
    max_shifts: np.ndarray
    owner: str
    unit: str

    @classmethod
    def from_positions(
        cls,
        positions: np.ndarray,
        available: np.ndarray,
        indexes: np.ndarray,
        owner: str,
        unit: str,
    ) -> Self:
        """Match ``positions[indexes]`` to the `available` positions."""
        gaps = np.diff(np.sort(positions))
        median_spacing = np.nanmedian(gaps) if len(gaps) else _DEFAULT_SPACING
        spacings = np.fmin(np.append(gaps, np.nan), np.append(np.nan, gaps))
        spacings = spacings[positions.argsort().argsort()]
        offsets = positions[indexes, None] - available
        distances = np.nan_to_num(abs(offsets), nan=np.inf)
        nearest = distances.argmin(axis=1)
        # Where two detectors overlap, the nearest band may belong to the other detector.
        if len(positions) == len(available):
            same_index_distances = distances[np.arange(len(indexes)), indexes]
            if (same_index_distances <= median_spacing / 2).all():
                nearest = indexes
        max_shifts = _MAX_SHIFT * np.fmax(spacings[indexes], median_spacing)
        return cls(positions[indexes], available, nearest, max_shifts, owner, unit)

    @property
    def shifts(self) -> np.ndarray:
        """The distance from each required band to its nearest band."""
        offsets = self.available[self.nearest] - self.required
        return np.nan_to_num(abs(offsets), nan=np.inf)

    @property
    def is_shifted(self) -> np.ndarray:
        """Which required bands need resampling."""
        return self.shifts > np.minimum(_SHIFT_TOLERANCE, self.max_shifts)

    def find_missing(self, is_usable: np.ndarray) -> np.ndarray:
        """Return which required bands have no usable band nearby. Too many is an error."""
        is_missing = (self.shifts > self.max_shifts) | ~is_usable[self.nearest]
        if is_missing.sum() > MAX_MISSING_FRACTION * len(is_missing):
            raise GeohsiError(
                f"The scene ({len(self.available)} bands) lacks {is_missing.sum()} of the "
                f"{self.owner}'s {len(is_missing)} bands, or has them empty or marked bad: "
                f"{self.format_bands(is_missing, 8)}. At most a tenth can be interpolated."
            )
        return is_missing

    def format_bands(self, is_selected: np.ndarray, limit: int = 50) -> str:
        """List required bands by the scene's band numbers and by wavelength."""
        names = []
        for index in np.flatnonzero(is_selected):
            position, number = f"{self.required[index]:g}{self.unit}", self.nearest[index] + 1
            if self.shifts[index] > self.max_shifts[index]:
                names.append(position)
            else:
                names.append(f"band {number} ({position})" if self.unit else f"band {number}")
        return format_list(names, limit)

    def fit_resampling(
        self, is_usable: np.ndarray, mean: np.ndarray, examples: np.ndarray
    ) -> tuple[Projection, np.ndarray]:
        """Fit a linear map from the scene's bands to the required bands minus their `mean`.

        Each missing or shifted band is a regression on its neighbours. Linear interpolation would
        miss absorption features by far more than the noise, on whose scale classes differ.

        Parameters
        ----------
        is_usable
            Which of the scene's bands have data.
        mean, examples
            The mean ``(band,)`` and some spectra ``(band, pixel)``, in the required bands.

        Returns
        -------
        resampling : Projection
        simulated_examples : numpy.ndarray
            The examples in ``resampling.bands`` of the scene.
        """
        from scipy.interpolate import PchipInterpolator

        is_found = ~self.find_missing(is_usable)
        is_exact, sources = is_found & ~self.is_shifted, np.unique(self.nearest[is_found])
        exact_sources = sources.searchsorted(self.nearest[is_exact])
        positions, unique_indexes = np.unique(self.required, return_index=True)
        spectra = np.column_stack([mean, examples]).astype(np.float64)
        simulated = spectra[[0]]
        if len(positions) > 1:
            source_positions = self.available[sources].clip(positions[0], positions[-1])
            simulated = PchipInterpolator(positions, spectra[unique_indexes])(source_positions)
        simulated[exact_sources] = spectra[is_exact]

        outputs, inputs = (array[:, 1:] - array[:, :1] for array in (spectra, simulated))
        gram, cross = inputs @ inputs.T / inputs.shape[1], inputs @ outputs.T / inputs.shape[1]
        errors = _estimate_interpolation_variance(
            positions, spectra[unique_indexes], self.available[sources]
        )
        gram += np.diag(errors + _RIDGE * gram.diagonal() + 1e-30)
        weights = np.zeros((len(mean), len(sources)))
        weights[is_exact, exact_sources] = 1
        for band in np.flatnonzero(~is_exact):
            distances = abs(self.available[sources] - self.required[band])
            near = distances.argsort()[:_NEIGHBOUR_COUNT]
            weights[band, near] = np.linalg.solve(gram[np.ix_(near, near)], cross[near, band])
        return Projection(sources, simulated[:, 0], weights), simulated[:, 1:]


def impute_missing_bands(spectra: np.ndarray, examples: np.ndarray) -> np.ndarray:
    """Fill each pixel's missing bands with their conditional mean, given its other bands.

    Parameters
    ----------
    spectra
        Floats ``(band, ...)``. A pixel with under half of its bands is left as it is.
    examples
        Complete spectra ``(band, pixel)``, from which a Gaussian distribution is estimated.

    Returns
    -------
    numpy.ndarray
        A filled copy, or `spectra` itself if there is nothing to fill.
    """
    band_count = len(spectra)
    is_missing = ~np.isfinite(spectra).reshape(band_count, -1)
    missing_counts = is_missing.sum(axis=0)
    is_partial = (missing_counts > 0) & (missing_counts <= (1 - MIN_PRESENT_FRACTION) * band_count)
    if not is_partial.any() or examples.shape[1] < 2:
        return spectra

    mean, std = examples.mean(axis=1, dtype=np.float64), examples.std(axis=1, dtype=np.float64)
    std[std == 0] = 1
    standardised = (examples - mean[:, None]) / std[:, None]
    variances, axes = np.linalg.eigh(standardised @ standardised.T / examples.shape[1])
    # With few examples for each band, the small eigenvalues are underestimated.
    ridge = max(np.median(variances) * band_count / examples.shape[1], 1e-6)
    precision = axes / (variances.clip(0) + ridge) @ axes.T

    filled = spectra.reshape(band_count, -1).copy()
    pixels = np.flatnonzero(is_partial)
    packed = np.ascontiguousarray(np.packbits(is_missing[:, pixels], axis=0).T)
    _, pattern_ids = np.unique(packed.view(f"V{packed.shape[1]}").ravel(), return_inverse=True)
    order = np.argsort(pattern_ids, kind="stable")
    for group in np.split(pixels[order], np.flatnonzero(np.diff(pattern_ids[order])) + 1):
        missing = np.flatnonzero(is_missing[:, group[0]])
        residuals = (filled[:, group] - mean[:, None]) / std[:, None]
        residuals[missing] = 0
        estimates = np.linalg.solve(
            precision[np.ix_(missing, missing)], -precision[missing] @ residuals
        )
        filled[np.ix_(missing, group)] = mean[missing, None] + std[missing, None] * estimates
    return filled.reshape(spectra.shape)


def _is_permutation(first: np.ndarray, second: np.ndarray) -> bool:
    return set(first) == set(second) and len(set(second)) == len(second)


def _estimate_interpolation_variance(
    positions: np.ndarray, spectra: np.ndarray, new_positions: np.ndarray
) -> np.ndarray:
    """Return the error variance of interpolation at `new_positions`, from spectral curvature."""
    if len(positions) < 3:
        return np.zeros(len(new_positions))
    curvatures = np.square(np.diff(spectra, 2, axis=0)).mean(axis=1)
    distances = abs(new_positions[:, None] - positions).min(axis=1)
    relative_distances = (distances / np.median(np.diff(positions))).clip(0, 0.5)
    return np.interp(new_positions, positions[1:-1], curvatures) * relative_distances**2
