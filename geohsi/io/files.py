"""Files on disk, behind URLs or in archives, and the globs that name them."""

import glob
import os
import posixpath
import re
import tarfile
import threading
import warnings
import zipfile
import zlib
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path, PureWindowsPath
from typing import IO, Any, Self, cast
from urllib.parse import unquote

import rasterio
from cachetools import LRUCache
from rasterio.errors import NotGeoreferencedWarning, RasterioError

from ..core import remote
from ..core.atomic import PathLike
from ..core.errors import GeohsiError, is_url, wrap_read_errors
from ..core.fingerprint import Fingerprint, compute_fingerprint
from ..core.remote import RangeReader
from .gdal_native import VRT_SUFFIXES, convert_url, open_native, open_vrt
from .gdal_opener import SIDECAR_SUFFIXES, open_served

_MAX_METADATA_BYTES = 2**25
_MAX_MEMBER_BYTES = 2**36
_READ_BLOCK_BYTES = 2**16
_ARCHIVE_SUFFIXES = (".zip", ".tar")
_ARCHIVE_ERRORS = (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError, RuntimeError)

# A scene without georeferencing is valid. Tasks run in threads, where `catch_warnings` is not
# safe, so the filter is global, but it covers only rasterio's warning on opening a file.
warnings.filterwarnings("ignore", "Dataset has no geotransform", NotGeoreferencedWarning)


@dataclass(frozen=True)
class File:
    """A file, or a member of a zip or tar archive. Archives are read in place, never extracted.

    Attributes
    ----------
    path
        An absolute path, or a URL as a string. A URL may contain a token, so messages must format
        the `File`, which redacts it, and not its `path`.
    member
        The path within the archive at `path`, if the file is in one.
    """

    path: Path | str
    member: str | None = None

    @classmethod
    def from_path(cls, path: PathLike) -> Self:
        """Return the file at a URL, or at a path that may be relative or start with ``~``."""
        return cls(str(path) if is_url(path) else Path(path).expanduser().absolute())

    def __str__(self) -> str:
        if isinstance(self.path, Path):
            location = self.path.as_posix()
        elif self.path.startswith("s3:"):
            location = self.path
        else:
            location = unquote(remote.redact_url(self.path))
        return f"{location}/{self.member}" if self.member else location

    def __repr__(self) -> str:
        return f"File({str(self)!r})"

    @property
    def is_remote(self) -> bool:
        return isinstance(self.path, str)

    @property
    def local_path(self) -> Path | None:
        """The file's own path on disk, or None if it is in an archive or behind a URL."""
        return self.path if isinstance(self.path, Path) and not self.member else None

    @property
    def name(self) -> str:
        return str(self).rpartition("/")[2]

    @property
    def suffix(self) -> str:
        """The suffix in lower case."""
        return Path(self.name).suffix.lower()

    @property
    def directory(self) -> str:
        """The name of the directory, for messages and comparisons."""
        return str(self).rpartition("/")[0]

    @property
    def size(self) -> int:
        """The size in bytes."""
        with wrap_read_errors(self, KeyError):
            if self.member:
                return self._get_member_sizes()[self.member]
            if isinstance(self.path, str):
                return remote.get_file_info(self.path).size
            return self.path.stat().st_size

    @property
    def fingerprint_paths(self) -> list[Path | str]:
        """The paths that a fingerprint must cover: the archive, or the file and GDAL's sidecars."""
        if self.member:
            return [self.path]
        sidecars = [self.with_appended_suffix(suffix) for suffix in SIDECAR_SUFFIXES]
        paths = [self.path] if self.is_remote or self.exists() else []
        return paths + [sidecar.path for sidecar in sidecars if sidecar.exists()]

    def exists(self) -> bool:
        if self.member:
            return self.member in self._get_member_sizes()
        return remote.url_exists(self.path) if isinstance(self.path, str) else self.path.is_file()

    def resolve_sibling(self, name: str) -> "File":
        """Return the file at the path `name` from this file's directory. It need not exist."""
        if self.member:
            return File(self.path, posixpath.normpath(posixpath.join(self.member, "..", name)))
        if isinstance(self.path, str):
            return File(remote.resolve_sibling_url(self.path, name))
        return File(Path(os.path.normpath(self.path.parent / name)))

    def with_appended_suffix(self, suffix: str) -> "File":
        """Return the file whose name is this one's followed by `suffix`. It need not exist."""
        if self.member:
            return File(self.path, self.member + suffix)
        if isinstance(self.path, str):
            return File(remote.append_suffix(self.path, suffix))
        return File(Path(f"{self.path}{suffix}"))

    def find_sibling(self, name: str) -> "File | None":
        """Return the file called `name` in the same directory, in any letter case, or None."""
        sibling = self.resolve_sibling(name)
        if sibling.exists():
            return sibling
        if self.member:
            container = File(self.path)
        elif isinstance(self.path, Path):
            container = File(self.path.parent)
        else:
            return None
        files = _index_by_lowercase_path(container, _get_version(container))
        match = files.get(str(sibling).lower())
        return match if match and match.exists() else None

    def list_siblings(self) -> list["File"]:
        """Return the files in the same directory. That of a URL cannot be listed."""
        if self.member:
            archive = File(self.path)
            return list(_group_by_directory(archive, _get_version(archive)).get(self.directory, ()))
        if isinstance(self.path, str):
            return []
        return [File(path) for path in sorted(self.path.parent.iterdir())]

    def list_members(self) -> list["File"]:
        """Return the members of an archive, or else just this file."""
        if self.member or self.suffix not in _ARCHIVE_SUFFIXES:
            return [self]
        return [File(self.path, member) for member in sorted(self._get_member_sizes())]

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Open the file for reading and seeking. Any read error names it."""
        if self.member:
            with wrap_read_errors(self, *_ARCHIVE_ERRORS):
                filesystem = _get_archive_filesystem(File(self.path))
                with filesystem.open(self.member) as stream:
                    yield stream
        elif isinstance(self.path, str):
            with wrap_read_errors(self), remote.open_url(self.path) as reader:
                yield cast(IO[bytes], reader)
        else:
            with wrap_read_errors(self), self.path.open("rb") as stream:
                yield stream

    @contextmanager
    def open_ranges(self) -> Iterator[RangeReader]:
        """Open the file for random access, in which a seek alone decompresses nothing."""
        with self.open() as stream:
            if isinstance(stream, RangeReader):
                yield stream
                return
            cache_key = (self, _get_version(File(self.path))) if self.is_remote else None

            def read_range(start: int, stop: int) -> bytes:
                with wrap_read_errors(self, *_ARCHIVE_ERRORS):
                    stream.seek(start)
                    return stream.read(stop - start)

            yield RangeReader(read_range, self.size, cache_key)

    def open_path_or_stream(self) -> AbstractContextManager[Path | IO[bytes]]:
        """Return a context with the path on disk, which libraries read faster, or else a stream."""
        return nullcontext(self.local_path) if self.local_path else self.open()

    @contextmanager
    def open_dataset(self, **settings: Any) -> Iterator[rasterio.DatasetReader]:
        """Open the file in rasterio, with GDAL's options `settings`. Any read error names it."""
        is_in_local_zip = not self.is_remote and File(self.path).suffix == ".zip"
        if self.suffix in VRT_SUFFIXES:
            context = open_vrt(self._get_gdal_path(), **settings)
        elif self.local_path or is_in_local_zip:
            context = open_native(self._get_gdal_path(), **settings)
        else:  # including members of a tar, since GDAL misses the long names of the PAX format
            context = open_served(self, **settings)
        with wrap_read_errors(self, RasterioError), context as dataset:
            yield dataset

    def read_bytes(self) -> bytes:
        """Return the contents of a header, manifest or XML file."""
        with self.open() as stream:
            # A first small read avoids allocating the limit for every small file.
            contents = stream.read(_READ_BLOCK_BYTES)
            if len(contents) == _READ_BLOCK_BYTES:
                contents += stream.read(_MAX_METADATA_BYTES)
        if len(contents) > _MAX_METADATA_BYTES:
            raise GeohsiError(
                f"{self} is too large for metadata: the limit is {_MAX_METADATA_BYTES:,} bytes."
            )
        return contents

    def _get_gdal_path(self) -> Path | str:
        path = convert_url(self.path) if isinstance(self.path, str) else self.path
        if not self.member:
            return path
        return f"/vsi{File(self.path).suffix[1:]}/{{{path}}}/{self.member}"

    def _get_member_sizes(self) -> dict[str, int]:
        archive = File(self.path)
        return _read_member_sizes(archive, _get_version(archive))


def expand_glob(pattern: PathLike) -> list[Path]:
    """Return the path itself if it exists, or else its matches as a glob, in natural order."""
    if is_url(pattern):
        raise GeohsiError(f"{File.from_path(pattern)} is a URL; expected a file on disk.")
    path = Path(pattern).expanduser()
    with wrap_read_errors(path):
        if path.exists():
            return [path]
        # Directories that exist are taken literally, even with brackets in their names.
        root = next((parent for parent in path.parents if parent.exists()), Path())
        names = glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    if not names:
        raise GeohsiError(f"{path} does not exist and matches no file.")
    return [root / name for name in sorted(names, key=make_natural_sort_key)]


def make_natural_sort_key(name: str) -> str:
    """Return a key for natural sorting, which puts B2 before B10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)


def _get_version(file: File) -> Hashable:
    """Return a value that changes when the file or directory does."""
    if isinstance(file.path, str):
        return remote.get_file_info(file.path).cache_key
    with wrap_read_errors(file):
        status = file.path.stat()
    return status.st_size, status.st_mtime_ns


# Listings are cached by version, since listing again for each file takes quadratic time.


@lru_cache(maxsize=16)
def _index_by_lowercase_path(container: File, version: Hashable) -> dict[str, File]:
    if isinstance(container.path, Path) and container.path.is_dir():
        directory = Path(os.path.normpath(container.path))
        files = [File(path) for path in directory.iterdir()]
    else:
        files = container.list_members()
    return {str(file).lower(): file for file in files}


@lru_cache(maxsize=16)
def _group_by_directory(archive: File, version: Hashable) -> dict[str, list[File]]:
    groups: dict[str, list[File]] = {}
    for file in archive.list_members():
        groups.setdefault(file.directory, []).append(file)
    return groups


@lru_cache(maxsize=256)
def _read_member_sizes(archive: File, version: Hashable) -> dict[str, int]:
    """Return the size of each regular file in an archive, and refuse a harmful archive."""
    with wrap_read_errors(archive, *_ARCHIVE_ERRORS):
        entries = _get_archive_filesystem(archive).find("", detail=True)
    sizes = {}
    for member, entry in entries.items():
        if entry["type"] != "file":
            continue
        stored_name = entry.get("filename", member)
        path = PureWindowsPath(stored_name)  # which splits at either kind of slash
        if path.anchor or ".." in path.parts:
            raise GeohsiError(f"{archive} holds {stored_name!r}, which points outside the archive.")
        if entry["size"] > _MAX_MEMBER_BYTES:
            raise GeohsiError(
                f"{archive} claims {entry['size']:,} bytes for {member}; the limit is "
                f"{_MAX_MEMBER_BYTES:,}."
            )
        sizes[member] = entry["size"]
    return sizes


class _OpenArchives(threading.local):
    """Each thread's recent archives. Members of one file system share its read position."""

    def __init__(self) -> None:
        self.filesystems: LRUCache[Hashable, Any] = LRUCache(maxsize=4)


_open_archives = _OpenArchives()


def _get_archive_filesystem(archive: File) -> Any:
    """Return fsspec's file system of an archive. It keeps no file descriptor open."""
    import fsspec

    key = (archive, _get_version(archive))
    if key not in _open_archives.filesystems:
        if isinstance(archive.path, str):
            reader = remote.open_url(archive.path)
        else:
            reader = RangeReader(partial(_read_local_range, archive.path), archive.size)
        _open_archives.filesystems[key] = fsspec.filesystem(archive.suffix[1:], fo=reader)
    return _open_archives.filesystems[key]


def _read_local_range(path: Path, start: int, stop: int) -> bytes:
    with path.open("rb") as stream:
        stream.seek(start)
        return stream.read(stop - start)


def fingerprint_files(*files: File, part: str = "") -> Fingerprint | None:
    """Return the fingerprint of the array `part` in `files`, or None if one of them is missing."""
    path_lists = [file.fingerprint_paths for file in files]
    if not all(path_lists):
        return None
    paths = [path for path_list in path_lists for path in path_list]
    return compute_fingerprint(*paths, part=f"{files[0].member}/{part}")
