"""Expanding the paths, globs, URLs and xarray objects that the user names into files and cubes."""

import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import Any, Self

import xarray as xr

from ..core import remote
from ..core.errors import GeohsiError, GeohsiWarning, format_list, is_url, record_warnings
from ..core.provenance import Provenance
from .acquisition import Acquisition
from .files import File, expand_glob
from .formats.detection import NamedSource
from .formats.zarr import is_store, open_store
from .options import ReadOptions
from .readers import list_readers, read_products

# An unread file with one of these suffixes is reported.
_IMAGERY_SUFFIXES = {
    *(".tif", ".tiff", ".jp2", ".vrt", ".img", ".dat", ".bsq", ".bil", ".bip"),
    *(".nc", ".nc4", ".h5", ".he5", ".hdf"),
    *(".zip", ".tar", ".gz"),
}
_SIDECAR_SUFFIXES = {
    *(".json", ".geojson", ".xml", ".txt", ".safe"),
    *(".ovr", ".msk", ".aux", ".sta", ".enp", ".stx", ".dbf", ".cpg", ".clr"),
    *(".tfw", ".blw", ".prj", ".wkt", ".lax", ".lasx"),
}


@dataclass(frozen=True)
class SourceEntry:
    """One entry of the user's list of sources, and the files and cubes that it expands to.

    `is_container` is true for a directory or an archive, whose contents the user did not name.
    """

    name: str
    parts: list[NamedSource]
    is_container: bool = False

    @property
    def files(self) -> list[File]:
        """The parts that are files."""
        return [part for part, _ in self.parts if isinstance(part, File)]


@dataclass(frozen=True)
class Sources:
    """All entries of the user's list of sources."""

    entries: list[SourceEntry]

    @classmethod
    def from_argument(cls, source: Any) -> Self:
        """Expand a source, or a list of them."""
        remote.clear_info_cache()
        return cls([_expand_source(entry) for entry in to_source_list(source)])

    @property
    def files(self) -> list[File]:
        """All files, each once."""
        return list(dict.fromkeys(file for item in self.entries for file in item.files))

    def read_products(self, options: ReadOptions) -> list[Acquisition]:
        """Return the acquisitions that the registered readers find among the files."""
        if options.is_series:
            return read_products(self.files, options, [r for r in list_readers() if r.reads_series])
        return read_products(self.files, options, [r for r in list_readers() if r.reads_scenes])

    def list_unread_entries(self, acquisitions: Sequence[Acquisition]) -> list[SourceEntry]:
        """Return the items without a file of `acquisitions`, and the cubes that the rest name."""
        read_files = {file for acquisition in acquisitions for file in acquisition.files}
        remaining = []
        for item in self.entries:
            cubes = [part for part in item.parts if not isinstance(part[0], File)]
            if read_files.isdisjoint(item.files):
                remaining.append(item)
            elif cubes and not item.is_container:
                remaining.append(SourceEntry(item.name, cubes))
        return remaining

    def check_all_read(self, is_read: Callable[[NamedSource], bool], advice: str) -> None:
        """Raise an error for an item of which nothing was read, and warn of other unread images.

        Named sidecars are exempt, since a shell expands a glob to them too.
        """
        parts = [part for item in self.entries for part in item.parts]
        is_any_read = any(map(is_read, parts))
        for item in self.entries:
            if not (is_any_read and _is_sidecar_item(item)) and not any(map(is_read, item.parts)):
                raise GeohsiError(f"{item.name} holds no imagery that can be read. {advice}")
        unread = [part for part in parts if _is_imagery(part) and not is_read(part)]
        if names := list(dict.fromkeys(Path(name).name for _, name in unread)):
            message = f"{len(names)} image(s) are left out: {format_list(names)}. {advice}"
            warnings.warn(message, GeohsiWarning, stacklevel=4)


def record_provenance[**P, Xarray: (xr.DataArray, xr.Dataset)](
    opener: Callable[P, Xarray],
) -> Callable[P, Xarray]:
    """Decorate `opener` to record its `source`, `lidar` and warnings in its result, for reports."""

    @wraps(opener)
    def open_with_provenance(*args: P.args, **kwargs: P.kwargs) -> Xarray:
        with record_warnings() as messages:
            result = opener(*args, **kwargs)
        sources = *args, kwargs.get("source"), kwargs.get("lidar")
        return (
            Provenance.from_sources(*map(_expand_globs, sources))
            .with_warnings(messages)
            .attach_to(result)
        )

    return open_with_provenance


def to_source_list(sources: Any) -> list[Any]:
    """Return a single source, or a non-empty collection of them, as a list."""
    if isinstance(sources, str) or not isinstance(sources, Sequence | set | Iterator):
        return [sources]
    entries = list(sources)
    if not entries:
        raise GeohsiError("The list of sources is empty.")
    return entries


def is_sidecar(part: NamedSource) -> bool:
    """Return whether `part` is a file that describes another, such as a world file or an index."""
    return isinstance(part[0], File) and part[0].suffix in _SIDECAR_SUFFIXES


def _is_sidecar_item(item: SourceEntry) -> bool:
    if item.is_container or not item.parts:
        return False
    # A named text file is more likely a raster in ASCII than the by-product of a glob.
    return all(is_sidecar(part) and not part[1].endswith(".txt") for part in item.parts)


def _is_imagery(part: NamedSource) -> bool:
    return not isinstance(part[0], File) or part[0].suffix in _IMAGERY_SUFFIXES


def _expand_globs(source: Any) -> Any:
    if isinstance(source, list | tuple):
        return [_expand_globs(entry) for entry in source]
    if isinstance(source, str | os.PathLike):
        with suppress(GeohsiError):
            return expand_glob(source)
    return source


def _expand_source(source: Any) -> SourceEntry:
    if isinstance(source, xr.DataArray | xr.Dataset):
        name = f"The {type(source).__name__}"
        return SourceEntry(name, [(source, name)])
    if not isinstance(source, str | os.PathLike):
        raise GeohsiError(f"Expected a path or an xarray object, not {type(source).__name__}.")
    if is_url(source):
        return _expand_url(str(source))

    parts: list[NamedSource] = []
    named_paths = expand_glob(source)
    for named_path in named_paths:
        for path in _list_files_and_stores(named_path):
            if path.is_dir():
                parts.append((open_store(path.absolute()), str(path)))
            elif not path.name.startswith("."):
                for file in _list_visible_members(File.from_path(path)):
                    parts.append((file, str(path / (file.member or ""))))
    return SourceEntry(
        str(source), parts, is_container=[Path(name) for _, name in parts] != named_paths
    )


def _expand_url(url: str) -> SourceEntry:
    name = str(File(url))
    if File(url).suffix == ".zarr" or name.endswith("/") or not remote.url_exists(url):
        if is_store(url):
            return SourceEntry(name, [(open_store(url), name)])
        if "*" in name or name.endswith("/"):
            raise GeohsiError(f"{name} is no file or Zarr store. List the URLs of the files.")
        remote.get_file_info(url)  # raises the error with the server's answer
    files = _list_visible_members(File(url))
    return SourceEntry(
        name, [(file, str(file)) for file in files], is_container=files != [File(url)]
    )


def _list_visible_members(file: File) -> list[File]:
    """Return the members of an archive, or else `file` itself, without hidden files."""
    return [member for member in file.list_members() if not member.name.startswith(".")]


def _list_files_and_stores(root: Path) -> list[Path]:
    """Return the files and Zarr stores at any depth below `root`, without unfinished output."""
    if not root.is_dir() or is_store(root):
        return [root]
    paths: list[Path] = []
    visited = set()  # symbolic links may form a cycle
    for directory, subdirectories, names in os.walk(root, onerror=_raise_error, followlinks=True):
        visited.add(Path(directory).resolve())
        stores = [name for name in subdirectories if is_store(Path(directory, name))]
        paths += [Path(directory, name) for name in (*names, *stores)]
        subdirectories[:] = [
            name
            for name in subdirectories
            if name not in stores
            and not name.endswith(".partial")
            and Path(directory, name).resolve() not in visited
        ]
    return sorted(paths)


def _raise_error(error: OSError) -> None:
    raise GeohsiError(f"{error.filename} cannot be read: {error.strerror}.") from error
