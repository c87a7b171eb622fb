"""The tiles of a scene, of LiDAR or of labels, and their mosaic as one raster."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import dask.array as da
import numpy as np

from ..core.errors import GeohsiError
from ..grid import Grid
from ..grid.mosaic import LazyTile, build_mosaic, compute_union
from ..grid.resample import ValueKind
from .acquisition import Acquisition
from .files import File
from .formats.detection import NamedSource, find_data_file, read_raster
from .raster import Chunks, Raster, check_size, parse_chunks
from .scales import MAX_TILE_SCALE_RATIO, check_same_scale, estimate_raster_magnitude, select_evenly
from .sources import SourceEntry, Sources, is_sidecar

_MAX_EMPTY_CHUNK_COUNT = 200_000
_WAVELENGTH_TOLERANCE = 0.5  # nm
_MAX_SCALE_SAMPLE_COUNT = 4


def list_raster_parts(items: Sequence[SourceEntry], *, sidecars: bool = True) -> list[NamedSource]:
    """Return each raster of `items` once, without the sidecars that a glob also matches.

    If `items` hold nothing else and `sidecars` is true, the sidecars are taken to be rasters.
    """
    parts = [part for item in items for part in item.parts]
    candidates = [part for part in parts if not is_sidecar(part)]
    if not candidates and sidecars:
        candidates = parts
    unique_parts: dict[File | int, NamedSource] = {}
    for index, (content, name) in enumerate(candidates):
        key = find_data_file(content) if isinstance(content, File) else index
        unique_parts.setdefault(key, (content, name))
    return list(unique_parts.values())


def read_rasters(source: Any, variable: str | None) -> list[Raster]:
    """Return the rasters of two or three dimensions in `source`, such as LiDAR or labels."""
    items = Sources.from_argument(source).entries
    for item in items:
        if item.is_container:
            raise GeohsiError(
                f"{item.name} is a directory but not a Zarr store. Name a file in it."
            )
    return [read_raster(part, variable, (2, 3)) for part in list_raster_parts(items)]


def group_band_files(rasters: Sequence[Raster]) -> list[Acquisition]:
    """Return a tile for each raster, or for each group of single-band files of one footprint."""
    groups: dict[Any, list[Raster]] = defaultdict(list)
    for index, raster in enumerate(rasters):
        grid = raster.grid
        footprint = np.round(grid.bounds, 6).tobytes() if grid.transform else grid
        is_band_file = raster.band_count == 1 and not isinstance(raster.pixels, da.Array)
        groups[(footprint, grid.crs) if is_band_file else index].append(raster)
    return [Acquisition(bands, requires_all_bands=False) for bands in groups.values()]


def mosaic_tiles(
    tiles: Sequence[Acquisition], value_kind: ValueKind, chunks: Chunks = None
) -> Raster:
    """Return the mosaic of `tiles`. Where they overlap, the first with data wins a pixel.

    `value_kind` chooses the resampling of tiles on other grids, and `chunks` is the user's
    argument.
    """
    first_tile, first_raster = tiles[0], tiles[0].rasters[0]
    if len(tiles) == len(first_tile.rasters) == 1 and not first_tile.masks:
        return first_raster
    if np.dtype(first_raster.dtype).kind == "M":
        return _mosaic_dates(tiles, chunks)
    name = first_tile.name
    if len(tiles) > 1:
        name = f"The mosaic of {name} and {len(tiles) - 1} more"
        _check_compatible(tiles)
        if value_kind == "spectra":
            _check_scales(tiles)
    grid = compute_union([tile.grid for tile in tiles])
    shape = (first_tile.band_count, *grid.shape)
    check_size(shape, name)
    chunk_shape = parse_chunks(chunks, first_raster.choose_chunk_shape(shape))
    _check_gaps(tiles, grid, chunk_shape, name)
    readers = [
        LazyTile(tile.name, tile.grid, tile.rasters[0].to_dask())
        if isinstance(tile.rasters[0].pixels, da.Array)
        else tile
        for tile in tiles
    ]
    good_bands = [tile.concatenate_band_attribute("good_band") for tile in tiles]
    known_good_bands = [flags for flags in good_bands if flags is not None]
    return Raster(
        name,
        build_mosaic([readers], grid, chunk_shape, value_kind, first_raster.dtype)[0],
        grid,
        block_shape=chunk_shape,
        is_decoded=True,
        dtype=first_raster.dtype,
        band_names=tuple(first_tile.band_names)
        if len(first_tile.band_names) == first_tile.band_count
        else None,
        wavelength=first_tile.concatenate_band_attribute("wavelength"),
        fwhm=first_tile.concatenate_band_attribute("fwhm"),
        quantity=first_raster.quantity,
        good_band=np.all(known_good_bands, axis=0) if known_good_bands else None,
    )


def mosaic_rasters(rasters: Sequence[Raster], value_kind: ValueKind) -> Raster:
    """Return the mosaic of LiDAR or label tiles on their own grid, so that no seam is resampled."""
    return mosaic_tiles(
        [Acquisition([raster], requires_all_bands=False) for raster in rasters], value_kind
    )


def are_disjoint(grids: Sequence[Grid]) -> bool:
    """Return whether the grids are georeferenced and no two share a pixel."""
    if any(grid.transform is None for grid in grids):
        return False
    import shapely

    top, left, bottom, right = np.array([grid.find_pixel_bounds(grids[0]) for grid in grids]).T
    margin = 0.25  # of a pixel, so that boxes with a common edge do not intersect
    boxes = shapely.box(left + margin, top + margin, right - margin, bottom - margin)
    tree = shapely.STRtree(boxes)
    return all(len(tree.query(box)) == 1 for box in boxes)


def _mosaic_dates(tiles: Sequence[Acquisition], chunks: Chunks) -> Raster:
    """Mosaic the stored days as if they were classes, and decode them afterwards."""
    tiles_in_days = [
        replace(tile, rasters=[replace(raster, dtype=np.float64) for raster in tile.rasters])
        for tile in tiles
    ]
    raster = mosaic_tiles(tiles_in_days, "classes", chunks)
    return replace(raster, dtype=tiles[0].rasters[0].dtype, is_decoded=False, nodata=np.nan)


def _check_compatible(tiles: Sequence[Acquisition]) -> None:
    """Refuse a tile without georeferencing, or with other bands than the first."""
    first = tiles[0]
    expected = first.concatenate_band_attribute("wavelength")
    for tile in tiles:
        if tile.grid.transform is None:
            raise GeohsiError(f"{tile.name} has no georeferencing, which a mosaic needs.")
        if tile.band_count != first.band_count:
            raise GeohsiError(
                f"{tile.name} has {tile.band_count} bands, and {first.name} {first.band_count}."
            )
        actual = tile.concatenate_band_attribute("wavelength")
        if actual is None and expected is None:
            continue
        if actual is None or expected is None:
            raise GeohsiError(f"Only one of {tile.name} and {first.name} lists its wavelengths.")
        differences = np.abs(actual - expected)
        band = differences.argmax()
        if differences[band] > _WAVELENGTH_TOLERANCE:
            raise GeohsiError(
                f"{tile.name} has other wavelengths than {first.name}: band {band + 1} lies "
                f"at {actual[band]:g} nm, not {expected[band]:g}."
            )


def _check_gaps(
    tiles: Sequence[Acquisition], grid: Grid, chunk_shape: tuple[int, int], name: str
) -> None:
    """Refuse a mosaic whose empty chunks alone would make its Dask graph too large."""
    chunk_pixel_count = math.prod(
        size if size > 0 else full_size
        for size, full_size in zip(chunk_shape, grid.shape, strict=True)
    )
    empty_pixel_count = math.prod(grid.shape) - sum(math.prod(tile.grid.shape) for tile in tiles)
    if empty_pixel_count > _MAX_EMPTY_CHUNK_COUNT * chunk_pixel_count:
        raise GeohsiError(
            f"{name} would span {grid.shape[0]:,} x {grid.shape[1]:,} pixels, nearly all empty. "
            "Open sites that are this far apart one by one; geohsi.fit takes a list of them."
        )


def _check_scales(tiles: Sequence[Acquisition]) -> None:
    """Refuse tiles on different scales. Integers with one type and one gain share a scale."""
    groups: dict[tuple[np.dtype, float], list[Acquisition]] = defaultdict(list)
    for tile in tiles:
        raster = tile.rasters[0]
        groups[raster.pixels.dtype, float(np.mean(raster.gain))].append(tile)
    if len(groups) == 1 and tiles[0].rasters[0].pixels.dtype.kind != "f":
        return
    magnitudes: dict[str, float | None] = {}
    for group in select_evenly(list(groups.values()), _MAX_SCALE_SAMPLE_COUNT):
        for tile in select_evenly(group, _MAX_SCALE_SAMPLE_COUNT):
            name = f"{tile.name} {len(magnitudes) + 1}" if tile.name in magnitudes else tile.name
            magnitudes[name] = estimate_raster_magnitude(tile.rasters)
    check_same_scale(magnitudes, MAX_TILE_SCALE_RATIO)
