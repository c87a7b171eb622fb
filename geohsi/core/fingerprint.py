"""Fingerprints of source files, and the check that a Dask graph depends on nothing else."""

import os
import re
import stat
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
from dask.base import tokenize

from . import remote
from .errors import ServerUnavailableError, is_url

# Dask tokenizes a function by its qualified name, which identifies only stable library code.
_TRUSTED_MODULE = re.compile(
    r"(geohsi|dask|xarray|numpy|scipy|sklearn|torch|affine|rasterio\.(crs|enums)|c?y?toolz|"
    r"_?operator|_?functools|builtins|collections|copyreg|cloudpickle|pathlib|typing|types)\."
)
_FOREIGN_READER = re.compile(r"(?!geohsi).*(backends|load|read|open|file|txt|memmap)")


@dataclass(frozen=True)
class Fingerprint:
    """The state of some files, directories or URLs. A Dask name that includes it changes with them.

    Attributes
    ----------
    paths
        The absolute paths and URLs. They are not shown, since a URL may hold a token.
    digest
        A hash of the sizes and modification times of all files at or under them.
    part
        Which of a file's arrays is meant.
    """

    paths: tuple[str, ...] = field(repr=False)
    digest: str
    part: str = ""

    def __dask_tokenize__(self) -> tuple[str, str]:
        return self.digest, self.part


def compute_fingerprint(*paths: Path | str, part: str = "") -> Fingerprint:
    """Return the current `Fingerprint` of `paths`, without reading their contents."""
    urls = [str(path) for path in paths if is_url(path)]
    roots = [Path(path).absolute() for path in paths if not is_url(path)]
    versions: list[object] = []
    for root in roots:
        for path in sorted(root.rglob("*"), key=str) if root.is_dir() else [root]:
            status = path.stat()
            if not stat.S_ISDIR(status.st_mode):
                versions.append((str(path), status.st_size, status.st_mtime_ns))
    versions += [remote.get_version_token(url) for url in urls]
    return Fingerprint((*map(str, roots), *urls), tokenize(repr(versions)), part)


@dataclass(frozen=True)
class FingerprintedArray:
    """A lazily read array, and the fingerprint that its files had when it was opened."""

    array: Any
    fingerprint: Fingerprint

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        return self.array.dtype

    def __getitem__(self, key: tuple[slice, ...]) -> np.ndarray:
        return self.array[key]


def is_reproducible(work: object) -> bool:
    """Return whether tasks or a network hold only trusted code, and read only unchanged files.

    Other code may have been edited, or may read anything, under the same name. An unreachable
    server raises `ServerUnavailableError`, so that finished tiles are not discarded during an
    outage.
    """
    remote.clear_info_cache()
    try:
        with Path(os.devnull).open("wb") as null_file:
            _DependencyChecker(null_file).dump(work)
    except ServerUnavailableError:
        raise
    except Exception:  # whatever cannot be pickled cannot be checked
        return False
    return True


class _DependencyChecker(cloudpickle.Pickler):
    """Raises on untrusted code or changed files. Pickling visits all objects, closures included."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, FingerprintedArray):  # its fingerprint vouches for its reader
            return id, (obj.fingerprint,)
        if isinstance(obj, Fingerprint) and obj != compute_fingerprint(*obj.paths, part=obj.part):
            raise LookupError("The files have changed since they were opened.")
        is_array = hasattr(type(obj), "__dlpack__") and not isinstance(obj, np.memmap)
        if is_array:  # it holds only numbers, so is replaced by a cheap placeholder
            return int, ()
        module_name = getattr(obj, "__module__", None) if callable(obj) else None
        if module_name:
            name = f"{module_name}.{getattr(obj, '__name__', '')}"
            is_reader = hasattr(obj, "__name__") and _FOREIGN_READER.match(name)
            if is_reader or not _TRUSTED_MODULE.match(name):
                raise LookupError(name)
        return super().reducer_override(obj)
