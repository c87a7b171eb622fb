"""Stratified random samples of a map, for estimating its accuracy and its class areas.

The strata are the mapped classes, as in Olofsson et al. 2014 (Remote Sensing of Environment 148,
42-57).
"""

import math
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, Any

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

from ..core.errors import Argument, GeohsiError, build_argument_error, check_integer, format_list
from ..core.legend import ClassNameIndex, Legend, validate_class_codes
from ..grid import Grid
from ..grid.areas import PixelAreas
from ..grid.chunks import plan_tiles
from ..grid.tiling import TileWindow, reduce_tiles
from ..io.formats.detection import Source
from ..labels.points import build_points
from ..postprocessing.opening import NO_CODE, TILE_SIZE, open_map
from .area_estimation import MAX_BERNOULLI_VARIANCE

if TYPE_CHECKING:
    from geopandas import GeoDataFrame

MAX_POINT_COUNT = 100_000

_DEFAULT_ACCURACY = 0.75
_DEFAULT_MIN_PER_CLASS = 50
_MIN_STRATUM_SAMPLE_SIZE = 2  # a variance needs two points


@dataclass(frozen=True)
class Reservoir:
    """The pixels of one stratum that have the lowest random keys, which are a random sample of it.

    Attributes
    ----------
    area
        The area of the whole stratum.
    keys, pixels : ndarray of shape (n_pixels,)
        The key and the flat index of each pixel, in any order.
    """

    area: float
    keys: np.ndarray
    pixels: np.ndarray

    @classmethod
    def draw_by_area(
        cls, pixels: np.ndarray, areas: np.ndarray, size: int, rng: np.random.Generator
    ) -> "Reservoir":
        """Draw up to `size` pixels with probability proportional to their `areas`."""
        keys = rng.standard_exponential(len(pixels)) / areas
        return cls(areas.sum(), keys, pixels).truncate(size)

    @classmethod
    def draw_uniformly(
        cls, pixels: np.ndarray, pixel_area: float, size: int, rng: np.random.Generator
    ) -> "Reservoir":
        """Like `draw_by_area` for equal areas, but without generating a key for every pixel."""
        size = min(size, len(pixels))
        # The gaps between sorted exponential keys are exponential, at the rate of the pixels left.
        remaining_areas = pixel_area * (len(pixels) - np.arange(size))
        keys = np.cumsum(rng.standard_exponential(size) / remaining_areas)
        return cls(pixel_area * len(pixels), keys, rng.choice(pixels, size, replace=False))

    def truncate(self, size: int) -> "Reservoir":
        """Return the reservoir of at most `size` pixels."""
        if len(self.keys) <= size:
            return self
        indexes = np.argpartition(self.keys, size)[:size]
        return Reservoir(self.area, self.keys[indexes], self.pixels[indexes])

    def merge(self, other: "Reservoir") -> "Reservoir":
        """Return the reservoir of two disjoint parts of a stratum."""
        keys = np.concatenate([self.keys, other.keys])
        pixels = np.concatenate([self.pixels, other.pixels])
        return Reservoir(self.area + other.area, keys, pixels)


@dataclass(frozen=True)
class _Design:
    """What the sample sizes depend on. Each array has shape (n_strata,)."""

    area_fractions: np.ndarray
    deviations: np.ndarray  # the expected standard deviation of a point's correctness
    capacities: np.ndarray  # the number of pixels that can be drawn
    min_per_class: int | None

    def compute_minimums(self, count: int) -> np.ndarray:
        """Return the smallest sample size of each stratum, in a sample of `count` points."""
        minimum = self.min_per_class
        if minimum is None:
            equal_share = count // (2 * len(self.capacities))
            minimum = max(min(equal_share, _DEFAULT_MIN_PER_CLASS), _MIN_STRATUM_SAMPLE_SIZE)
        return np.minimum(self.capacities, minimum)

    def allocate_points(self, count: int) -> np.ndarray:
        """Return the Neyman allocation of `count` points, within the bounds of each stratum."""
        minimums = self.compute_minimums(count)
        strata = np.repeat(np.arange(len(minimums)), self.capacities - minimums)
        sizes = np.concatenate(list(map(np.arange, minimums, self.capacities)))
        # Each further point goes to the stratum in which it lowers the variance most.
        variances = np.square(self.area_fractions * self.deviations)
        reductions = variances[strata] / (sizes * (sizes + 1.0))
        order = np.argsort(-reductions, kind="stable")
        chosen = strata[order[: max(count - minimums.sum(), 0)]]
        return minimums + np.bincount(chosen, minlength=len(minimums))

    def find_count(self, standard_error: float) -> int:
        """Return the smallest count that gives the overall accuracy that `standard_error`."""
        variances = np.square(self.area_fractions * self.deviations)

        def is_sufficient(count: int) -> bool:
            sizes = self.allocate_points(count)
            variance = variances @ (1 / np.maximum(sizes - 1, 1))
            return bool(sizes.sum() == count and variance <= standard_error**2)

        return bisect_left(range(self.capacities.sum()), True, key=is_sufficient)


def sample_validation_points(
    map: Source,
    count: int | None = None,
    *,
    standard_error: float | None = None,
    expected_accuracy: float | Mapping[Any, float] = _DEFAULT_ACCURACY,
    min_per_class: int | None = None,
    seed: int = 0,
) -> "GeoDataFrame":
    """Draw a random sample of a map's pixels, stratified by its classes, to label for `assess`.

    Each class gets a minimum number of points. The others are allocated to minimise the standard
    error of the overall accuracy, which by default means in proportion to area. The map is computed
    once, tile by tile.

    Parameters
    ----------
    map
        A class map ``(y, x)``, as an array or a path. Nodata is not sampled.
    count
        The number of points, up to 100,000.
    standard_error
        Instead of `count`: the target standard error of the overall accuracy, as a fraction. With
        0.01, its 95 % confidence interval is about ± 2 percentage points.
    expected_accuracy
        The user's accuracy that you expect, for all classes or as a mapping from some classes'
        names or codes. It affects the size and the allocation of the sample, but biases nothing.
    min_per_class
        Minimum points for a class that has enough pixels. By default 50, or fewer if those would
        take over half of the sample.
    seed
        The same seed gives the same points, whatever the map's chunks.

    Returns
    -------
    geopandas.GeoDataFrame
        Pixel centres with their ``row`` and ``column``, an empty ``label`` to fill in, the map's
        code as ``stratum``, and its ``stratum_area_fraction``. Keep the last two, by which `assess`
        weights the points. The first rows, however many, are a stratified random sample too.
    """
    reservoir_size = _get_reservoir_size(count, standard_error, min_per_class)
    seed = check_integer("seed", seed, 0)
    class_map = open_map(map)
    grid, nodata = Grid.from_xarray(class_map), class_map.attrs.get("nodata", NO_CODE)
    reservoirs = sample_strata(class_map.data, nodata, grid, reservoir_size, seed)
    codes = validate_class_codes(np.array(list(reservoirs)), "The map")
    areas = np.array([reservoirs[code].area for code in codes])
    accuracies = _get_expected_accuracies(expected_accuracy, codes, class_map)
    design = _Design(
        areas / areas.sum(),
        np.sqrt(accuracies * (1 - accuracies)),
        np.array([len(reservoirs[code].keys) for code in codes]),
        min_per_class,
    )
    if count is None:
        count = design.find_count(standard_error or 0)
    _check_count(count, design)

    sizes, rng = design.allocate_points(count), np.random.default_rng(seed)
    strata = np.repeat(np.arange(len(codes)), sizes)
    pixel_parts, position_parts = [], []
    for code, size in zip(codes, sizes, strict=True):
        reservoir = reservoirs[code]
        pixel_parts.append(reservoir.pixels[np.argsort(reservoir.keys)[:size]])
        position_parts.append((np.arange(size) + rng.random(size)) / size)
    # Each stratum is spread evenly over the rows, since people label from the top and stop early.
    order = np.argsort(np.concatenate(position_parts))
    rows, columns = np.divmod(np.concatenate(pixel_parts)[order], class_map.sizes["x"])
    points = build_points(rows, columns, class_map)
    return points.assign(
        stratum=codes[strata[order]], stratum_area_fraction=design.area_fractions[strata[order]]
    )


def _get_reservoir_size(
    count: int | None, standard_error: float | None, min_per_class: int | None
) -> int:
    """Check the arguments, and return the most points that they can allocate to one stratum."""
    if min_per_class is not None:
        check_integer("min_per_class", min_per_class, _MIN_STRATUM_SAMPLE_SIZE)
    if (count is None) == (standard_error is None):
        raise GeohsiError(
            "Pass either ", Argument("count", 500), " or ", Argument("standard_error", 0.02), "."
        )
    if standard_error is None:
        if check_integer("count", count) > MAX_POINT_COUNT:
            raise build_argument_error("count", f"at most {MAX_POINT_COUNT:,}", count)
        return check_integer("count", count)
    min_error = math.sqrt(MAX_BERNOULLI_VARIANCE / MAX_POINT_COUNT)
    if not isinstance(standard_error, Real) or not min_error <= standard_error < 0.5:
        expected = f"a fraction from {min_error:.4f} to 0.5, such as 0.01 for one percentage point"
        raise build_argument_error("standard_error", expected, standard_error)
    size = math.ceil(MAX_BERNOULLI_VARIANCE / standard_error**2) + 1
    return max(size, min_per_class or _MIN_STRATUM_SAMPLE_SIZE)


def _check_count(count: int, design: _Design) -> None:
    if count > design.capacities.sum():
        expected = f"at most the map's {design.capacities.sum():,} classified pixels"
        raise build_argument_error("count", expected, count)
    minimums = design.compute_minimums(count)
    if count < minimums.sum():
        expected = (
            f"at least {minimums.sum():,}, to give each of the map's {len(minimums)} classes "
            f"{minimums.max()} points"
        )
        raise build_argument_error("count", expected, count)


def _get_expected_accuracies(
    expected_accuracy: float | Mapping[Any, float], codes: np.ndarray, class_map: xr.DataArray
) -> np.ndarray:
    """Return the expected user's accuracy of each of `codes`."""
    legend = Legend.from_attrs(class_map.attrs)
    legend = legend.select_codes([*legend.codes, *codes])
    names = ClassNameIndex(legend.display_names_by_code)
    if not isinstance(expected_accuracy, Mapping):
        expected_accuracy = dict.fromkeys(legend.codes, expected_accuracy)
    accuracies: dict[int, float] = {}
    for key, accuracy in expected_accuracy.items():
        if not isinstance(accuracy, Real) or not 0 < float(accuracy) < 1:
            raise build_argument_error("expected_accuracy", "a fraction between 0 and 1", accuracy)
        code = key if key in legend.codes else names.get_code(key)
        if code not in legend.codes:
            raise GeohsiError(
                Argument("expected_accuracy", subject=True),
                f" names {key!r}, but the classes are {format_list(legend.display_names, 30)}.",
            )
        accuracies[code] = float(accuracy)
    return np.array([accuracies.get(code, _DEFAULT_ACCURACY) for code in codes])


def sample_strata(
    codes: da.Array, nodata: float, grid: Grid, size: int, seed: int
) -> dict[int, Reservoir]:
    """Return a random sample of up to `size` pixels of each of the `codes` ``(y, x)``."""
    reservoirs = reduce_tiles(
        _sample_tile,
        partial(_merge_reservoirs, size=size),
        codes,
        PixelAreas.from_grid(grid),
        nodata,
        size,
        seed,
        # The keys are seeded by tile, so the tiles must not depend on the chunks or the machine.
        tiles=plan_tiles(codes.shape, TILE_SIZE, worker_count=1),
        pass_window=True,
    ).compute()
    if not reservoirs:
        raise GeohsiError("The map is nodata at every pixel.")
    return reservoirs


def _sample_tile(
    tile: np.ndarray,
    pixel_areas: PixelAreas,
    nodata: float,
    size: int,
    seed: int,
    *,
    window: TileWindow,
) -> dict[int, Reservoir]:
    top, left = window[0].start, window[1].start
    rng = np.random.default_rng([seed, top, left])
    codes = tile.ravel()
    present_codes = pd.unique(codes)
    areas = None if pixel_areas.is_uniform else pixel_areas.compute_window(*window).ravel()
    reservoirs = {}
    for code in validate_class_codes(present_codes[present_codes != nodata], "The map").tolist():
        indexes = np.flatnonzero(codes == code)
        if areas is None:
            local = Reservoir.draw_uniformly(indexes, pixel_areas.lattice.item(), size, rng)
        else:
            local = Reservoir.draw_by_area(indexes, areas[indexes], size, rng)
        rows, columns = np.divmod(local.pixels, tile.shape[1])
        pixels = (rows + top) * pixel_areas.shape[1] + columns + left
        reservoirs[code] = Reservoir(local.area, local.keys, pixels)
    return reservoirs


def _merge_reservoirs(
    first: dict[int, Reservoir], second: dict[int, Reservoir], size: int
) -> dict[int, Reservoir]:
    shared_codes = first.keys() & second.keys()
    merged = {code: first[code].merge(second[code]).truncate(size) for code in shared_codes}
    return first | second | merged
