"""Atomic output: write into the staging directory ``<target>.partial``, then rename.

That directory holds a ``lock``, the token of its ``job``, the finished ``tiles`` and the ``new``
output. While the target is being replaced, it also holds the ``old`` one and its ``sidecars``.
"""

import ctypes
import errno
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path

from .errors import Argument, GeohsiError

PathLike = str | os.PathLike[str]
IsReplaceable = Callable[[Path], bool]

_STAGING_ENTRIES = {"lock", "job", "tiles", "new", "old", "sidecars", ".DS_Store"}
_DISK_ERRNOS = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EIO}
_RENAME_EXCHANGE = 2  # on Linux, and RENAME_SWAP on macOS
_AT_FDCWD = -100
_SUFFIXES_BY_FORMAT = {
    "GeoTIFF": (".tif", ".tiff"),
    "Zarr": (".zarr",),
    "HTML": (".html", ".htm"),
    "safetensors": (".safetensors",),
    "GeoPackage": (".gpkg",),
    "CSV": (".csv",),
}
_KNOWN_SUFFIXES = {
    *(suffix for suffixes in _SUFFIXES_BY_FORMAT.values() for suffix in suffixes),
    *(".shp", ".geojson", ".json", ".kml", ".kmz", ".gdb", ".fgb", ".parquet", ".xlsx", ".sqlite"),
    *(".nc", ".nc4", ".h5", ".hdf", ".hdf5", ".he5", ".mat", ".npy", ".npz"),
    *(".img", ".hdr", ".bsq", ".bil", ".bip", ".dat", ".asc", ".grd", ".vrt", ".jp2"),
    *(".png", ".jpg", ".jpeg", ".gif", ".svg", ".pdf", ".docx", ".txt", ".zip"),
}


def check_suffix(path: PathLike, format_name: str) -> None:
    """Refuse a suffix under which other programs would expect a format other than `format_name`."""
    suffix = _convert_to_path(path).suffix.lower()
    expected = _SUFFIXES_BY_FORMAT[format_name]
    # The GeoPackage standard requires its suffix. Other formats may have any that is unclaimed.
    if suffix not in expected and (suffix in _KNOWN_SUFFIXES or format_name == "GeoPackage"):
        actual = f"the suffix {suffix}" if suffix else "no suffix"
        suggestion = _convert_to_path(path).with_suffix(expected[0])
        raise GeohsiError(f"{path} would hold {format_name} under {actual}. Name it {suggestion}.")


def check_target(
    path: PathLike, *, overwrite: bool, is_replaceable: IsReplaceable = Path.is_file
) -> Path:
    """Return the resolved `path`, or raise if it cannot be written or must not be replaced.

    An existing `path` is replaced only with `overwrite`, and only if `is_replaceable` recognises it
    as output of the same kind.
    """
    target = _resolve_path(path)
    with _report_write_errors(path):
        if target.exists() and not is_replaceable(target):
            raise GeohsiError(
                f"{path} holds something that geohsi will not replace. Use another path."
            )
        if target.exists() and not overwrite:
            raise GeohsiError(
                f"{path} exists. Pass ", Argument("overwrite", True), " to replace it."
            )
        ancestor = next(parent for parent in target.parents if parent.exists())
    if not ancestor.is_dir():
        raise GeohsiError(f"{path} cannot be written: {ancestor} is not a directory.")
    if not os.access(ancestor, os.W_OK | os.X_OK):
        raise GeohsiError(f"{path} cannot be written: {ancestor} is read-only.")
    return target


@contextmanager
def stage_output(
    path: PathLike,
    *,
    overwrite: bool,
    is_replaceable: IsReplaceable = Path.is_file,
    job: str = "",
    sidecar_suffixes: Sequence[str] = (),
    find_sidecars: Callable[[Path], Iterable[Path]] | None = None,
) -> Iterator[Path]:
    """Yield the path of a draft that replaces `path` only if the block succeeds.

    Parameters
    ----------
    path
        The target file or directory.
    overwrite, replaceable
        As for `check_target`.
    job
        A token of the work. If the block fails, the draft and its finished tiles are kept for the
        next attempt with the same token. An empty token never resumes.
    sidecar_suffixes
        The suffixes of sidecars that the block may write beside the draft. They replace the old.
    find_sidecars
        Returns further sidecars of the target, which are deleted when it is replaced.
    """
    target = check_target(path, overwrite=overwrite, is_replaceable=is_replaceable)
    with _lock_staging_directory(target, job) as staging_directory:
        draft = staging_directory / "new" / target.name
        with _report_write_errors(path, errnos=_DISK_ERRNOS):
            yield draft
        check_target(
            path, overwrite=overwrite, is_replaceable=is_replaceable
        )  # it may have appeared
        with _report_write_errors(path):
            sidecars = [Path(f"{target}{suffix}") for suffix in sidecar_suffixes]
            if find_sidecars:
                sidecars += find_sidecars(target)
            _commit_draft(draft, target, sidecars)
            for suffix in sidecar_suffixes:
                companion = Path(f"{draft}{suffix}")
                if companion.exists():
                    companion.replace(f"{target}{suffix}")


def restore_target(path: PathLike) -> None:
    """Put back a directory that a kill between two renames left in its staging directory."""
    if (get_staging_directory(path) / "old").exists():
        with _lock_staging_directory(_resolve_path(path), job=""):
            pass


def get_tile_directory(draft: Path) -> Path:
    """Return the directory that holds the finished tiles of a draft."""
    return draft.parent.with_name("tiles")


def get_staging_directory(path: PathLike) -> Path:
    """Return the directory in which the output `path` is assembled."""
    return Path(f"{_resolve_path(path)}.partial")


def _convert_to_path(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise GeohsiError(f"Expected a path to write to, got {type(path).__name__}.")
    return Path(path)


def _resolve_path(path: PathLike) -> Path:
    return _convert_to_path(path).expanduser().resolve()


@contextmanager
def _lock_staging_directory(target: Path, job: str) -> Iterator[Path]:
    """Yield the locked staging directory. It is removed afterwards, unless a job can resume."""
    from filelock import FileLock, Timeout

    directory = get_staging_directory(target)
    created_parents = list(takewhile(lambda parent: not parent.exists(), target.parents))
    lock = FileLock(directory / "lock", timeout=0)
    with _report_write_errors(target):
        if directory.exists() and {entry.name for entry in directory.iterdir()} - _STAGING_ENTRIES:
            raise GeohsiError(f"{target} cannot be written: {directory} holds other files.")
        directory.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout:
            raise GeohsiError(f"{target} is being written by another process.") from None
    is_resumable = False
    try:
        with _report_write_errors(target):
            _prepare_staging_directory(directory, target, job)
        yield directory
    except BaseException:  # of any type, since a disconnected share looks like a damaged file
        is_resumable = any(directory.glob("tiles/*")) or (directory / "old").exists()
        raise
    finally:
        if not is_resumable:
            _clear_staging_directory(directory)
        lock.release()
        if not is_resumable:
            with suppress(OSError):  # another process may be using them already
                (directory / "lock").unlink(missing_ok=True)
                for empty_directory in (directory, *created_parents):
                    empty_directory.rmdir()


def _prepare_staging_directory(directory: Path, target: Path, job: str) -> None:
    """Undo an interrupted replacement, and discard the tiles of any other job."""
    if (directory / "old").exists() and not target.exists():
        (directory / "old").rename(target)
    _restore_sidecars(directory, target)
    token_path = directory / "job"
    if not job or not token_path.exists() or token_path.read_bytes() != job.encode():
        _clear_staging_directory(directory)
    for name in ("new", "tiles"):
        (directory / name).mkdir(exist_ok=True)
    token_path.write_bytes(job.encode())


def _clear_staging_directory(directory: Path) -> None:
    (directory / "job").unlink(missing_ok=True)
    for name in ("tiles", "new", "old"):
        if (directory / name).exists():
            shutil.rmtree(directory / name)


def _commit_draft(draft: Path, target: Path, sidecars: Iterable[Path]) -> None:
    """Replace `target` by `draft`, and delete `sidecars` only if that succeeds."""
    directory = get_staging_directory(target)
    if draft.is_file():
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
    (directory / "job").unlink()  # from here on, there is nothing to resume
    (directory / "sidecars").mkdir()
    try:
        for sidecar in filter(Path.is_file, sidecars):
            sidecar.replace(directory / "sidecars" / sidecar.name)
        _replace_target(draft, target, backup=directory / "old")
    finally:
        _restore_sidecars(directory, target)


def _restore_sidecars(directory: Path, target: Path) -> None:
    """Move the old sidecars back if the draft did not replace the target, or else delete them."""
    if not (directory / "sidecars").exists():
        return
    if (directory / "new" / target.name).exists():
        for sidecar in (directory / "sidecars").iterdir():
            sidecar.replace(target.with_name(sidecar.name))
    shutil.rmtree(directory / "sidecars")


def _replace_target(draft: Path, target: Path, backup: Path) -> None:
    if not target.is_dir():
        draft.replace(target)
    elif not _exchange_directories(draft, target):
        try:
            target.rename(backup)
            draft.rename(target)
        except BaseException:
            if not target.exists():
                backup.rename(target)
            raise


def _exchange_directories(first: Path, second: Path) -> bool:
    """Swap two directories atomically, and return whether the system could. Python has no call."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "renameat2"):
        status = libc.renameat2(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE)
        return status == 0
    if sys.platform == "darwin":
        return ctypes.CDLL(None).renamex_np(bytes(first), bytes(second), _RENAME_EXCHANGE) == 0
    return False


@contextmanager
def _report_write_errors(path: PathLike, errnos: set[int] | None = None) -> Iterator[None]:
    """Turn any OSError, or only one with one of `errnos`, into an error that names `path`."""
    try:
        yield
    except OSError as error:
        if errnos is not None and error.errno not in errnos:
            raise
        raise GeohsiError(f"{path} cannot be written: {error.strerror or error}.") from error
