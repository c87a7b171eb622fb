"""The spectral angle mapper: each pixel's most similar spectrum in a library."""

import math
from functools import partial

import numpy as np
import xarray as xr

from ..core.errors import build_argument_error
from ..core.legend import ClassNameIndex, Legend
from ..core.values import build_value_array
from ..grid import get_spatial_coords
from ..grid.tiling import map_tiles
from .endmembers import Endmembers, Library, normalize_rows
from .scene import Scene, SceneArrays

_MIN_FLOAT32_ANGLE = 0.03  # radians; below it, the arc cosine amplifies rounding to over 1e-5


def match_spectra(
    scene: Scene, library: Library, *, max_angle: float | None = None, check: bool = True
) -> xr.Dataset:
    """Give each pixel the class of the library spectrum at the smallest spectral angle.

    The angle does not depend on brightness, so shade does not change it.

    Parameters
    ----------
    scene
        The scene.
    library
        Spectra ``(spectrum, band)`` with a ``label`` each, or a path for `open_library`. They are
        resampled to the scene's bands. Bands that are bad or missing in either are left out.
    max_angle
        The angle in radians beyond which a pixel matches nothing. By default there is no limit.
    check
        Refuse a library whose values are over 10 times larger or smaller than the scene's.

    Returns
    -------
    xarray.Dataset
        Lazy ``label(y, x)``, a class map with nodata where nothing matches, and ``angle(y, x)``,
        the smallest angle in radians, also where it exceeds `max_angle`.
    """
    if max_angle is not None and not 0 < max_angle <= math.pi:
        raise build_argument_error("max_angle", "in radians, over 0 and at most pi", max_angle)
    arrays = SceneArrays.from_xarray(scene)
    endmembers = Endmembers.from_library(library, scene, arrays, check)
    class_codes = _assign_codes(endmembers.class_names)
    legend = Legend.from_codes(
        class_codes, dict(zip(class_codes, endmembers.class_names, strict=True))
    )
    matches = map_tiles(
        _match_tile,
        arrays.spectra,
        endmembers,
        math.inf if max_angle is None else max_angle,
        tiles=arrays.tiles,
        leading=(2,),
    )
    spectrum_codes = [class_codes[index] for index in endmembers.class_indexes]
    code_table = np.array([*spectrum_codes, legend.nodata], legend.dtype)
    codes = matches[0].map_blocks(_look_up_codes, code_table, dtype=legend.dtype)
    coords = get_spatial_coords(scene)
    angles = build_value_array(matches[1], ("y", "x"), coords, "spectral angle")
    labels = legend.build_array(codes, ("y", "x"), coords)
    return xr.Dataset({"label": labels, "angle": angles.assign_attrs(units="rad")})


def _assign_codes(class_names: tuple[str, ...]) -> list[int]:
    """Return the code of each class: its own number, or else its alphabetical rank from 1."""
    if all(name.isdecimal() for name in class_names):
        return [int(name) for name in class_names]
    index = ClassNameIndex.from_spellings(class_names)
    return [index.get_code(name) for name in class_names]


def _match_tile(tile: np.ndarray, endmembers: Endmembers, max_angle: float) -> np.ndarray:
    """Return ``(2, y, x)``: the index of the best spectrum or -1, and the angle to it."""
    directions = normalize_rows(endmembers.spectra)
    indexes, angles = endmembers.map_pixels(partial(_find_smallest_angles, directions), tile)
    indexes[~(angles <= max_angle)] = -1
    return np.stack([indexes, angles]).reshape(2, *tile.shape[1:])


def _find_smallest_angles(directions: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    """Return the index of each pixel's nearest unit vector and the angle to it, ``(2, pixel)``."""
    matches = _compare_directions(directions.astype(np.float32), pixels)
    is_close = matches[1] < _MIN_FLOAT32_ANGLE
    if is_close.any():
        matches[:, is_close] = _compare_directions(directions, pixels[:, is_close].astype(float))
    return matches


def _compare_directions(directions: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    """Do the work of `_find_smallest_angles` in the floating-point type of the arguments."""
    products = pixels.T @ directions.T
    indexes = products.argmax(axis=1)
    squared_norms = np.einsum("bp,bp->p", pixels, pixels)
    cosines = products[np.arange(len(indexes)), indexes] / np.sqrt(squared_norms)
    return np.array([indexes, np.arccos(cosines.clip(-1, 1))], np.float32)


def _look_up_codes(indexes: np.ndarray, code_table: np.ndarray) -> np.ndarray:
    return code_table[indexes.astype(np.intp)]
