"""Writing Cloud Optimized GeoTIFFs.

GDAL's COG driver can only copy a finished raster. So the computed blocks are first written to a
plain tiled GeoTIFF, which is then copied.
"""

import errno
import glob
import re
import shutil
import warnings
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Self

import dask.array as da
import numpy as np
import rasterio
import rasterio.shutil
import xarray as xr
from rasterio._err import CPLE_BaseError  # which rasterio raises but does not export
from rasterio.errors import NotGeoreferencedWarning, RasterioError
from rasterio.windows import Window

from ...core.atomic import PathLike, check_suffix, get_tile_directory, stage_output
from ...core.errors import GeohsiError
from ...core.legend import Legend, drop_inherited_legend
from ...core.progress import create_progress_bar
from ...grid import Grid
from ...grid.dates import DATE_UNITS, encode_dates
from ..files import File
from ..formats.arrays import decode_array, is_packed
from ..formats.envi import Header
from .cog_metadata import DURATION_UNITS, create_tiled_geotiff, write_category_names
from .stream import (
    SavedBlocks,
    compute_blocks,
    compute_job_token,
    holds_data,
    load_block,
    warn_of_no_data,
)

_BLOCK_SIZE = 256
_GDAL_CACHE_BYTES = 32 * 2**20  # GDAL's default is a fraction of the machine's memory
_DIRECTORY_MEMBER_TAGS = {"GEOHSI_PART_OF": "folder"}
# Appended to the file's name: metadata, overviews, masks and attribute tables.
_SIDECAR_SUFFIXES = (
    ".aux.xml",
    ".aux",
    ".ovr",
    ".ovr.aux.xml",
    ".msk",
    ".msk.ovr",
    ".msk.aux.xml",
    ".vat.dbf",
    ".vat.cpg",
    ".hdr",
)
# Instead of the file's suffix: world files, ENVI headers and ERDAS metadata.
_TIFF_SIDECAR_SUFFIXES = (".tfw", ".tifw", ".tiffw", ".hdr")
_GENERIC_SIDECAR_SUFFIXES = (".wld", ".aux")


def write_geotiff(
    obj: xr.DataArray | xr.Dataset,
    path: PathLike,
    *,
    overwrite: bool = False,
    progress: bool = True,
) -> None:
    """Write a map, or any other raster, as a Cloud Optimized GeoTIFF, atomically.

    A class map gets a colour table, class names and overviews of the most frequent class. GIS
    programs read the names from the ``.aux.xml`` file that is written beside it. Dates are stored
    as days since 1970, and `open_scene` reads them back as dates.

    Finished tiles are kept in ``<path>.partial``. If the job is killed, the same call skips them.

    Parameters
    ----------
    obj
        An array ``(y, x)`` or ``(band, y, x)`` becomes one file. A cube becomes a directory with a
        file for each date, and a Dataset a directory with a file for each variable. Several other
        dimensions, as in ``(year, season, y, x)``, give a band for each combination. A lazy object
        is computed tile by tile, in one pass.
    path
        The file or directory to write.
    overwrite
        Replace an existing file and its sidecars, or a directory that holds nothing but an earlier
        output of this function.
    progress
        Show a progress bar, on a terminal or in a notebook.
    """
    check_suffix(path, "GeoTIFF")
    grid = Grid.from_xarray(obj)
    is_single_file = isinstance(obj, xr.DataArray) and "time" not in obj.dims
    outputs = _list_outputs(obj)
    arrays = [output.array.data for output in outputs]
    with stage_output(
        path,
        overwrite=overwrite,
        is_replaceable=Path.is_file if is_single_file else is_geotiff_directory,
        job=compute_job_token(path, arrays, "geotiff"),
        sidecar_suffixes=(".aux.xml",) if is_single_file else (),
        find_sidecars=_find_sidecars if is_single_file else None,
    ) as staging_path:
        results = compute_blocks(
            arrays, get_tile_directory(staging_path), f"Computing {staging_path.name}", progress
        )
        outputs = list(map(_Output.adopt_computed_dtype, outputs, results))
        if not any(
            holds_data(np.load(file, mmap_mode="r"), output.array.rio.nodata)
            for output, blocks in zip(outputs, results, strict=True)
            for file in blocks.list_paths().values()
        ):
            warn_of_no_data(path)
        shutil.rmtree(staging_path.parent)  # the files of an earlier attempt
        if is_single_file:
            staging_path.parent.mkdir()
            _write_cog(staging_path, outputs[0].array, _group_by_file(results[0])[0], grid, tags={})
        else:
            _write_directory(staging_path, outputs, results, grid, progress)


def is_geotiff_directory(path: Path) -> bool:
    """Return whether a directory holds nothing but what `write_geotiff` put there."""

    def is_output(file: Path) -> bool:
        if file.suffix != ".tif":
            return file.name.endswith(".tif.aux.xml")
        with File(file).open_dataset() as dataset:
            return _DIRECTORY_MEMBER_TAGS.items() <= dataset.tags().items()

    return path.is_dir() and all(map(is_output, path.iterdir()))


@dataclass(frozen=True)
class _Output:
    """A lazy array (file, band, y, x), and the names of its files if they go into a directory."""

    array: xr.DataArray
    variable_name: str
    file_names: Sequence[str]

    @classmethod
    def from_array(cls, array: xr.DataArray, variable_name: str) -> Self:
        file_names = _make_file_names(variable_name, array)
        array = drop_inherited_legend(array)
        if "time" not in array.dims:
            array = array.drop_vars("time", errors="ignore").expand_dims("time")
        if array.ndim > 4:
            array = _stack_into_bands(array)
        if is_packed(array):
            array = decode_array(array)
        if array.ndim == 3:
            array = array.expand_dims("_")
        array = array.transpose("time", ..., "y", "x")
        array = _convert_dtype(array.copy(data=da.asarray(array.data, name=False)))
        legend = Legend.from_attrs(array.attrs)
        if array.dtype.kind == "b":
            array = array.astype(np.uint8).drop_attrs(deep=False)
        elif legend.codes:
            array = array.copy(data=legend.encode_values(array.data)).assign_attrs(
                nodata=legend.nodata
            )
        return cls(array, variable_name, file_names)

    def adopt_computed_dtype(self, blocks: SavedBlocks) -> Self:
        """Switch to floats if a block holds them, as a lazy ``.dt.dayofyear`` does for NaT."""
        if self.array.dtype.kind == "f":
            return self
        for path in blocks.list_paths().values():
            if np.load(path, mmap_mode="r").dtype.kind == "f":
                return replace(self, array=self.array.astype(np.float64))
        return self


@dataclass(frozen=True)
class _FileBlock:
    """The part of a saved block that belongs to one file: `index` along its first axis."""

    path: Path
    window: tuple[slice, ...]
    index: int

    def write_to(self, dataset: rasterio.io.DatasetWriter) -> int:
        """Write the pixels, and return their checksum."""
        _, bands, rows, columns = self.window
        block = load_block(self.path, self.window)
        pixels = np.ascontiguousarray(block[self.index], dataset.dtypes[0])
        band_numbers = list(range(bands.start + 1, bands.stop + 1))
        dataset.write(pixels, band_numbers, Window.from_slices(rows, columns))
        return _compute_checksum(pixels)


def _list_outputs(obj: xr.DataArray | xr.Dataset) -> list[_Output]:
    arrays = obj.items() if isinstance(obj, xr.Dataset) else [("", obj)]
    outputs = [
        _Output.from_array(array, str(name))
        for name, array in arrays
        if {"y", "x"} <= set(array.dims)
    ]
    file_names = [name.lower() for output in outputs for name in output.file_names]
    if len(set(file_names)) < len(file_names):
        raise GeohsiError("Two variables or dates would get the same file name.")
    return outputs


def _make_file_names(variable_name: str, array: xr.DataArray) -> list[str]:
    stem = re.sub(r'[\\/:*?"<>|]', "_", variable_name)
    if "time" not in array.dims:
        return [f"{stem}.tif"]
    if array.time.dtype.kind != "M":
        raise GeohsiError(
            f"The time coordinate must hold dates (datetime64) to name the files by, got "
            f"{array.time.dtype}."
        )
    prefix = f"{stem}_" if stem else ""
    return [f"{prefix}{date}.tif" for date in array.time.dt.strftime("%Y-%m-%d").to_numpy()]


def _stack_into_bands(array: xr.DataArray) -> xr.DataArray:
    """Merge all dimensions but time, y and x into bands, named like "year 2023, season 0"."""
    dims = [dim for dim in array.dims if dim not in ("time", "y", "x")]
    labels = [[f"{dim} {label}" for label in array[dim].to_numpy()] for dim in dims]
    array = array.drop_vars(
        [name for name, coord in array.coords.items() if {*coord.dims} & {*dims}]
    )
    array = array.stack(_band=dims, create_index=False)
    return array.assign_coords(_band=[", ".join(parts) for parts in product(*labels)])


def _convert_dtype(array: xr.DataArray) -> xr.DataArray:
    """Return the array in a type that GIS programs read. Dates and durations become days."""
    dtype = array.dtype
    if dtype.kind == "M":
        return array.copy(data=encode_dates(array.data)).assign_attrs(units=DATE_UNITS)
    if dtype.kind == "m":
        return array.copy(data=array.data / np.timedelta64(1, "D")).assign_attrs(
            units=DURATION_UNITS
        )
    if dtype.kind not in "biuf":
        raise GeohsiError(f"A GeoTIFF holds real numbers or dates, got {dtype}.")
    if dtype.kind == "f":
        return array.copy(data=array.data.astype("f4" if dtype.itemsize <= 4 else "f8"))
    return array.copy(data=array.data.astype(dtype.newbyteorder("=")))


def _group_by_file(blocks: SavedBlocks) -> list[list[_FileBlock]]:
    groups = defaultdict(list)
    for window, path in blocks.iterate_windows():
        for index, file_index in enumerate(range(window[0].start, window[0].stop)):
            groups[file_index].append(_FileBlock(path, window, index))
    return list(groups.values())


def _write_directory(
    directory: Path, outputs: list[_Output], results: list[SavedBlocks], grid: Grid, progress: bool
) -> None:
    directory.mkdir(parents=True)
    file_count = sum(len(output.file_names) for output in outputs)
    with create_progress_bar(f"Writing {directory.name}", file_count, enabled=progress) as bar:
        for output, blocks in zip(outputs, results, strict=True):
            for name, file_blocks in zip(output.file_names, _group_by_file(blocks), strict=True):
                _write_cog(
                    directory / name, output.array, file_blocks, grid, _DIRECTORY_MEMBER_TAGS
                )
                bar.update()


def _write_cog(
    path: Path, array: xr.DataArray, blocks: list[_FileBlock], grid: Grid, tags: dict[str, str]
) -> None:
    tiled_path = path.with_name(f"{path.name}.staging_path")
    is_integer = array.dtype.kind in "iu"
    is_categorical = is_integer or array.attrs.get("units") == DATE_UNITS
    try:
        with rasterio.Env(GDAL_CACHEMAX=_GDAL_CACHE_BYTES), warnings.catch_warnings():
            warnings.simplefilter("ignore", NotGeoreferencedWarning)
            with create_tiled_geotiff(tiled_path, array, grid, tags) as dataset:
                checksum = sum(block.write_to(dataset) for block in blocks)
            rasterio.shutil.copy(
                tiled_path,
                path,
                driver="COG",
                compress="deflate",
                level=6 if is_integer else 1,
                predictor="no" if is_integer else "floating_point",
                overview_resampling="mode" if is_categorical else "average",
                blocksize=_BLOCK_SIZE,
                bigtiff="if_safer",
                num_threads="all_cpus",
            )
            _verify_cog(path, checksum)
    except (RasterioError, CPLE_BaseError) as error:
        raise OSError(errno.EIO, f"{error.__cause__ or error}. Is the disk full?") from error
    tiled_path.unlink()
    write_category_names(array, Path(f"{path}.aux.xml"))


def _verify_cog(path: Path, expected_checksum: int) -> None:
    """Read the file back, since on a full disk GDAL may omit blocks and still report success."""
    with rasterio.open(path, num_threads="all_cpus") as dataset:
        windows = (window for _, window in dataset.block_windows(1))
        checksum = sum(_compute_checksum(dataset.read(window=window)) for window in windows)
        is_cog = dataset.tags(ns="IMAGE_STRUCTURE").get("LAYOUT") == "COG"
    if (checksum - expected_checksum) % 2**64 or not is_cog:
        raise RasterioError("Part of the file was lost")


def _compute_checksum(pixels: np.ndarray) -> int:
    """Return the sum of the bit patterns, which is additive over blocks, modulo 2**64."""
    bits = pixels.view(f"u{pixels.itemsize}")
    if pixels.dtype.kind == "f":  # GDAL may change the bits of NaN, and the sign of 0
        bits = bits * (~np.isnan(pixels) & (pixels != 0))
    return int(bits.sum(dtype=np.uint64))


def _find_sidecars(target: Path) -> list[Path]:
    """Return the files beside `target` that GDAL or geohsi would apply to a new GeoTIFF there."""
    paths = [path for path in target.parent.glob(f"{glob.escape(target.stem)}.*") if path != target]
    # A sidecar that is named after the stem may belong to another file with that stem.
    suffixes = {path.suffix.lower() for path in paths if path.stem == target.stem}
    other_suffixes = suffixes - {*_TIFF_SIDECAR_SUFFIXES, *_GENERIC_SIDECAR_SUFFIXES}
    stem_suffixes: list[str] = []
    if not other_suffixes & {".tif", ".tiff"}:
        stem_suffixes += _TIFF_SIDECAR_SUFFIXES
    if not other_suffixes - {".partial"}:
        stem_suffixes += _GENERIC_SIDECAR_SUFFIXES
    sidecars = [
        path
        for path in paths
        if path.name.removeprefix(target.name).lower() in _SIDECAR_SUFFIXES
        or path.name.removeprefix(target.stem).lower() in stem_suffixes
    ]
    return [path for path in sidecars if path.suffix.lower() != ".hdr" or _is_tiff_header(path)]


def _is_tiff_header(path: Path) -> bool:
    with suppress(GeohsiError):
        header = Header.read(File(path))
        return header is not None and header.describes_tiff
    return False
