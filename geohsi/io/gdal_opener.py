"""Serving remote files and members of archives to GDAL, through rasterio's ``opener=``.

GDAL's own HTTP client takes a truncated header, or a failed request for a sidecar, to mean that a
tag, block or mask is absent. Here GDAL makes no request and sees no token. A failed read is
recorded, and raised when the dataset is closed.
"""

import contextvars
import io
import posixpath
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from typing import Any, Protocol, Self
from urllib.parse import quote

import rasterio
from rasterio.abc import MultiByteRangeResourceContainer
from rasterio.errors import RasterioError

from ..core.errors import GeohsiError
from ..core.remote import RangeReader
from .gdal_native import EMPTY_VRT

SIDECAR_SUFFIXES = (".msk", ".aux.xml")

_WORLD_FILE_SUFFIXES = {".tif": ".tfw", ".tiff": ".tfw", ".jp2": ".j2w"}
_MAX_CONCURRENT_REQUESTS = 8
_ANCHOR_NAME = "anchor.vrt"


class ServedFile(Protocol):
    """What the opener needs of a `File`."""

    @property
    def name(self) -> str: ...
    @property
    def member(self) -> str | None: ...
    @property
    def size(self) -> int: ...
    def exists(self) -> bool: ...
    def resolve_sibling(self, name: str) -> "ServedFile": ...
    def with_appended_suffix(self, suffix: str) -> "ServedFile": ...
    def open_ranges(self) -> AbstractContextManager[RangeReader]: ...


@contextmanager
def open_served(file: ServedFile, **settings: Any) -> Iterator[rasterio.DatasetReader]:
    """Open a file whose bytes Python reads, with GDAL's configuration options `settings`."""
    # GDAL's own threads could not reach the opener, which rasterio keeps in a context variable.
    environment = rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN="FALSE", GDAL_NUM_THREADS=1, **settings)
    with _use_opener() as prefix, _Mount(prefix, file) as mount, environment:
        try:
            with mount.open_dataset() as dataset:
                yield dataset
        except RasterioError as error:
            reason = str(error.__cause__ or error).replace(f"{mount.directory}/", "")
            mount.errors.append(GeohsiError(f"{file} cannot be read: {reason}"))
        except Exception as error:  # which may be the consequence of a failed read
            mount.errors.append(error)
    if mount.errors:
        raise mount.errors[0]


_mounts: dict[str, "_Mount"] = {}


class _Mount:
    """The virtual directory of one open dataset, and the errors that arose in reading from it."""

    def __init__(self, prefix: str, file: ServedFile) -> None:
        self._id = uuid.uuid4().hex
        self._file = file
        self._sidecars: list[ServedFile] | None = None
        self.directory = f"{prefix}/{self._id}"
        self.errors: list[BaseException] = []

    def __enter__(self) -> Self:
        _mounts[self._id] = self
        return self

    def __exit__(self, *exception_info: object) -> None:
        del _mounts[self._id]

    def open_dataset(self) -> rasterio.DatasetReader:
        """Open the file. Beside a GeoTIFF or JPEG 2000, only the usual sidecars are requested."""
        path = f"{self.directory}/{self._file.name}"
        # rasterio 1.5 inverts the end-of-file test, so GDAL would read world and .prj files as
        # empty. /vsicached has its own test, but cannot fetch several blocks at once.
        cached_path = f"/vsicached?file={quote(path)}"
        stem, suffix = posixpath.splitext(self._file.name)
        world_file_suffix = _WORLD_FILE_SUFFIXES.get(suffix.lower())
        if world_file_suffix is None:
            return rasterio.open(cached_path)
        sidecars = [self._file.with_appended_suffix(ending) for ending in SIDECAR_SUFFIXES]
        self._sidecars = [sidecar for sidecar in sidecars if sidecar.exists()]
        dataset = rasterio.open(path)
        if not dataset.transform.is_identity:
            return dataset
        world_files = [
            self._file.resolve_sibling(stem + ending) for ending in (world_file_suffix, ".wld")
        ]
        world_files = [world_file for world_file in world_files if world_file.exists()]
        if not world_files:
            return dataset
        dataset.close()
        self._sidecars += world_files
        return rasterio.open(cached_path)

    def call[T](self, action: Callable[[], T], default: T) -> T:
        """Return the result of `action`, or `default` once anything has failed."""
        if self.errors:
            return default
        try:
            return action()
        except BaseException as error:  # none may propagate into GDAL's C code
            self.errors.append(error)
            return default

    def find_file(self, name: str) -> ServedFile | None:
        """Return the file called `name` in the dataset's directory, or None if there is none."""
        if not name:
            return None
        if name.startswith(self._file.name):  # this keeps the URL exactly as it was signed
            file = self._file.with_appended_suffix(name.removeprefix(self._file.name))
        else:
            file = self._file.resolve_sibling(name)
        return file if file.exists() else None

    def list_names(self) -> list[str] | None:
        """Return the names in the dataset's directory, if `open_dataset` has determined them."""
        if self._sidecars is None:
            return None
        return [file.name for file in (self._file, *self._sidecars)]


class _GuardedFile:
    """An open file that records its errors in its mount."""

    def __init__(self, mount: _Mount, file: ServedFile) -> None:
        self._mount = mount
        self._file = file
        self._exit_stack = ExitStack()
        self._reader = self._exit_stack.enter_context(file.open_ranges())
        self.seek = self._reader.seek
        self.tell = self._reader.tell

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._exit_stack.close()

    def read(self, size: int) -> bytes:
        return self._mount.call(lambda: self._reader.read(size), b"")

    def get_byte_ranges(self, offsets: Sequence[int], sizes: Sequence[int]) -> list[bytes]:
        # rasterio cannot report a short read here, so GDAL gets zeros and the error comes later.
        ranges = self._mount.call(lambda: self._read_ranges(offsets, sizes), None)
        return ranges or [bytes(size) for size in sizes]

    def _read_ranges(self, offsets: Sequence[int], sizes: Sequence[int]) -> list[bytes]:
        stops = [offset + size for offset, size in zip(offsets, sizes, strict=True)]
        if self._file.member or len(offsets) == 1:
            ranges = list(map(self._reader.read_range, offsets, stops))
        else:
            with ThreadPoolExecutor(_MAX_CONCURRENT_REQUESTS) as pool:
                ranges = list(pool.map(self._reader.read_range, offsets, stops))
        if [len(data) for data in ranges] != list(sizes):
            raise GeohsiError(f"{self._file} cannot be read: it is truncated.")
        return ranges


class _Opener(MultiByteRangeResourceContainer):
    """The file system that rasterio registers with GDAL. Its paths are ``<mount id>/<name>``."""

    def open(self, path: str, mode: str = "r", **options: Any) -> Any:
        if path == _ANCHOR_NAME:
            return io.BytesIO(EMPTY_VRT.format(1, "").encode())
        handle = self._apply_to_file(path, _GuardedFile, None)
        if handle is None:
            raise FileNotFoundError(path)
        return handle

    def isfile(self, path: str) -> bool:
        return path == _ANCHOR_NAME or self._apply_to_file(path, lambda mount, file: True, False)

    def size(self, path: str) -> int:
        return self._apply_to_file(path, lambda mount, file: file.size, 0)

    def ls(self, path: str) -> list[str]:
        names = _mounts[path].list_names() if path in _mounts else None
        if names is None:  # GDAL then tests for each file that it needs
            raise FileNotFoundError(path)
        return names

    def isdir(self, path: str) -> bool:
        return False

    def mtime(self, path: str) -> int:
        return 0

    def rm(self, path: str) -> None:
        raise PermissionError(path)

    def _apply_to_file[T](
        self, path: str, action: Callable[[_Mount, ServedFile], T], default: T
    ) -> T:
        """Return `action` of the file at `path`, or `default` if it is absent or unreadable."""
        mount_id, _, name = path.partition("/")
        mount = _mounts.get(mount_id)
        if mount is None:
            return default
        file = mount.call(lambda: mount.find_file(name), None)
        return default if file is None else mount.call(lambda: action(mount, file), default)


_registration_lock = threading.Lock()


@contextmanager
def _use_opener() -> Iterator[str]:
    """Make the process's one opener available to this thread, and yield its prefix in GDAL.

    ``rasterio.open(opener=...)`` adds a handler to GDAL at each call and removes it on closing.
    GDAL 3.12 does not lock its table of handlers, so other threads then crash now and then.
    """
    with _registration_lock:
        anchor, context = _register_opener()
    tokens = [variable.set(value) for variable, value in context.items()]
    try:
        yield anchor.name.removesuffix(f"/{_ANCHOR_NAME}")
    finally:
        for token in tokens:
            token.var.reset(token)


@cache
def _register_opener() -> tuple[rasterio.DatasetReader, contextvars.Context]:
    """Return a dataset that keeps the opener registered, and rasterio's context variables."""
    context = contextvars.Context()
    return context.run(rasterio.open, _ANCHOR_NAME, opener=_Opener()), context
