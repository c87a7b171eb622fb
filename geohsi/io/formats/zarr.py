"""Opening Zarr stores, and the record of chunks by which a lost one is detected."""

import json
import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
from dask.base import tokenize

from ...core import remote
from ...core.errors import GeohsiError, is_url, wrap_read_errors
from ...core.fingerprint import FingerprintedArray, compute_fingerprint
from ..raster import check_size

FORMAT_VERSION = 1
VERSION_KEY = "geohsi_format"
MAX_SERIES_TILE_VALUES = 2**26  # in a Dask chunk that holds all dates of a spatial tile

_CHUNK_RECORD_KEY = "geohsi_chunks"
_GROUP_METADATA_NAMES = ("zarr.json", ".zgroup")
_NODE_METADATA_NAMES = (*_GROUP_METADATA_NAMES, ".zarray")
_OTHER_ROOT_NAMES = (".zattrs", ".zmetadata", ".DS_Store")
_ZARR_ERRORS = (KeyError, TypeError, RuntimeError, AttributeError)
_MAX_CHUNK_COUNT = 10**7
_MAX_CHUNK_VALUES = 2**31


def is_store(path: Path | str) -> bool:
    """Return whether a directory or URL is the root of a Zarr store."""
    if is_url(path):
        return any(
            remote.url_exists(remote.join_url(str(path), name)) for name in _GROUP_METADATA_NAMES
        )
    return any(Path(path, name).is_file() for name in _GROUP_METADATA_NAMES)


def is_replaceable_store(path: Path) -> bool:
    """Return whether a directory is a Zarr store and contains no other files."""

    def belongs_to_store(entry: Path) -> bool:
        if entry.is_dir():
            return any((entry / name).is_file() for name in _NODE_METADATA_NAMES)
        return entry.name in (*_NODE_METADATA_NAMES, *_OTHER_ROOT_NAMES)

    return is_store(path) and all(map(belongs_to_store, path.iterdir()))


def open_store(source: Path | str, *, native_chunks: bool = False) -> xr.Dataset:
    """Open a Zarr store lazily, and refuse one that has lost chunks.

    Parameters
    ----------
    source
        The store's directory or URL.
    native_chunks
        Make a Dask chunk of each stored chunk. By default, a Dask chunk of a cube that geohsi
        wrote holds all dates of one spatial tile.

    Returns
    -------
    xarray.Dataset
        The store's variables. Coordinates of one dimension are loaded.
    """
    import zarr

    from .zarr_store import ListedStore, RemoteStore

    name = remote.redact_url(str(source)).rstrip("/") if is_url(source) else str(source)
    with wrap_read_errors(name, *_ZARR_ERRORS):
        store: ListedStore | RemoteStore
        if is_url(source):
            url = remote.join_url(str(source), "")
            origin, store = compute_fingerprint(url), RemoteStore(url, _CHUNK_RECORD_KEY)
        else:
            origin, store = compute_fingerprint(source), ListedStore(Path(source))
        group = zarr.open_group(store, mode="r", use_consolidated=False)
        attrs: dict[str, Any] = dict(group.attrs)
        version = attrs.get(VERSION_KEY, 0)
        if version > FORMAT_VERSION:
            raise GeohsiError(
                f"{name} has store format {version}, and this geohsi reads up to "
                f"{FORMAT_VERSION}. Upgrade geohsi."
            )
        arrays = dict(group.arrays())
        for array_name, array in arrays.items():
            _check_array_size(array, f"{name}/{array_name}")
        records = _select_valid_records(attrs.get(_CHUNK_RECORD_KEY, {}), arrays)
        if isinstance(store, RemoteStore) and not store.files:
            _check_arrays_exist(name, records, arrays)
            store.expect_chunks(records, arrays)
        else:
            _check_chunk_counts(name, records, store.files)
        with use_fused_pipeline():
            dataset = _open_dataset(store)
        snapshot = None if is_url(source) else _Snapshot.from_dataset(Path(source), dataset)

    for key, variable in dataset.variables.items():
        if variable.ndim > 1 or (key in dataset.data_vars and variable.ndim):
            chunks = variable.encoding["chunks"]
            if version and not native_chunks:
                chunks = _merge_time_chunks(variable)
            reader = _VariableReader(name, variable.copy(deep=False), snapshot)
            variable.data = da.from_array(
                FingerprintedArray(reader, origin),
                chunks,
                f"read-{tokenize(origin, key, chunks)}",
                fancy=False,
                meta=np.empty((0,) * variable.ndim, variable.dtype),
            )
    dataset.attrs.pop(VERSION_KEY, None)
    dataset.attrs.pop(_CHUNK_RECORD_KEY, None)
    return dataset


def use_fused_pipeline() -> AbstractContextManager[Any]:
    """Return a context in which arrays are opened with Zarr's synchronous codec pipeline.

    The default one takes about 1 ms longer for each chunk, which is as long as decoding it.
    """
    import zarr

    return zarr.config.set({"codec_pipeline.path": "zarr.core.codec_pipeline.FusedCodecPipeline"})


def record_chunks(path: Path) -> None:
    """Record which chunks a store has. Zarr omits empty chunks, so reads a lost one as empty.

    The record of an array has its ``layout``, the number of chunks that are ``stored`` and, if any
    are omitted, the ``empty`` ranges ``[start, stop)`` of their indexes in C order.
    """
    import zarr

    from .zarr_store import ListedStore

    group = zarr.open_group(path, mode="r+", use_consolidated=False)
    chunk_indexes = _list_chunk_indexes(ListedStore(path).files)
    records: dict[str, Any] = {}
    for name, array in sorted(group.arrays()):
        is_empty = np.ones(array.cdata_shape, bool)
        for index in chunk_indexes[name]:
            is_empty[index] = False
        record = {"layout": _describe_layout(array), "stored": len(chunk_indexes[name])}
        if is_empty.any():
            changes = np.diff(is_empty.ravel(), prepend=False, append=False)
            record["empty"] = np.flatnonzero(changes).reshape(-1, 2).tolist()
        records[name] = record
    group.attrs[_CHUNK_RECORD_KEY] = records


@dataclass(frozen=True)
class _Snapshot:
    """The dates and chunk shapes that a local store had when it was opened."""

    path: Path
    directory_id: tuple[int, int]
    dates: np.ndarray
    chunk_shapes: Mapping[Any, Any]

    @classmethod
    def from_dataset(cls, path: Path, dataset: xr.Dataset) -> "_Snapshot":
        dates = dataset.indexes["time"].to_numpy() if "time" in dataset.indexes else np.empty(0)
        chunk_shapes = {name: array.encoding.get("chunks") for name, array in dataset.items()}
        return cls(path.absolute(), _identify_directory(path), dates, chunk_shapes)

    def check_compatible(self) -> None:
        """Refuse to read a store that was since rewritten with other chunks or shifted dates."""
        if _identify_directory(self.path) == self.directory_id:
            return
        current = _Snapshot.from_dataset(self.path, _open_dataset(self.path))
        same_dates = np.array_equal(current.dates[: len(self.dates)], self.dates)
        if not same_dates or not self.chunk_shapes.items() <= current.chunk_shapes.items():
            raise GeohsiError(f"{self.path} was rewritten after it was opened. Open it again.")


@dataclass(frozen=True)
class _VariableReader:
    """A stored variable whose read errors name the store."""

    store_name: str
    variable: xr.Variable
    snapshot: _Snapshot | None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.variable.shape

    @property
    def dtype(self) -> np.dtype:
        return self.variable.dtype

    def __getitem__(self, key: tuple[slice, ...]) -> np.ndarray:
        with wrap_read_errors(self.store_name, *_ZARR_ERRORS):
            if self.snapshot:
                self.snapshot.check_compatible()
            return self.variable[key].to_numpy()


def _identify_directory(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_ino, status.st_mtime_ns


def _open_dataset(store: Any) -> xr.Dataset:
    dataset = xr.open_zarr(store, consolidated=False, decode_coords="all", chunks=None)
    for coordinate in dataset.coords.values():
        if coordinate.ndim < 2:
            coordinate.variable.load()
    return dataset


def _merge_time_chunks(variable: xr.Variable) -> tuple[int, ...]:
    """Return the stored chunk shape, extended over all dates if that fits in memory."""
    stored = tuple(variable.encoding["chunks"])
    merged = tuple(
        size if dim == "time" else chunk_size
        for dim, size, chunk_size in zip(variable.dims, variable.shape, stored, strict=True)
    )
    return merged if math.prod(merged) <= MAX_SERIES_TILE_VALUES else stored


def _list_chunk_indexes(keys: Collection[str]) -> dict[str, list[tuple[int, ...]]]:
    """Return the indexes of each array's chunks, from keys such as ``reflectance/c/0/0/2/1``."""
    indexes = defaultdict(list)
    for key in keys:
        name, *parts = key.split("/")
        if parts[:1] == ["c"] and all(part.isdecimal() for part in parts[1:]):
            indexes[name].append(tuple(map(int, parts[1:])))
    return indexes


def _describe_layout(array: Any) -> str:
    return json.dumps([array.shape, array.chunks])


def _select_valid_records(records: dict[str, Any], arrays: Mapping[str, Any]) -> dict[str, Any]:
    """Drop records that xarray has copied into a derived store with another layout."""
    for name, array in arrays.items():
        if array.shards or records.get(name, {}).get("layout") != _describe_layout(array):
            return {}
    return records


def _check_arrays_exist(store_name: str, records: Collection[str], arrays: Collection[str]) -> None:
    missing = set(records) - set(arrays)
    if missing:
        raise GeohsiError(
            f"{store_name} is incomplete: it lacks {min(missing)}. Copy or write it again."
        )


def _check_chunk_counts(store_name: str, records: dict[str, Any], keys: Collection[str]) -> None:
    chunk_indexes = _list_chunk_indexes(keys)
    for name, record in records.items():
        chunk_count = len(chunk_indexes[name])
        if chunk_count < record["stored"]:
            raise GeohsiError(
                f"{store_name} is incomplete: {name} has {chunk_count:,} of its "
                f"{record['stored']:,} chunks. Copy or write it again. If you removed them on "
                "purpose, pass xarray.open_zarr(path) instead."
            )


def _check_array_size(array: Any, name: str) -> None:
    if array.ndim and array.size:
        check_size(array.shape, name)
    if array.nchunks > _MAX_CHUNK_COUNT or math.prod(array.chunks) > _MAX_CHUNK_VALUES:
        raise GeohsiError(
            f"{name} claims {array.nchunks:,} chunks of shape {array.chunks}. The limits are "
            f"{_MAX_CHUNK_COUNT:,} chunks of {_MAX_CHUNK_VALUES:,} values."
        )
