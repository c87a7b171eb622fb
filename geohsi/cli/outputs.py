"""Checking a command's output paths before the work starts, and writing its results."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

from typer import Option

import geohsi

from ..core.atomic import check_suffix, check_target, stage_output
from ..core.errors import GeohsiError, format_list, is_url
from .command import CommandResult, prefix_messages
from .imagery import NAME_PLACEHOLDER, ReaderOptions, get_source_name

if TYPE_CHECKING:
    from ..models.model import Model


class Format(Enum):
    """An output format."""

    GEOTIFF = auto()
    GEOTIFF_DIRECTORY = auto()
    ZARR = auto()
    GEOPACKAGE = auto()
    POINTS = auto()  # a GeoPackage that is styled for labelling
    CSV = auto()
    HTML = auto()
    MODEL = auto()
    FIGURE = auto()


# The formats of each type of result. The first is used if the suffix selects no other.
RASTER = (Format.GEOTIFF, Format.ZARR)
RASTER_SET = (Format.GEOTIFF_DIRECTORY, Format.ZARR)  # several dates or variables
MAP = (*RASTER, Format.GEOPACKAGE)
TABLE = (Format.GEOPACKAGE, Format.CSV)

_FORMATS_BY_SUFFIX = {".zarr": Format.ZARR, ".gpkg": Format.GEOPACKAGE, ".csv": Format.CSV}
_FIGURE_SUFFIXES = (".png", ".svg", ".pdf")
# The names that `check_suffix` takes.
_FORMAT_NAMES = {
    Format.GEOTIFF: "GeoTIFF",
    Format.GEOTIFF_DIRECTORY: "GeoTIFF",
    Format.ZARR: "Zarr",
    Format.GEOPACKAGE: "GeoPackage",
    Format.POINTS: "GeoPackage",
    Format.CSV: "CSV",
    Format.HTML: "HTML",
    Format.MODEL: "safetensors",
}

Overwrite = Annotated[bool, Option("--overwrite", help="Replace earlier output.")]


class InputPaths:
    """The files that a command reads, which its outputs must not replace."""

    def __init__(self, patterns: Iterable[str | None]) -> None:
        self._patterns = {pattern for pattern in patterns if pattern and not is_url(pattern)}

    def overlaps(self, target: Path) -> bool:
        """Return whether the resolved path `target` is an input, lies in one or contains one."""
        if not self._paths.isdisjoint((target, *target.parents)):
            return True
        return target.is_dir() and any(path.is_relative_to(target) for path in self._paths)

    @cached_property
    def _paths(self) -> set[Path]:
        """The resolved paths, including both files of each ENVI pair."""
        from ..io.files import File, expand_glob
        from ..io.formats.envi import find_binary_file, find_header

        paths = set()
        for pattern in self._patterns:
            for path in expand_glob(pattern.replace(NAME_PLACEHOLDER, "*")):
                paths.add(path.resolve())
                file = File.from_path(path)
                companion = find_binary_file(file) if file.suffix == ".hdr" else find_header(file)
                if companion:
                    paths.add(Path(companion.path).resolve())
        return paths


@dataclass(frozen=True)
class Output:
    """A path that has passed the checks, and its format."""

    path: Path
    format: Format
    overwrite: bool

    @classmethod
    def from_path(
        cls, path: Path, formats: Sequence[Format], inputs: InputPaths, *, overwrite: bool
    ) -> Self:
        """Select one of `formats` by suffix, and reject a path that must not be written."""
        output_format = _select_format(path, formats)
        target = path.expanduser().resolve()
        if target.exists() and inputs.overlaps(target):
            raise GeohsiError(f"{path} is an input, or part of one. Write to another path.")
        check_target(path, overwrite=overwrite, is_replaceable=_get_replace_check(output_format))
        if output_format in _FORMAT_NAMES:
            check_suffix(path, _FORMAT_NAMES[output_format])
        return cls(path, output_format, overwrite)

    def write(self, result: Any) -> None:
        """Write a raster, a GeoDataFrame, a model or a matplotlib figure."""
        from ..io.writers.tables import create_geopackage, write_csv

        path, overwrite = self.path, self.overwrite
        match self.format:
            case Format.GEOTIFF | Format.GEOTIFF_DIRECTORY:
                geohsi.write_geotiff(result, path, overwrite=overwrite)
            case Format.ZARR:
                geohsi.write_zarr(result, path, overwrite=overwrite)
            case Format.GEOPACKAGE if hasattr(result, "geometry"):
                with create_geopackage(path, overwrite=overwrite) as layer:
                    layer.append(result)
            case Format.GEOPACKAGE:
                geohsi.write_vector(result, path, overwrite=overwrite)
            case Format.POINTS:
                geohsi.write_points(result, path, overwrite=overwrite)
            case Format.CSV:
                write_csv(result.drop(columns=result.geometry.name), path, overwrite=overwrite)
            case Format.MODEL:
                result.save(path, overwrite=overwrite)
            case Format.FIGURE:
                with stage_output(path, overwrite=overwrite) as draft:
                    result.savefig(draft)
            case _:
                raise ValueError(f"{self.format} is written by the function that builds it.")

    def report(self, summary: str = "", **data: Any) -> CommandResult:
        """Return a result that names this output, after `summary` or beside `data`."""
        text = f"{summary}\n\nWrote {self.path}" if summary else f"Wrote {self.path}"
        return CommandResult(text, {"output": str(self.path), **data})


@dataclass(frozen=True)
class OutputOptions:
    """The options that name a command's output."""

    path: Annotated[Path, Option("--output", "-o", metavar="PATH", help="Where to write.")]
    overwrite: Overwrite = False

    def check(
        self, formats: Sequence[Format], inputs: Iterable[str | None], html: Path | None = None
    ) -> Output:
        """Return the checked output of a command that writes one, and check the path of --html."""
        if NAME_PLACEHOLDER in str(self.path):
            raise GeohsiError("This command writes one output, so --output cannot contain {name}.")
        input_paths = InputPaths(inputs)
        if html and html.resolve() == self.path.resolve():
            raise GeohsiError("--html and --output name the same file.")
        if html:
            Output.from_path(html, [Format.HTML], input_paths, overwrite=self.overwrite)
        return Output.from_path(self.path, formats, input_paths, overwrite=self.overwrite)


@dataclass(frozen=True)
class _Job:
    sources: list[str]
    reader: ReaderOptions
    output: Output


@dataclass(frozen=True)
class Batch:
    """The jobs of a command that computes a result from imagery.

    If the output path contains ``{name}``, each source is a job. Otherwise all sources are one.
    """

    jobs: list[_Job]
    is_per_source: bool

    @classmethod
    def plan(
        cls,
        sources: list[str],
        reader: ReaderOptions,
        output: OutputOptions,
        formats: Sequence[Format],
        other_inputs: Iterable[str | None] = (),
    ) -> Self:
        """Assign the sources to outputs in one of `formats`, and check every output."""
        patterns = [*sources, *reader.list_input_paths(), *other_inputs]
        if NAME_PLACEHOLDER not in str(output.path):
            return cls([_Job(sources, reader, output.check(formats, patterns))], False)

        inputs, sources = InputPaths(patterns), _expand_sources(sources)
        jobs_by_name: dict[str, _Job] = {}
        for source, source_reader in zip(sources, reader.split_by_source(sources), strict=True):
            name = get_source_name(source)
            path = Path(str(output.path).replace(NAME_PLACEHOLDER, name))
            if other_job := jobs_by_name.get(name.casefold()):  # a file system may ignore case
                raise GeohsiError(f"{other_job.sources[0]} and {source} would both write {path}.")
            checked = Output.from_path(path, formats, inputs, overwrite=output.overwrite)
            jobs_by_name[name.casefold()] = _Job([source], source_reader, checked)
        return cls(list(jobs_by_name.values()), True)

    @property
    def format(self) -> Format:
        """The format of the outputs."""
        return self.jobs[0].output.format

    def run(self, compute: Callable[[Any], Any], model: "Model | None" = None) -> CommandResult:
        """Open each job's imagery, for `model` if given, and write ``compute(image)``."""
        for job in self.jobs:
            with prefix_messages(job.sources[0]) if self.is_per_source else nullcontext():
                job.output.write(compute(job.reader.open(job.sources, model)))
        if not self.is_per_source:
            return self.jobs[0].output.report()
        paths = [str(job.output.path) for job in self.jobs]
        return CommandResult("\n".join(f"Wrote {path}" for path in paths), {"outputs": paths})


def _select_format(path: Path, formats: Sequence[Format]) -> Format:
    suffix = path.suffix.lower()
    if _FORMATS_BY_SUFFIX.get(suffix) in formats:
        return _FORMATS_BY_SUFFIX[suffix]
    if Format.FIGURE in formats and suffix not in _FIGURE_SUFFIXES:
        raise GeohsiError(f"A plot must end in one of {format_list(_FIGURE_SUFFIXES)}, got {path}.")
    if formats == TABLE:
        raise GeohsiError(f"--output must end in .gpkg or .csv, got {path}.")
    if formats == RASTER_SET and suffix in (".tif", ".tiff", ".gpkg"):
        raise GeohsiError(
            "The result takes several GeoTIFFs. Name a directory, such as "
            f"-o {path.with_suffix('')}, or a .zarr store."
        )
    return formats[0]


def _get_replace_check(output_format: Format) -> Callable[[Path], bool]:
    """Return the function that recognises earlier output of that format."""
    from ..io.formats.zarr import is_replaceable_store
    from ..io.writers.cog import is_geotiff_directory
    from ..io.writers.tables import is_replaceable_geopackage

    checks: dict[Format, Callable[[Path], bool]] = {
        Format.GEOTIFF_DIRECTORY: is_geotiff_directory,
        Format.ZARR: is_replaceable_store,
        Format.GEOPACKAGE: is_replaceable_geopackage,
        Format.POINTS: is_replaceable_geopackage,
    }
    return checks.get(output_format, Path.is_file)


def _expand_sources(sources: Sequence[str]) -> list[str]:
    """Expand the globs that the shell did not, because they were quoted or it runs on Windows."""
    from ..io.files import expand_glob

    expanded: list[str] = []
    for source in sources:
        expanded += [source] if is_url(source) else map(str, expand_glob(source))
    return expanded
