"""Opening a time series as a cube of daily reflectance."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from ..core.errors import Argument, GeohsiError, GeohsiWarning, format_list
from ..core.legend import normalize_band_name
from ..grid import Grid
from ..grid.mosaic import align_cube, build_mosaic, compute_union
from .acquisition import Acquisition
from .clip import TargetArea
from .cubes import build_cube, copy_period_midpoints, is_calibrated_cube, merge_by_date, read_cube
from .dated import IMAGE_SUFFIXES, read_dated_files
from .files import File
from .formats.detection import NamedSource, Source
from .options import BandNames, ReadOptions
from .raster import REMOTE_CHUNK_SIZE, Chunks, Raster, parse_chunks
from .scales import (
    MAX_SERIES_SCALE_RATIO,
    check_same_scale,
    estimate_array_magnitude,
    estimate_raster_magnitude,
    select_evenly,
)
from .sources import SourceEntry, record_provenance, to_source_list
from .stac import read_items
from .stacks import read_stacks

_MAX_GRID_SIZE = 50_000  # pixels on a side
# Values in a tile over all dates. Smaller tiles take less memory, but open each file more often.
_TILE_VALUES = 2**24
_MAX_TILE_VALUES = 2**26
_MAX_JPEG2000_TILE_VALUES = 2**28  # it takes ten times as long to decode, which justifies more
_MIN_TILE_SIZE = 64
_TILE_SIZE_STEP = 32
_MAX_SCALE_SAMPLE_COUNT = 4
_UNREAD_FILE_ADVICE = (
    "A directory is read as the products that geohsi knows, under their own names, or else as "
    "GeoTIFFs with a date in their names. To add a store that lies in it, list that too."
)


@dataclass(frozen=True)
class _Input:
    """A cube or an acquisition, and its rank in the list of sources. The lowest wins a pixel."""

    content: xr.DataArray | Acquisition
    name: str
    rank: float


@record_provenance
def open_series(
    source: Any,
    *,
    like: Any = None,
    chunks: Chunks = None,
    bands: BandNames = None,
    scale: float | None = None,
    offset: float | None = None,
    cloud: str | None = None,
    clear: int | Sequence[int] = (),
    min_confidence: int = 0,
    buffer: int = 0,
) -> xr.DataArray:
    """Open a time series lazily.

    Parameters
    ----------
    source
        Deliveries of PlanetScope, Sentinel-2 L2A, Landsat or HLS, or other images with dates in
        their names, as a directory, archive, glob or URL; STAC items; a Zarr store, a NetCDF or a
        raster with a band for each date; or an xarray object such as stackstac and odc-stac return.
        A list of any of these is merged by date, and the first entry with a clear value wins a
        pixel. Reflectance among them is not scaled again.
    like
        An xarray object whose grid to use, or polygons to clip to. By default the grid covers all
        footprints, with the pixels of the first store or xarray object, or else the most common.
    chunks
        Chunk size in pixels, or one each for y and x.
    bands
        The bands to keep, as a list of names, or a mapping from each name to what the source
        calls it: a part of the file name, a variable, or a band number from 1. For files that
        hold all bands of a date, a list names them all.
    scale, offset
        Reflectance is ``stored * scale + offset``. Integers need a scale, unless their product,
        item or file gives one.
    cloud, clear
        The part of the file name, or the band, that marks cloud masks, and their clear values.
        Products' own masks are found automatically.
    min_confidence
        The minimum UDM2 confidence, from 0 to 100, at which a pixel counts as clear.
    buffer
        Also mask pixels within this many pixels of a cloud, shadow or haze in a mask file.

    Returns
    -------
    xarray.DataArray
        Float32 reflectance ``(time, band, y, x)``, NaN where not clear, with one step for each
        UTC date that has a scene. Within a delivery, a day's earliest clear scene wins a pixel.
    """
    options = ReadOptions(
        is_series=True,
        bands=bands,
        scale=scale,
        offset=offset,
        cloud=cloud,
        clear=tuple(np.ravel(clear).tolist()),
        min_confidence=min_confidence,
        buffer=buffer,
    )
    inputs = _read_inputs(source, options)
    cubes = {one.name: one.content for one in inputs if isinstance(one.content, xr.DataArray)}
    acquisitions = [one.content for one in inputs if isinstance(one.content, Acquisition)]
    area = _find_area([Grid.from_xarray(cube) for cube in cubes.values()], acquisitions, like)
    band_names = _match_band_names(cubes, acquisitions)
    _check_scales(cubes, acquisitions)
    default_chunks = _choose_chunk_shape(list(cubes.values()), acquisitions, band_names, area.grid)
    chunk_shape = parse_chunks(chunks, default_chunks)
    dates, values = merge_by_date(*_concatenate_inputs(inputs, band_names, area.grid, chunk_shape))
    cube = build_cube(area.clip_values(values), dates, band_names, area.grid)
    return copy_period_midpoints(cube, cubes.values())


def _read_inputs(source: Any, options: ReadOptions) -> list[_Input]:
    """Return the cubes and the acquisitions in `source`, in order of rank."""
    entries = to_source_list(source)
    sources, stac_acquisitions = read_items(entries, options)
    products = sources.read_products(options)
    items = sources.list_unread_entries(stac_acquisitions + products)
    files = list(dict.fromkeys(file for item in items for file in item.files))
    stacks = read_stacks(_select_stack_candidates(items, files), options)
    read_files = {file for _, stack_files in stacks for file in stack_files}
    dated_images = read_dated_files([file for file in files if file not in read_files], options)
    acquisitions = stac_acquisitions + products + dated_images
    read_files |= {file for acquisition in acquisitions for file in acquisition.files}
    arrays = _list_arrays(items, read_files)
    array_ids = {id(array) for array, _ in arrays}

    def is_read(part: NamedSource) -> bool:
        content, _ = part
        return content in read_files if isinstance(content, File) else id(content) in array_ids

    sources.check_all_read(is_read, _UNREAD_FILE_ADVICE)
    _check_rasters(acquisitions, options)

    order = _ListOrder(sources.entries)
    inputs, names = [], set()
    band_options = ReadOptions(is_series=True, bands=options.bands and list(options.bands))
    is_merged = not isinstance(source, Source) or len(arrays) > 1 or acquisitions or stacks
    for number, (array, name) in enumerate(arrays, 1):
        is_calibrated = is_merged and is_calibrated_cube(array, options)
        cube = read_cube(array, band_options if is_calibrated else options)
        unique_name = f"{name} {number}" if name in names else name
        names.add(name)
        inputs.append(_Input(cube, unique_name, order.rank_array(array)))
    stac_rank = _rank_stac_items(entries)
    inputs += [_Input(cube, str(paths[0]), order.rank_files(paths)) for cube, paths in stacks]
    inputs += [_Input(one, one.name, stac_rank) for one in stac_acquisitions]
    inputs += [_Input(one, one.name, order.rank_product(one)) for one in products]
    inputs += [_Input(one, one.name, order.rank_acquisition(one)) for one in dated_images]
    return sorted(inputs, key=lambda one: one.rank)


def _select_stack_candidates(items: Sequence[SourceEntry], files: Sequence[File]) -> list[File]:
    """Return the files that may hold a whole series. A directory of images offers only those."""
    beside_images: set[File] = set()
    for item in items:
        if item.is_container and any(file.suffix in IMAGE_SUFFIXES for file in item.files):
            beside_images.update(item.files)
    return [file for file in files if file.suffix in IMAGE_SUFFIXES or file not in beside_images]


def _list_arrays(
    items: Sequence[SourceEntry], read_files: set[File]
) -> list[tuple[xr.DataArray | xr.Dataset, str]]:
    """Return the xarray objects and stores, with their names."""
    arrays = []
    for item in items:
        # A store that was written into its own delivery's directory holds that delivery again.
        if not item.is_container or read_files.isdisjoint(item.files):
            arrays += [(part, name) for part, name in item.parts if not isinstance(part, File)]
    return arrays


def _check_rasters(acquisitions: Sequence[Acquisition], options: ReadOptions) -> None:
    rasters = [raster for acquisition in acquisitions for raster in acquisition.rasters]
    for raster in rasters:
        if raster.grid.transform is None:
            raise GeohsiError(f"{raster.name} has no georeferencing, which a series needs.")
    if options.scale and len({raster.pixels.dtype.kind == "f" for raster in rasters}) > 1:
        raise GeohsiError(
            "Some files hold integers and some floats, so one scale cannot suit them. Open each "
            "kind by itself, and then a list of the cubes."
        )


class _ListOrder:
    """The index in the list of sources of each file and xarray object."""

    def __init__(self, items: Sequence[SourceEntry]) -> None:
        self._file_indexes: dict[str, int] = {}
        self._array_indexes: dict[int, int] = {}
        for index, item in enumerate(items):
            for part, _ in item.parts:
                if isinstance(part, File):
                    self._file_indexes.setdefault(str(part), index)
                else:
                    self._array_indexes.setdefault(id(part), index)
        # A shell expands a glob into consecutive single files, which are still one delivery.
        self._delivery_ends = list(range(len(items)))
        is_single_file = [len(item.files) == 1 and not item.is_container for item in items]
        for index in reversed(range(len(items) - 1)):
            if is_single_file[index] and is_single_file[index + 1]:
                self._delivery_ends[index] = self._delivery_ends[index + 1]

    def rank_array(self, array: object) -> int:
        return self._array_indexes[id(array)]

    def rank_files(self, files: Sequence[File]) -> int:
        indexes = (self._file_indexes.get(str(file)) for file in files)
        return min((index for index in indexes if index is not None), default=0)

    def rank_acquisition(self, acquisition: Acquisition) -> int:
        # `files` may also hold the images of other acquisitions of the same date.
        return self._file_indexes.get(acquisition.name, self.rank_files(acquisition.files))

    def rank_product(self, acquisition: Acquisition) -> float:
        """Rank a scene that lacks its cloud mask behind the rest of its delivery."""
        index = self.rank_acquisition(acquisition)
        return index if acquisition.masks else self._delivery_ends[index] + 0.25


def _rank_stac_items(entries: Sequence[Any]) -> float:
    """Rank STAC items, which `_ListOrder` does not count, where the first of them is listed."""
    for index, entry in enumerate(entries):
        is_array = isinstance(entry, xr.DataArray | xr.Dataset)
        if not isinstance(entry, Source) or (not is_array and str(entry).endswith("json")):
            return index - 0.5
    return 0


def _check_scales(cubes: Mapping[str, xr.DataArray], acquisitions: Sequence[Acquisition]) -> None:
    """Refuse inputs on different scales. Integer files are calibrated, and so share one."""
    floats = [one for one in acquisitions if one.rasters[0].pixels.dtype.kind == "f"]
    integers = [one for one in acquisitions if one.rasters[0].pixels.dtype.kind != "f"]
    if len(cubes) + len(floats) + bool(integers) < 2:
        return
    magnitudes = {name: estimate_array_magnitude(cube.data) for name, cube in cubes.items()}
    # A scale changes from one delivery to another, or from some date on.
    by_directory = {one.name.rpartition("/")[0]: one for one in floats}
    samples = select_evenly(floats, _MAX_SCALE_SAMPLE_COUNT)
    samples += select_evenly(list(by_directory.values()), 2 * _MAX_SCALE_SAMPLE_COUNT)
    for acquisition in dict.fromkeys(samples):
        magnitudes[acquisition.name] = estimate_raster_magnitude(acquisition.rasters)
    for acquisition in select_evenly(integers, _MAX_SCALE_SAMPLE_COUNT):
        magnitudes[acquisition.name] = estimate_raster_magnitude(acquisition.rasters)
        if magnitudes[acquisition.name] is not None:
            break
    check_same_scale(magnitudes, MAX_SERIES_SCALE_RATIO)


def _find_area(
    cube_grids: list[Grid], acquisitions: Sequence[Acquisition], like: Any
) -> TargetArea:
    """Return the area that `like` selects, or else one that covers all inputs."""
    if isinstance(like, xr.DataArray | xr.Dataset):
        grid = Grid.from_xarray(like)
        if grid.transform is None and acquisitions:
            raise GeohsiError(Argument("like"), " has no georeferencing to put the series on.")
        return TargetArea(grid)
    grids = [*cube_grids, *(acquisition.grid for acquisition in acquisitions)]
    if len(set(grids)) > 1 and any(grid.transform is None for grid in grids):
        raise GeohsiError("A series without georeferencing cannot be merged with another grid.")
    area = TargetArea.from_like(like, compute_union(grids, cube_grids[0] if cube_grids else None))
    height, width = area.grid.shape
    if max(height, width) > _MAX_GRID_SIZE and len(grids) > 1:
        raise GeohsiError(
            f"The scenes span {height:,} x {width:,} pixels; the limit is {_MAX_GRID_SIZE:,} on "
            "a side. Open one site at a time, or pass ",
            Argument("like"),
            " for a part.",
        )
    return area


def _match_band_names(
    cubes: Mapping[str, xr.DataArray], acquisitions: Sequence[Acquisition]
) -> list[str]:
    """Return the bands of the series. A cube may be overwritten with it, so must lose none."""
    band_lists = {name: list(cube.band.data) for name, cube in cubes.items()}
    if acquisitions:
        band_lists[acquisitions[0].name] = _find_shared_bands(acquisitions)
    (first_name, expected), *others = band_lists.items()
    for name, actual in others:
        if set(map(normalize_band_name, actual)) != set(map(normalize_band_name, expected)):
            raise GeohsiError(
                f"{first_name} has the bands {format_list(expected, 20)}, and {name} has "
                f"{format_list(actual, 20)}. Name those to keep with ",
                Argument("bands"),
                ".",
            )
    return expected


def _find_shared_bands(acquisitions: Sequence[Acquisition]) -> list[str]:
    """Return the bands that all acquisitions have, and warn of the others."""
    band_lists = list(dict.fromkeys(tuple(acquisition.band_names) for acquisition in acquisitions))
    shared_keys = set.intersection(
        *({normalize_band_name(name) for name in names} for names in band_lists)
    )
    if not shared_keys:
        raise GeohsiError(
            f"The files share no band: {format_list(map(format_list, band_lists), 3)}."
        )
    names_by_key = {normalize_band_name(name): name for names in band_lists for name in names}
    omitted = [name for key, name in names_by_key.items() if key not in shared_keys]
    if omitted:
        message = f"Only some dates have {format_list(omitted, 20)}, so those bands are left out."
        warnings.warn(message, GeohsiWarning, stacklevel=5)
    return [name for name in band_lists[0] if normalize_band_name(name) in shared_keys]


def _index_bands(available: Sequence[str], names: Sequence[str]) -> slice | list[int]:
    """Return the indexes of `names` among the `available` bands, in any spelling."""
    if list(available) == list(names):
        return slice(None)
    keys = [normalize_band_name(name) for name in available]
    return [keys.index(normalize_band_name(name)) for name in names]


def _choose_chunk_shape(
    cubes: Sequence[xr.DataArray],
    acquisitions: Sequence[Acquisition],
    band_names: Sequence[str],
    grid: Grid,
) -> tuple[int, int]:
    if not acquisitions:
        return cubes[0].data.chunksize[2:]
    date_count = len({acquisition.date for acquisition in acquisitions}) + sum(map(len, cubes))
    finest = max(acquisitions[0].rasters, key=lambda raster: raster.grid.shape)
    tile_size = _choose_tile_size(date_count * len(band_names), grid, finest)
    return tile_size, tile_size


def _choose_tile_size(values_per_pixel: int, grid: Grid, raster: Raster) -> int:
    """Return a multiple of the stored block size if that fits in memory, to decode each once."""
    if math.prod(grid.shape) * values_per_pixel <= 2 * _TILE_VALUES and not raster.is_remote:
        return max(grid.shape)
    size = math.isqrt(_TILE_VALUES // values_per_pixel) // _TILE_SIZE_STEP * _TILE_SIZE_STEP
    size = max(size, _MIN_TILE_SIZE)
    preferred_size = min(size, REMOTE_CHUNK_SIZE) if raster.is_remote else size
    block_size, block_width = raster.block_shape
    if block_size != block_width:
        return preferred_size
    if block_size <= size:
        return max(preferred_size // block_size, 1) * block_size
    is_jpeg2000 = raster.name.lower().endswith(".jp2")
    max_values = _MAX_JPEG2000_TILE_VALUES if is_jpeg2000 else _MAX_TILE_VALUES
    while block_size**2 * values_per_pixel > max_values:
        block_size //= 2
    return max(block_size, size)


def _concatenate_inputs(
    inputs: Sequence[_Input], band_names: Sequence[str], grid: Grid, chunk_shape: tuple[int, int]
) -> tuple[np.ndarray, da.Array]:
    """Return dates and values (time, band, y, x) in the order of `inputs`. Dates may repeat."""
    dates: list[np.datetime64] = []
    parts = []
    contents: list[Any] = [one.content for one in inputs]
    for are_cubes, group in groupby(contents, key=lambda one: isinstance(one, xr.DataArray)):
        if are_cubes:
            for cube in group:
                values = cube.isel(band=_index_bands(cube.band.data, band_names)).data
                values = align_cube(values, Grid.from_xarray(cube), grid, name="The series")
                chunks = {1: -1, 2: chunk_shape[0], 3: chunk_shape[1]}
                parts.append(values.rechunk(chunks, method="tasks"))
                dates += list(cube.time.data.astype("datetime64[D]"))
        else:
            by_date: dict[np.datetime64, list[Acquisition]] = {}
            for acquisition in sorted(group, key=lambda one: one.date):
                names = np.array(acquisition.band_names)[
                    _index_bands(acquisition.band_names, band_names)
                ]
                by_date.setdefault(acquisition.date, []).append(
                    acquisition.select_bands(names.tolist())
                )
            parts.append(build_mosaic(list(by_date.values()), grid, chunk_shape))
            dates += list(by_date)
    return np.array(dates, "datetime64[D]"), da.concatenate(parts)
