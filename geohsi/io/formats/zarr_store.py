"""Zarr stores that raise an error for a lost chunk. Import them late: Zarr is slow to import."""

import asyncio
import json
import math
import threading
from bisect import bisect_right
from collections.abc import AsyncIterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from zarr.abc.store import OffsetByteRequest, RangeByteRequest, Store
from zarr.storage import LocalStore

from ...core import remote
from ...core.errors import GeohsiError, RemoteFileError

_METADATA_NAMES = ("zarr.json", ".zgroup", ".zarray", ".zattrs", ".zmetadata")
_PROBE_THREAD_COUNT = 16
_PROBE_LOCK = threading.Lock()


class ListedStore(LocalStore):
    """A local store that lists its `files` on opening, and raises if one of them disappears.

    Zarr would read it as empty, even if only a network share has been disconnected.
    """

    def __init__(self, root: Path, *, read_only: bool = True) -> None:
        super().__init__(root, read_only=read_only)
        self.files = {
            (directory.relative_to(root) / name).as_posix()
            for directory, _, names in root.walk(follow_symlinks=True)
            for name in names
        }

    async def get(self, key: str, *arguments: Any, **options: Any) -> Any:
        return self._check_present(key, await super().get(key, *arguments, **options))

    def get_sync(self, key: str, **options: Any) -> Any:
        return self._check_present(key, super().get_sync(key, **options))

    def _check_present(self, key: str, value: Any) -> Any:
        if value is None and key in self.files:
            raise FileNotFoundError(f"{key} has disappeared since the store was opened.")
        return value


@dataclass
class _ChunkInventory:
    """Which chunks of a remote array were written, according to the store's record."""

    url: str = field(repr=False)
    grid_shape: tuple[int, ...]
    stored_count: int
    empty_ranges: list[list[int]] | None  # stores of geohsi 0.2 and 0.3 have only the count
    served_count: int | None = None

    def contains(self, index: tuple[int, ...]) -> bool:
        """Return whether a chunk that the server does not have was written, or may have been."""
        if self.stored_count == math.prod(self.grid_shape):
            return True
        if self.empty_ranges is None:
            return self._count_served_chunks() < self.stored_count
        flat_index = int(np.ravel_multi_index(index, self.grid_shape)) if index else 0
        following = bisect_right(self.empty_ranges, flat_index, key=itemgetter(0))
        return not following or flat_index >= self.empty_ranges[following - 1][1]

    def _count_served_chunks(self) -> int:
        with _PROBE_LOCK, ThreadPoolExecutor(_PROBE_THREAD_COUNT) as pool:
            if self.served_count is None:
                keys = ("/".join(map(str, index)) for index in np.ndindex(self.grid_shape))
                urls = (remote.join_url(self.url, key) if key else self.url for key in keys)
                self.served_count = sum(pool.map(remote.url_exists, urls))
            return self.served_count


class RemoteStore(Store):
    """A store behind a URL. If it cannot be listed, its root metadata names its arrays."""

    supports_writes = supports_deletes = False
    supports_listing = True

    def __init__(self, url: str, record_key: str) -> None:
        super().__init__(read_only=True)
        self._url = url
        self._metadata: dict[str, bytes | None] = {}
        self.files = set(remote.list_files(url) or ())
        self._inventories: dict[str, _ChunkInventory] = {}
        listed_names = {key.split("/")[0] for key in self.files}
        self._names = sorted(listed_names or self._read_array_names(record_key))

    def expect_chunks(self, records: Mapping[str, Any], arrays: Mapping[str, Any]) -> None:
        """Make it an error if a chunk that the `records` count as stored is not value."""
        for name, record in records.items():
            self._inventories[name] = _ChunkInventory(
                remote.join_url(self._url, f"{name}/c"),
                arrays[name].cdata_shape,
                record["stored"],
                record.get("empty"),
            )

    def _was_written(self, key: str) -> bool:
        name, *parts = key.split("/")
        if name not in self._inventories or parts[:1] != ["c"]:
            return False
        return self._inventories[name].contains(tuple(map(int, parts[1:])))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RemoteStore) and other._url == self._url

    def __repr__(self) -> str:
        return remote.redact_url(self._url)

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        if isinstance(byte_range, RangeByteRequest):
            bounds: Any = byte_range.start, byte_range.end
        elif isinstance(byte_range, OffsetByteRequest):
            bounds = (byte_range.offset,)
        elif byte_range is not None:
            bounds = (-byte_range.suffix,)
        else:
            bounds = ()
        data = await asyncio.to_thread(self._fetch, key, *bounds)
        return None if data is None else prototype.buffer.from_bytes(data)

    async def get_partial_values(self, prototype: Any, key_ranges: Any) -> list[Any]:
        return [await self.get(key, prototype, bounds) for key, bounds in key_ranges]

    async def exists(self, key: str) -> bool:
        return await asyncio.to_thread(remote.url_exists, remote.join_url(self._url, key))

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        if not prefix.strip("/"):
            for name in self._names:
                yield name

    def _raise_unsupported(self, *arguments: Any, **options: Any) -> Any:
        raise NotImplementedError

    def _fetch(self, key: str, *bounds: int) -> bytes | None:
        if key in self._metadata or (self.files and key not in self.files):
            return self._metadata.get(key)
        is_metadata = key.rpartition("/")[2] in _METADATA_NAMES
        try:
            data = remote.fetch_bytes(remote.join_url(self._url, key), *bounds)
        except RemoteFileError as error:
            # A 403 may stem from an expired token, so only a 404 can mean an empty chunk.
            may_be_absent = not self.files and (is_metadata or error.status == 404)
            if not may_be_absent or self._was_written(key):
                raise
            data = None
        if is_metadata:
            self._metadata[key] = data
        return data

    def _read_array_names(self, record_key: str) -> Any:
        """Return the arrays in the consolidated metadata, or else in the record of chunks."""
        root = json.loads(self._fetch("zarr.json") or self._fetch(".zmetadata") or "{}")
        keys = (root.get("consolidated_metadata") or root).get("metadata", {})
        names = {key.split("/")[0] for key in keys} - set(_METADATA_NAMES)
        names = names or root.get("attributes", {}).get(record_key)
        if not names:
            raise GeohsiError(f"{self!r} cannot be listed, and has no consolidated metadata.")
        return names

    set = delete = list = list_prefix = _raise_unsupported
