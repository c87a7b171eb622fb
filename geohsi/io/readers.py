"""The registry of product readers. Each module of `sensors` adds its own."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from .acquisition import Acquisition
from .files import File
from .options import ReadOptions
from .sensors import import_sensor_modules

ReadFunction = Callable[[Sequence[File], ReadOptions], list[Acquisition]]


@dataclass(frozen=True)
class Reader:
    """A function that reads a product, and the paths that it is given.

    `reads_scenes` and `reads_series` say whether `open_scene` and `open_series` use it.
    """

    pattern: re.Pattern[str]
    read: ReadFunction
    reads_scenes: bool
    reads_series: bool

    def matches(self, file: File) -> bool:
        """Return whether the path of `file` matches the pattern."""
        return bool(self.pattern.search(str(file)))


_READERS: list[Reader] = []


def register_reader(
    pattern: str, *, scenes: bool = True, series: bool = True
) -> Callable[[ReadFunction], ReadFunction]:
    """Register a function that turns a product's files into acquisitions.

    Parameters
    ----------
    pattern
        A regular expression. The function is called once, with all files in whose paths it is
        found in any letter case. A file that is in no acquisition's `files` is then read as a plain
        raster.
    scenes, series
        Whether `open_scene` and `open_series` use the function.
    """

    def register(read: ReadFunction) -> ReadFunction:
        _READERS.append(Reader(re.compile(pattern, re.IGNORECASE), read, scenes, series))
        return read

    return register


def list_readers() -> list[Reader]:
    """Return all registered readers."""
    import_sensor_modules()
    return _READERS


def read_products(
    files: Sequence[File], options: ReadOptions, candidates: Sequence[Reader]
) -> list[Acquisition]:
    """Give each reader among `candidates` the files that it claims, and return all acquisitions."""
    acquisitions = []
    for reader in candidates:
        claimed_files = [file for file in files if reader.matches(file)]
        if claimed_files:
            acquisitions += reader.read(claimed_files, options)
    return acquisitions
