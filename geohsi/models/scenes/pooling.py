"""Putting several scenes into the same bands, so that they can train one model."""

from dataclasses import replace
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from ...core.errors import Argument, GeohsiError, build_argument_error
from ...grid.tiling import map_tiles
from ...spectral.band_matching import BandSet
from ...spectral.projection import Projection
from ...spectral.scene import SceneArrays
from ..scale_check import draw_examples
from .screening import LARGE_PATCH_COUNT, SceneSample

_OWNER = "first scene"


def align_bands(scenes: dict[int, SceneArrays], *, needs_lidar: bool) -> dict[int, SceneArrays]:
    """Return the scenes in the bands of the first. A band that one lacks is NaN in it."""
    first, aligned = scenes[min(scenes)], {}
    for index, scene in scenes.items():
        try:
            if needs_lidar and scene.layer_count != first.layer_count:
                raise GeohsiError(
                    f"It has {scene.layer_count} LiDAR layer(s), and the first {first.layer_count}."
                )
            aligned[index] = scene if scene is first else _align_scene(scene, first)
        except GeohsiError as error:
            raise GeohsiError(f"Scene {index + 1}: ", error) from error
    return aligned


def restrict_bands(scenes: dict[int, SceneArrays], other: Any) -> dict[int, SceneArrays]:
    """Mark as bad the bands that `other`, a scene or a list of wavelengths, does not have."""
    if other is None:
        return scenes
    first = scenes[min(scenes)]
    if isinstance(other, xr.Dataset | xr.DataArray) and {"y", "x"} <= set(other.dims):
        arrays = SceneArrays.from_xarray(other)
        wavelength = None if arrays.wavelength is None else arrays.wavelength[arrays.good_band]
    elif (wavelength := np.ravel(other)).dtype.kind not in "iuf":
        raise build_argument_error("bands", "a scene, or wavelengths in nanometres", other)
    if wavelength is None or first.wavelength is None:
        raise GeohsiError(
            Argument("bands"),
            " needs the wavelengths of both scenes. Pass ",
            Argument("wavelengths", to="open_scene"),
            ".",
        )
    other_bands = BandSet(len(wavelength), wavelength.astype(float), None)
    match = BandSet.from_scene(first).match(other_bands, np.arange(len(first.spectra)))
    # A band of `other` that matches exactly must not also admit one of an overlapping detector.
    exact_matches = match.nearest[first.good_band & ~match.is_shifted]
    is_redundant = match.is_shifted & np.isin(match.nearest, exact_matches)
    good_band = first.good_band & (match.shifts <= match.max_shifts) & ~is_redundant
    if not good_band.any():
        raise GeohsiError("The scene has no band at the wavelengths of ", Argument("bands"), ".")
    return {index: replace(scene, good_band=good_band) for index, scene in scenes.items()}


def _align_scene(scene: SceneArrays, first: SceneArrays) -> SceneArrays:
    bands, scene_bands = BandSet.from_scene(first), BandSet.from_scene(scene)
    match = bands.match(scene_bands, np.arange(bands.count), _OWNER)
    is_found = ~match.find_missing(np.ones(scene_bands.count, bool))
    is_present = is_found & scene.good_band[match.nearest]
    spectra, stored = scene.spectra, scene.stored
    if (match.is_shifted & is_found).any():
        spectra, stored = _resample_scene(scene, first, is_present, match.nearest), None
    elif not np.array_equal(match.nearest, np.arange(scene_bands.count)):
        spectra, stored = spectra[match.nearest].rechunk({0: -1}), None
    if (first.good_band & ~is_present).any():
        spectra, stored = da.where(is_present[:, None, None], spectra, np.float32("nan")), None
    return replace(first, spectra=spectra, lidar=scene.lidar, stored=stored)


def _resample_scene(
    scene: SceneArrays, first: SceneArrays, is_present: np.ndarray, nearest: np.ndarray
) -> da.Array:
    """Return the lazy spectra at the first scene's wavelengths."""
    first_sample, sample = (
        SceneSample.read(s.spectra, None, LARGE_PATCH_COUNT) for s in (first, scene)
    )
    is_empty = sample.find_empty_bands()
    is_used = is_present & first.good_band & ~first_sample.find_empty_bands() & ~is_empty[nearest]
    examples = draw_examples(first_sample.pixels[is_used])
    match = BandSet.from_scene(first).match(
        BandSet.from_scene(scene), np.flatnonzero(is_used), _OWNER
    )
    mean = examples.mean(axis=1)
    resampling, _ = match.fit_resampling(scene.good_band & ~is_empty, mean, examples)
    constants, leading = (resampling, mean, is_used), (len(is_used),)
    return map_tiles(_resample_tile, scene.spectra, *constants, tiles=scene.tiles, leading=leading)


def _resample_tile(
    tile: np.ndarray, resampling: Projection, mean: np.ndarray, is_used: np.ndarray
) -> np.ndarray:
    spectra = np.full((len(is_used), *tile.shape[1:]), np.nan, np.float32)
    resampled = resampling(tile) + mean[:, None, None]
    spectra[is_used] = resampled
    return spectra
