"""A spectral library in the bands of a scene: resampling, band selection and the scale check."""

import math
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

from ..core.atomic import PathLike
from ..core.errors import Argument, GeohsiError, GeohsiWarning, format_list
from ..core.legend import MAX_CLASS_COUNT
from ..io.formats.units import convert_to_nanometres
from .band_matching import impute_missing_bands
from .library import open_library
from .scene import Scene, SceneArrays

Library = xr.DataArray | PathLike

MAX_SCALE_RATIO = 10  # halfway, on a log scale, from equal units to per cent against fractions

_MIN_BAND_COUNT = 2
_SAMPLE_SIDE = 24  # pixels; a sample is a square lattice
_CENTRE_SIDE = 256  # pixels
_MIN_SAMPLE_COUNT = 100
_BATCH_SIZE = 2**18  # values; as float32 these stay in the cache
_MAX_INFERRED_FWHM = 25.0  # nm; wider spacings, as in multispectral sensors, are mostly gaps
_MAX_DISTANCE = 0.6  # from a scene's band to the nearest band of the library, in band widths
_SAME_WAVELENGTH = 0.01  # nm
_FWHM_PER_SIGMA = math.sqrt(8 * math.log(2))
_RESPONSE_OFFSETS = np.linspace(-4, 4, 81)  # in standard deviations
_MAX_LOST_FRACTION = 0.1  # of the library's bands, to spectra with missing values


@dataclass(frozen=True, eq=False)
class Endmembers:
    """Library spectra in the bands that both the library and a scene have data in.

    Attributes
    ----------
    spectra
        float64 ``(spectrum, band)``.
    class_indexes
        For each spectrum, the index of its class in `class_names`.
    class_names
        The classes, in the order of their first spectra.
    bands
        The indexes of the bands in the scene.
    examples
        Complete pixels ``(band, pixel)`` of the scene, for imputing missing values.
    """

    spectra: np.ndarray
    class_indexes: np.ndarray
    class_names: tuple[str, ...]
    bands: np.ndarray
    examples: np.ndarray

    @classmethod
    def from_library(cls, library: Library, scene: Scene, arrays: SceneArrays, check: bool) -> Self:
        """Resample `library` to the scene of `arrays`. If `check`, refuse another scale."""
        library = _validate_library(library)
        class_indexes, class_names = pd.factorize(library["label"].to_numpy().astype(str))
        if len(class_names) > MAX_CLASS_COUNT:
            raise GeohsiError(
                f"library has {len(class_names):,} classes; the limit is {MAX_CLASS_COUNT:,}."
            )
        spectra = resample_library(library, scene, len(arrays.spectra))
        is_shared = arrays.good_band & np.isfinite(spectra).all(axis=0)

        # The centre is quick to read. The whole scene is read only if the centre raises a doubt.
        sample = _read_sample(arrays.spectra, _CENTRE_SIDE)
        bands, examples = _select_bands(sample, is_shared)
        ratio = _estimate_scale_ratio(spectra[:, bands], examples)
        if examples.shape[1] < _MIN_SAMPLE_COUNT or (check and not _is_same_scale(ratio)):
            sample = _read_sample(arrays.spectra, max(arrays.spectra.shape))
            bands, examples = _select_bands(sample, is_shared)
            ratio = _estimate_scale_ratio(spectra[:, bands], examples)

        if len(bands) < _MIN_BAND_COUNT:
            raise GeohsiError(
                f"The library ({_describe_bands(library)}) and the scene "
                f"({_describe_bands(scene)}) share {len(bands)} usable bands; the minimum is "
                f"{_MIN_BAND_COUNT}."
            )
        is_zero = ~spectra[:, bands].any(axis=1)
        if is_zero.any():
            raise GeohsiError(
                f"The library's {format_list(library['label'].to_numpy()[is_zero])} is 0 in every "
                "band that is used. Remove it: shade needs no spectrum."
            )
        if check and not _is_same_scale(ratio):
            raise _build_scale_error(ratio)
        return cls(spectra[:, bands], class_indexes, tuple(map(str, class_names)), bands, examples)

    @property
    def memberships(self) -> np.ndarray:
        """The one-hot matrix ``(class, spectrum)``."""
        return np.equal.outer(range(len(self.class_names)), self.class_indexes).astype(np.float64)

    def select_spectra(self, is_selected: np.ndarray) -> Self:
        """Return only the spectra where `is_selected` is true, with the same classes."""
        class_indexes = self.class_indexes[is_selected]
        return replace(self, spectra=self.spectra[is_selected], class_indexes=class_indexes)

    def map_pixels(
        self, function: Callable[[np.ndarray], np.ndarray], tile: np.ndarray
    ) -> np.ndarray:
        """Apply `function` to a tile ``(band, y, x)`` in batches, and return ``(layer, y * x)``.

        `function` maps float32 ``(band, pixel)`` to ``(layer, pixel)``, and must propagate NaN to
        its last layer. Missing values are imputed, unless a pixel lacks over half of its bands.
        """
        bands = self.bands if len(self.bands) < len(tile) else slice(None)
        row_count = max(_BATCH_SIZE // (max(self.spectra.shape) * tile.shape[2]), 1)
        results = []
        for top in range(0, tile.shape[1], row_count):
            pixels = tile[bands, top : top + row_count].reshape(len(self.bands), -1)
            pixels = pixels.astype(np.float32, copy=False)
            with np.errstate(invalid="ignore"):
                result = function(pixels)
                is_incomplete = ~np.isfinite(result[-1])
                if is_incomplete.any():
                    imputed = impute_missing_bands(pixels[:, is_incomplete], self.examples)
                    result[:, is_incomplete] = function(
                        np.where(np.isinf(imputed), np.nan, imputed)
                    )
            results.append(result)
        return np.hstack(results)


def normalize_rows(spectra: np.ndarray) -> np.ndarray:
    """Scale each of the spectra ``(spectrum, band)`` to unit length. One of zeros stays so."""
    norms = np.linalg.norm(spectra, axis=1, keepdims=True)
    return spectra / np.where(norms > 0, norms, 1)


def resample_library(library: xr.DataArray, scene: Scene, band_count: int) -> np.ndarray:
    """Return the spectra ``(spectrum, band)`` in a scene's bands, with NaN where they have no data.

    Each band has a Gaussian response, less the width that the library's bands already have.
    Without wavelengths on both sides, the bands must correspond one to one.
    """
    values = library.to_numpy().astype(np.float64)
    is_valid = _find_valid_bands(library)
    source, target = _get_nanometres(library, "wavelength"), _get_nanometres(scene, "wavelength")
    has_same_count = values.shape[1] == band_count
    if source is None or target is None:
        if not has_same_count:
            raise _build_band_count_error(values.shape[1], band_count, target is None)
        return np.where(is_valid, values, np.nan)
    if has_same_count and np.allclose(source, target, rtol=0, atol=_SAME_WAVELENGTH):
        return np.where(is_valid, values, np.nan)

    source_fwhm, target_fwhm = _get_band_widths(library, source), _get_band_widths(scene, target)
    distances = np.nan_to_num(np.abs(target[:, None] - source), nan=np.inf)
    nearest = distances.argmin(axis=1)
    max_distances = _MAX_DISTANCE * np.maximum(target_fwhm, source_fwhm[nearest])
    is_covered = is_valid[nearest] & (distances.min(axis=1) <= max_distances)
    resampled = np.full((len(values), band_count), np.nan)
    if not is_covered.any():
        return resampled

    squared_fwhm = np.square(target_fwhm) - np.square(source_fwhm[nearest])
    sigmas = np.sqrt(squared_fwhm.clip(0)) / _FWHM_PER_SIGMA
    positions = target[is_covered, None] + sigmas[is_covered, None] * _RESPONSE_OFFSETS
    response = np.exp(-0.5 * _RESPONSE_OFFSETS**2)
    response /= response.sum()
    order = np.flatnonzero(is_valid & np.isfinite(source))
    order = order[source[order].argsort(kind="stable")]
    for index, spectrum in enumerate(values[:, order]):
        resampled[index, is_covered] = np.interp(positions, source[order], spectrum) @ response
    return resampled


def _validate_library(library: Library) -> xr.DataArray:
    """Return the library as ``(spectrum, band)``, with a ``label`` for each spectrum."""
    if isinstance(library, str | os.PathLike):
        return open_library(library)
    if not isinstance(library, xr.DataArray):
        raise GeohsiError(
            f"library must be from open_library, or a path, got {type(library).__name__}."
        )
    if library.ndim == 1:
        library = library.expand_dims("spectrum")
    band_dims = library["wavelength"].dims if "wavelength" in library.coords else ("band",)
    if library.ndim != 2 or not set(band_dims) < set(library.dims) or library.size == 0:
        raise GeohsiError(
            f"library must have dimensions (spectrum, band), got {dict(library.sizes)}."
        )
    library = library.transpose(..., *band_dims).compute()
    spectrum_dim = library.dims[0]
    labels = library["label" if "label" in library.coords else spectrum_dim].to_numpy()
    if labels.shape == library.shape[:1] and "label" in library.coords:
        return library
    return library.assign_coords(label=(spectrum_dim, np.broadcast_to(labels, len(library))))


def _find_valid_bands(library: xr.DataArray) -> np.ndarray:
    """Return which bands are good and have a value in every spectrum."""
    is_finite = np.isfinite(library.to_numpy())
    is_present = is_finite.any(axis=0)
    if "good_band" in library.coords:
        is_present &= library["good_band"].to_numpy().astype(bool)
    is_valid = is_present & is_finite.all(axis=0)
    if is_valid.sum() < (1 - _MAX_LOST_FRACTION) * is_present.sum():
        is_incomplete = ~is_finite[:, is_present].all(axis=1)
        names = library[library.dims[0]].to_numpy()[is_incomplete]
        message = (
            f"Only {is_valid.sum()} of the library's {is_present.sum()} bands are used, because "
            f"some spectra lack the others: {format_list(names)}."
        )
        warnings.warn(GeohsiWarning(message), stacklevel=5)
    return is_valid


def _get_nanometres(source: Scene, coordinate: str) -> np.ndarray | None:
    if coordinate not in source.coords:
        return None
    variable = source.coords.variables[coordinate]
    units = variable.attrs.get("units", "nm" if coordinate == "fwhm" else "")
    return convert_to_nanometres(np.atleast_1d(variable.to_numpy()), str(units))


def _get_band_widths(source: Scene, centres: np.ndarray) -> np.ndarray:
    """Return each band's stated FWHM in nanometres, or else the distance to its neighbour."""
    # In the file's order, neighbours belong to the same detector even where two overlap.
    steps = np.abs(np.diff(centres))
    spacings = np.fmin(np.append(steps, np.nan), np.append(np.nan, steps))
    inferred = np.fmin(spacings, _MAX_INFERRED_FWHM)
    stated = _get_nanometres(source, "fwhm")
    return inferred if stated is None else np.where(stated > 0, stated, inferred)


def _describe_bands(source: Scene) -> str:
    centres = _get_nanometres(source, "wavelength")
    if centres is None:
        return "no wavelengths"
    return f"{np.nanmin(centres):.0f} to {np.nanmax(centres):.0f} nm"


def _read_sample(spectra: da.Array, side: int) -> np.ndarray:
    """Return the pixels ``(band, pixel)`` with data on a lattice over the central `side` pixels."""
    window = []
    for size in spectra.shape[1:]:
        length = min(size, side)
        start = (size - length) // 2
        window.append(slice(start, start + length, math.ceil(length / _SAMPLE_SIDE)))
    # The copies let each chunk be freed as soon as it is sampled.
    pixels = spectra[:, *window].map_blocks(np.copy).compute().reshape(len(spectra), -1)
    has_data = np.isfinite(pixels) & (pixels != 0)
    return pixels[:, has_data.any(axis=0)]


def _select_bands(sample: np.ndarray, is_shared: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the shared bands that are not empty or constant, and the complete pixels in them."""
    is_finite = np.isfinite(sample)
    is_usable = is_shared & (is_finite.sum(axis=1) >= sample.shape[1] / 2)
    is_complete = is_finite[is_usable].all(axis=0)
    examples = sample[:, is_complete]
    is_constant = (examples == examples[:, :1]).all(axis=1)
    if is_constant[is_usable].sum() < is_usable.sum() / 2:  # otherwise the sample is uniform
        is_usable &= ~is_constant
    return np.flatnonzero(is_usable), examples[is_usable]


def _estimate_scale_ratio(spectra: np.ndarray, examples: np.ndarray) -> float:
    """Return the median brightness of the spectra relative to their most similar pixels."""
    if examples.size == 0:
        return 1
    pixel_norms = np.linalg.norm(examples, axis=0).clip(np.finfo(np.float32).tiny)
    nearest = (spectra @ examples / pixel_norms).argmax(axis=1)
    return float(np.median(np.linalg.norm(spectra, axis=1) / pixel_norms[nearest]))


def _is_same_scale(ratio: float) -> bool:
    return 1 / MAX_SCALE_RATIO <= ratio <= MAX_SCALE_RATIO


def _build_scale_error(ratio: float) -> GeohsiError:
    # The usual scales are 1, 100 and 10,000.
    scale = 100.0 ** -round(math.log(ratio, 100))
    return GeohsiError(
        f"The library's values are about {ratio:.3g} times the scene's, so their scales differ. "
        "Pass the factor that converts them, such as ",
        Argument("scale", scale, to="open_library"),
        ", or pass ",
        Argument("check", False),
        " if both are in the same units.",
    )


def _build_band_count_error(library_count: int, scene_count: int, is_scene: bool) -> GeohsiError:
    problem = f"The library has {library_count} bands and the scene has {scene_count}"
    if not is_scene:
        return GeohsiError(f"{problem}. The library needs wavelengths to be resampled.")
    return GeohsiError(
        f"{problem}, without wavelengths. Pass ", Argument("wavelengths", to="open_scene"), "."
    )
