"""Writing Zarr stores, and appending dates to them."""

import json
import math
import shutil
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
from dask.array.core import normalize_chunks, slices_from_chunks

from ...core.atomic import (
    PathLike,
    check_suffix,
    check_target,
    get_tile_directory,
    restore_target,
    stage_output,
)
from ...core.errors import Argument, GeohsiError, format_list
from ...core.fingerprint import Fingerprint, compute_fingerprint
from ...core.legend import drop_inherited_legend
from ...core.provenance import Provenance
from ...grid import Grid
from ...grid.chunks import rechunk_spatially
from ..formats.arrays import decode_array, is_packed
from ..formats.cf import mask_invalid_values
from ..formats.zarr import (
    FORMAT_VERSION,
    MAX_SERIES_TILE_VALUES,
    VERSION_KEY,
    is_replaceable_store,
    open_store,
    record_chunks,
    use_fused_pipeline,
)
from .append import merge_delivery
from .stream import compute_blocks, compute_job_token, holds_data, warn_of_no_data

_CHUNK_VALUES = 2**22  # in a spatial tile over all bands and dates
_MIN_CHUNK_FRACTION = 1 / 8  # of _CHUNK_VALUES: the minimum chunk size for a long series
_TASK_VALUES = 2**26
_MIN_TILE_SIZE, _MAX_TILE_SIZE = 8, 1024
_MAX_CHUNK_DATES = 128  # appending rewrites up to this many; fewer would slow down reading
_TIME_UNITS = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}


@dataclass(frozen=True)
class _BaseStore:
    """The store that is appended to. Chunks within its first `unchanged_count` dates are reused."""

    path: Path
    fingerprint: Fingerprint
    chunk_shapes: Mapping[Hashable, tuple[int, ...]]
    unchanged_count: int


def write_zarr(
    obj: xr.Dataset | xr.DataArray,
    path: PathLike,
    *,
    overwrite: bool = False,
    append: bool = False,
    progress: bool = True,
) -> None:
    """Write a scene, cube, map or any other result to a Zarr store, atomically.

    Each chunk holds all bands of one spatial tile, for up to 128 dates. `open_scene`,
    `open_series`, `open_labels` and `xarray.open_zarr` reopen the store with its georeferencing.

    Finished tiles are kept in ``<path>.partial``. If the job is killed, the same call skips them.

    Parameters
    ----------
    obj
        What to write. A lazy object is computed tile by tile.
    path
        The store's directory.
    overwrite
        Replace an existing store, even the one that `obj` is read from. No other kind of directory
        is ever replaced. With `append`, replace only the pixels that `obj` has values for.
    append
        Add the dates of the cube `obj` to the store, or create it. Only the chunks from the first
        of those dates on are written. The store keeps its grid, its order of bands and its other
        variables. On a date that is already stored, the stored clear values are kept.
    progress
        Show a progress bar, on a terminal or in a notebook.
    """
    if not isinstance(obj, xr.Dataset | xr.DataArray):
        raise GeohsiError(f"write_zarr takes an xarray object, got {type(obj).__name__}.")
    check_suffix(path, "Zarr")
    dataset = _convert_to_dataset(obj)
    restore_target(path)
    target = check_target(path, overwrite=overwrite or append, is_replaceable=is_replaceable_store)
    if append and target.exists():
        _append_dates(dataset, path, target, overwrite=overwrite, progress=progress)
        return
    if target.exists():
        _check_no_variable_lost(obj, dataset, path, target)
    _write_store(dataset, path, None, overwrite=overwrite, progress=progress)


def _convert_to_dataset(obj: xr.Dataset | xr.DataArray) -> xr.Dataset:
    """Return a Dataset of physical values, without legends that no longer apply."""
    dataset = obj.to_dataset(name=obj.name or "values") if isinstance(obj, xr.DataArray) else obj
    arrays = {
        name: mask_invalid_values(drop_inherited_legend(array)) for name, array in dataset.items()
    }
    return dataset.assign(
        {name: decode_array(array) if is_packed(array) else array for name, array in arrays.items()}
    )


def _append_dates(
    delivery: xr.Dataset, path: PathLike, target: Path, *, overwrite: bool, progress: bool
) -> None:
    import zarr

    fingerprint = compute_fingerprint(target)
    stored = open_store(target, native_chunks=True)
    group = zarr.open_group(target, mode="r", use_consolidated=False)
    if VERSION_KEY not in group.attrs or list(group.group_keys()):
        raise GeohsiError(
            Argument("append", subject=True),
            f" needs a store as geohsi writes it, and {path} was written or extended by other "
            "software. Copy it with write_zarr first.",
        )
    merged = merge_delivery(stored, delivery, str(path), overwrite=overwrite)
    chunk_shapes = {name: array.encoding.get("chunks", ()) for name, array in stored.items()}
    base = _BaseStore(target, fingerprint, chunk_shapes, merged.unchanged_count)
    _write_store(merged.dataset, path, base, overwrite=True, progress=progress)


def _check_no_variable_lost(
    obj: xr.Dataset | xr.DataArray, dataset: xr.Dataset, path: PathLike, target: Path
) -> None:
    """Refuse to replace a store by a part of itself, which would delete its other variables."""
    import zarr

    try:
        stored = open_store(target)
    except GeohsiError:  # a corrupt store cannot be the source of `obj`, so it may be overwritten
        return
    layers = getattr(dataset.__dask_graph__(), "layers", {})
    is_source = target.name in Provenance.from_sources(obj).inputs or any(
        array.chunks and array.data.name in layers for array in stored.values()
    )
    group = zarr.open_group(target, mode="r", use_consolidated=False)
    stored_names = [*stored.data_vars, *group.group_keys()]
    lost_names = sorted(str(name) for name in stored_names if name not in dataset.variables)
    # If `dataset` has at least as many variables as the store, treat them as renamed, not lost.
    if is_source and lost_names and len(stored_names) > len(dataset.data_vars):
        raise GeohsiError(
            f"Overwriting {path} with what was read from it would delete "
            f"{format_list(lost_names)}. To add dates, pass ",
            Argument("append", True),
            " with only the new delivery. Otherwise write to another path.",
        )


def _write_store(
    dataset: xr.Dataset, path: PathLike, base: _BaseStore | None, *, overwrite: bool, progress: bool
) -> None:
    """Have xarray write the metadata and coordinates, and stream the rasters into the arrays."""
    from zarr.codecs import BloscCodec, Crc32cCodec

    codecs = [BloscCodec(cname="zstd", clevel=1, shuffle="shuffle"), Crc32cCodec()]
    template, arrays = _split_dataset(dataset)
    chunk_shapes = {
        name: _choose_chunk_shape(array, base.chunk_shapes[name] if base else None)
        for name, array in arrays.items()
    }
    encoding = {name: {"chunks": chunk_shapes[name], "compressors": codecs} for name in arrays}
    job = compute_job_token(
        path,
        [da.asarray(array.data, name=False) for array in arrays.values()],
        "zarr",
        chunk_shapes,
        template.drop_vars(arrays),
        [template[name].attrs for name in arrays],
    )
    with stage_output(
        path, overwrite=overwrite, is_replaceable=is_replaceable_store, job=job
    ) as staging_path:
        if base and compute_fingerprint(base.path) != base.fingerprint:
            raise GeohsiError(f"{path} was changed by another process. Append again.")
        if not any(get_tile_directory(staging_path).glob("*.npy")):
            shutil.rmtree(staging_path, ignore_errors=True)
            template.to_zarr(
                staging_path,
                mode="w-",
                encoding=encoding,
                consolidated=False,
                zarr_format=3,
                compute=False,
            )
        tasks = []
        for name, array in arrays.items():
            first_date = _link_unchanged_chunks(base, staging_path, name, array) if base else 0
            nodata = template[name].attrs.get("nodata")
            tasks.append(
                _build_write_tasks(
                    array, staging_path / name, chunk_shapes[name], first_date, nodata
                )
            )
        results = (
            compute_blocks(
                tasks, get_tile_directory(staging_path), f"Writing {staging_path.name}", progress
            )
            if tasks
            else []
        )
        flag_files = [file for blocks in results for file in blocks.list_paths().values()]
        if flag_files and not base and not any(np.load(file).any() for file in flag_files):
            warn_of_no_data(path)
        record_chunks(staging_path)


def _split_dataset(dataset: xr.Dataset) -> tuple[xr.Dataset, dict[str, xr.DataArray]]:
    """Return a template of the store with placeholders for its numeric arrays, and those arrays."""
    grid_coords = {}
    if {"y", "x"} <= set(dataset.dims):
        grid_coords = Grid.from_xarray(
            dataset
        ).build_coords()  # a crop still has the transform of its source
        dataset = dataset.drop_vars([dataset.rio.grid_mapping, "xc", "yc"], errors="ignore")
        dataset = dataset.assign_coords(grid_coords)
    # Inherited encodings may pack floats into integers or give the chunks of another array.
    template = dataset.drop_encoding().copy()
    template.attrs = _convert_to_json(template.attrs) | {VERSION_KEY: FORMAT_VERSION}
    arrays = {}
    for name, array in template.items():
        array.attrs = _convert_to_json(array.attrs)
        if not (array.ndim and array.size and array.dtype.kind in "biufmM"):
            template[name] = array.compute()
            continue
        array = arrays[str(name)] = _encode_values(array)
        placeholder = array.copy(data=da.empty(array.shape, dtype=array.dtype, chunks=-1))
        placeholder.attrs.pop("grid_mapping", None)
        if "_FillValue" in array.attrs:  # xarray would reopen integers that have one as floats
            placeholder.attrs["nodata"] = placeholder.attrs.pop("_FillValue")
        if "spatial_ref" in grid_coords and "y" in array.dims:
            placeholder.attrs["grid_mapping"] = "spatial_ref"
        template[name] = placeholder
    for name, coordinate in template.coords.items():
        if coordinate.dtype.kind == "U":  # Zarr 3 specifies only strings of variable length
            coordinate = coordinate.astype(object)
        template.coords[name] = coordinate.variable.compute()
    return template, arrays


def _encode_values(array: xr.DataArray) -> xr.DataArray:
    """Return the array in a type that Zarr stores. Times become integers, as in xarray."""
    dtype = array.dtype
    if dtype.kind == "f" and dtype.itemsize > 8:
        return array.astype(np.float64)
    if dtype == np.int64 and array.chunks:
        return array.copy(data=array.data.map_blocks(_check_no_nan, dtype=dtype))
    if dtype.kind not in "mM":
        return array
    units = _TIME_UNITS[np.datetime_data(dtype)[0]]
    encoded = array.copy(data=array.data.astype(np.int64))
    if dtype.kind == "M":
        return encoded.assign_attrs(units=f"{units} since 1970-01-01")
    return encoded.assign_attrs(units=units, dtype=str(dtype))


def _check_no_nan(block: np.ndarray) -> np.ndarray:
    """Refuse NaN in a block of a lazy integer array, which a cast would turn into a number."""
    if block.dtype.kind == "f" and np.isnan(block).any():
        raise GeohsiError(
            "A lazy array of int64 holds NaN, as .dt.dayofyear does where a date is missing. "
            "Convert it with .astype(float) first."
        )
    return block


def _choose_chunk_shape(array: xr.DataArray, previous: tuple[int, ...] | None) -> tuple[int, ...]:
    """Return the stored chunk shape, reusing `previous` if it is within the size limits."""
    if not {"y", "x"} <= set(array.dims):
        return da.asarray(array.data, name=False).chunksize
    date_count = array.sizes.get("time", 1)
    if previous and "time" in array.dims:
        chunk_dates = previous[array.get_axis_num("time")]
        tile_values = math.prod(previous) // chunk_dates * date_count
        is_appendable = _MAX_CHUNK_DATES // 2 <= chunk_dates <= _MAX_CHUNK_DATES
        if is_appendable and tile_values <= MAX_SERIES_TILE_VALUES // 2:
            return tuple(previous)
    values_per_pixel = array.size // (array.sizes["y"] * array.sizes["x"])
    chunk_dates = math.ceil(date_count / math.ceil(date_count / _MAX_CHUNK_DATES))
    pixel_count = max(1, _MIN_CHUNK_FRACTION * date_count / chunk_dates)
    pixel_count *= _CHUNK_VALUES / values_per_pixel
    tile_size = 2 ** math.floor(math.log2(pixel_count) / 2)
    tile_size = int(min(max(tile_size, _MIN_TILE_SIZE), _MAX_TILE_SIZE))
    limits: dict[Hashable, int] = {"time": chunk_dates, "y": tile_size, "x": tile_size}
    return tuple(min(size, limits.get(dim, size)) for dim, size in array.sizes.items())


def _link_unchanged_chunks(
    base: _BaseStore, staging_path: Path, name: str, array: xr.DataArray
) -> int:
    """Hard-link the chunks that appending leaves unchanged, and return how many dates they hold."""
    if not {"time", "y", "x"} <= set(array.dims):
        return 0
    metadata = _read_chunk_format(staging_path / name)
    if metadata != _read_chunk_format(base.path / name):
        return 0
    axis = array.get_axis_num("time")
    chunk_dates = metadata["chunk_grid"]["configuration"]["chunk_shape"][axis]
    unchanged_chunk_count = base.unchanged_count // chunk_dates
    source_root, staging_root = base.path / name / "c", staging_path / name / "c"
    for directory, _, file_names in source_root.walk():
        parts = directory.relative_to(source_root).parts
        staging_directory = staging_root.joinpath(*parts)
        for file_name in filter(str.isdecimal, file_names):
            if int((*parts, file_name)[axis]) < unchanged_chunk_count:
                _link_file(directory / file_name, staging_directory / file_name)
    return unchanged_chunk_count * chunk_dates


def _read_chunk_format(array_path: Path) -> dict[str, Any]:
    """Return the metadata that determines the encoding of an array's chunks."""
    metadata = json.loads((array_path / "zarr.json").read_bytes())
    return metadata | {"shape": None, "attributes": metadata["attributes"].get("_FillValue")}


def _link_file(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    destination.unlink(missing_ok=True)  # from an interrupted attempt
    try:
        destination.hardlink_to(source)
    except OSError:  # FAT and some network shares have no hard links
        shutil.copyfile(source, destination)


def _build_write_tasks(
    array: xr.DataArray,
    array_path: Path,
    chunk_shape: tuple[int, ...],
    first_date: int,
    nodata: float | None,
) -> da.Array:
    """Return tasks that store the chunks from `first_date` on, and report if they hold data."""
    import zarr

    with use_fused_pipeline():
        stored_array = zarr.open_array(array_path, mode="r+")
    offsets = [first_date if dim == "time" else 0 for dim in array.dims]
    if first_date:
        array = array.isel(time=slice(first_date, None))
    values = _split_into_tasks(array, chunk_shape)
    edges = [
        np.cumsum([offset, *sizes]).tolist()
        for offset, sizes in zip(offsets, values.chunks, strict=True)
    ]
    return values.map_blocks(
        partial(_write_block, stored_array),
        nodata,
        edges=edges,
        chunks=(1,) * values.ndim,
        meta=np.empty((0,) * values.ndim, bool),
    )


def _split_into_tasks(array: xr.DataArray, chunk_shape: tuple[int, ...]) -> da.Array:
    """Rechunk so that a task may write several stored chunks, but shares none with another."""
    if not {"y", "x"} <= set(array.dims):
        return da.asarray(array.data, name=False).rechunk(chunk_shape)
    tile_shape = [chunk_shape[array.get_axis_num(dim)] for dim in ("y", "x")]
    ordered = array.variable.transpose(..., "y", "x")
    if array.chunks is None:
        chunks = (*ordered.shape[:-2], *tile_shape)
        values = da.from_array(ordered.to_numpy(), chunks, name=False)
    else:
        max_size = math.isqrt(_TASK_VALUES // math.prod(ordered.shape[:-2]))
        sizes = [
            max(min(size, max_size) // tile_size, 1) * tile_size
            for size, tile_size in zip(ordered.data.chunksize[-2:], tile_shape, strict=True)
        ]
        values = rechunk_spatially(ordered.data, *sizes)
    return ordered.copy(data=values).transpose(*array.dims).data


def _write_block(
    array: Any,
    block: np.ndarray,
    nodata: float | None,
    edges: list[list[int]],
    block_id: Any = None,
) -> np.ndarray:
    window = tuple(
        slice(*ends[index : index + 2]) for ends, index in zip(edges, block_id, strict=True)
    )
    chunk_windows = slices_from_chunks(normalize_chunks(array.chunks, block.shape))
    has_data = [holds_data(block[chunk_window], nodata) for chunk_window in chunk_windows]
    # If no chunk is empty, skip Zarr's slower search, which compares every value.
    array.with_config({"write_empty_chunks": all(has_data)})[window] = block
    return np.full((1,) * block.ndim, any(has_data))


def _convert_to_json(attrs: dict[Any, Any]) -> dict[str, Any]:
    def convert_value(value: Any) -> Any:
        return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)

    return json.loads(json.dumps(attrs, default=convert_value))
