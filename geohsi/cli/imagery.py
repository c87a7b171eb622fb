"""The options that open scenes and series, and the pairing of other files with each source."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from typer import Option

import geohsi

from ..core.errors import GeohsiError, rename_arguments, wrap_read_errors
from .options import list_given_flags, parse_integers, parse_list, parse_numbers_or_path

if TYPE_CHECKING:
    import xarray as xr

    from ..io.source_kind import SourceKind
    from ..models.model import Model

type Image = xr.Dataset | xr.DataArray  # a scene or a series

NAME_PLACEHOLDER = "{name}"

_SCENE_ONLY_OPTIONS = ("lidar", "variable", "lidar_variable", "nodata", "wavelengths", "fwhm")
_SERIES_ONLY_OPTIONS = ("min_confidence", "cloud_buffer")


@dataclass(frozen=True)
class ReaderOptions(ABC):
    """The arguments that `open_scene` and `open_series` share."""

    bands: Annotated[
        Any,
        Option(
            parser=parse_list,
            metavar="LIST",
            help="The bands to read of a product or a series: red,nir or red=B15,nir=B16.",
        ),
    ] = None
    scale: Annotated[
        float | None, Option(metavar="X", help="Reflectance is stored * scale + offset.")
    ] = None
    offset: Annotated[float | None, Option(metavar="X", help="See --scale.")] = None
    cloud: Annotated[str | None, Option(metavar="NAME", help="The name of the cloud mask.")] = None
    clear: Annotated[
        Any, Option(parser=parse_integers, metavar="CODES", help="The cloud mask's clear values.")
    ] = None
    like: Annotated[
        str | None, Option(metavar="FILE", help="Resample to the grid of this raster.")
    ] = None
    clip: Annotated[str | None, Option(metavar="FILE", help="Clip to these polygons.")] = None

    def __post_init__(self) -> None:
        if self.like and self.clip:
            raise GeohsiError("Pass either --like or --clip, not both.")

    @abstractmethod
    def open(self, sources: Sequence[str], model: "Model | None" = None) -> Image:
        """Open all `sources` as one scene or series, for `model` if there is one."""

    def list_input_paths(self) -> list[str | None]:
        """Return the files that these options name."""
        return [self.like, self.clip]

    def split_by_source(self, sources: Sequence[str]) -> list[Self]:
        """Return the options with which to open each of `sources` separately."""
        return [self] * len(sources)

    def _call_opener(self, opener: Any, sources: Sequence[str], **arguments: Any) -> Any:
        """Call `open_scene` or `open_series` with the shared arguments and its own."""
        with rename_arguments(like="clip" if self.clip else "like", buffer="cloud_buffer"):
            return opener(
                sources[0] if len(sources) == 1 else list(sources),
                like=open_grid(self.like) if self.like else self.clip,
                bands=self.bands,
                scale=self.scale,
                offset=self.offset,
                cloud=self.cloud,
                clear=self.clear or (),
                **arguments,
            )


@dataclass(frozen=True)
class SceneOptions(ReaderOptions):
    """The arguments of `open_scene`."""

    lidar: Annotated[
        list[str] | None,
        Option(
            metavar="FILE",
            help="Scenes: a height raster or point cloud. {name} is the scene's name. Repeatable.",
        ),
    ] = None
    variable: Annotated[
        str | None, Option(metavar="NAME", help="Scenes: the array to read, of several in a file.")
    ] = None
    lidar_variable: Annotated[
        str | None, Option(metavar="NAME", help="Scenes: as --variable, for the LiDAR.")
    ] = None
    nodata: Annotated[
        float | None, Option(metavar="X", help="Scenes: the stored value that marks no data.")
    ] = None
    wavelengths: Annotated[
        Any,
        Option(
            parser=parse_numbers_or_path,
            metavar="LIST",
            help="Scenes: the band centres in nm, or a text file with one on each line.",
        ),
    ] = None
    fwhm: Annotated[
        Any,
        Option(parser=parse_numbers_or_path, metavar="LIST", help="Scenes: likewise, the widths."),
    ] = None

    def open(self, sources: Sequence[str], model: "Model | None" = None) -> Image:
        return self._call_opener(
            geohsi.open_scene,
            sources,
            lidar=substitute_name(self.lidar or (), sources) or None,
            variable=self.variable,
            lidar_variable=self.lidar_variable,
            nodata=self.nodata,
            wavelengths=_read_numbers(self.wavelengths),
            fwhm=_read_numbers(self.fwhm),
        )

    def list_input_paths(self) -> list[str | None]:
        text_files = [value for value in (self.wavelengths, self.fwhm) if isinstance(value, str)]
        return [*super().list_input_paths(), *(self.lidar or ()), *text_files]

    def split_by_source(self, sources: Sequence[str]) -> list[Self]:
        paths_by_source = distribute_paths(self.lidar or (), sources)
        return [replace(self, lidar=paths or None) for paths in paths_by_source]


@dataclass(frozen=True)
class SeriesOptions(ReaderOptions):
    """The arguments of `open_series`."""

    min_confidence: Annotated[
        int, Option(metavar="N", help="Series: the minimum UDM2 confidence of a clear pixel.")
    ] = 0
    cloud_buffer: Annotated[
        int, Option(metavar="N", help="Series: also mask this many pixels around each cloud.")
    ] = 0

    def open(self, sources: Sequence[str], model: "Model | None" = None) -> "xr.DataArray":
        return self._call_opener(
            geohsi.open_series,
            sources,
            min_confidence=self.min_confidence,
            buffer=self.cloud_buffer,
        )


@dataclass(frozen=True)
class ImageryOptions(SeriesOptions, SceneOptions):
    """The options for a source that may be a scene or a series."""

    kind: Annotated[
        Literal["scene", "series"] | None, Option(help="By default, detected from the files.")
    ] = None

    def open(self, sources: Sequence[str], model: "Model | None" = None) -> Any:
        if self.resolve_kind(sources, model) == "scene":
            return SceneOptions.open(self, sources)
        return SeriesOptions.open(self, sources)

    def open_each(self, sources: Sequence[str], model: "Model | None" = None) -> list[Image]:
        """Open each source separately, unless the sources are the files or dates of one series."""
        if self.resolve_kind(sources, model) == "series":
            return self._open_separate_series(sources) or [SeriesOptions.open(self, sources)]
        return [
            SceneOptions.open(options, [source])
            for source, options in zip(sources, self.split_by_source(sources), strict=True)
        ]

    def resolve_kind(self, sources: Sequence[str], model: "Model | None" = None) -> "SourceKind":
        """Return the kind that the options and the model require, or else that of the files."""
        from ..io.source_kind import detect_source_kind, detect_store_kind

        reason_by_kind: dict[Any, str] = {}
        if flags := list_given_flags(self, _SCENE_ONLY_OPTIONS):
            reason_by_kind["scene"] = flags[0]
        if flags := list_given_flags(self, _SERIES_ONLY_OPTIONS):
            reason_by_kind["series"] = flags[0]
        if model is not None:
            reason_by_kind[model.kind] = "the model"
        if self.kind:
            reason_by_kind[self.kind] = f"--kind {self.kind}"
        elif store_kind := detect_store_kind(sources[0]):
            reason_by_kind[store_kind] = sources[0]

        if len(reason_by_kind) > 1:
            raise GeohsiError(
                f"The source cannot be both a scene ({reason_by_kind['scene']}) and a series "
                f"({reason_by_kind['series']})."
            )
        if reason_by_kind:
            return next(iter(reason_by_kind))
        # `open_scene` takes these two arguments only for known products.
        return detect_source_kind(list(sources), prefer_series=bool(self.bands or self.cloud))

    def _open_separate_series(self, sources: Sequence[str]) -> list[Image]:
        """Return a cube for each source, or an empty list unless each has several dates."""
        from ..io.source_kind import can_hold_series

        if len(sources) == 1 or not all(map(can_hold_series, sources)):
            return []
        cubes: list[Image] = []
        for source in sources:
            cubes.append(SeriesOptions.open(self, [source]))
            if cubes[-1].sizes["time"] == 1:
                return []
        return cubes


def get_accessor(image: Image) -> Any:
    """Return ``.sits`` for a series, and ``.hsi`` for a scene."""
    return image.sits if "time" in image.dims else image.hsi


def get_source_name(source: str) -> str:
    """Return what ``{name}`` stands for: the file name of `source` without its suffix."""
    from ..io.files import File

    return Path(File.from_path(source).name).stem


def substitute_name(paths: Sequence[str], sources: Sequence[str]) -> list[str]:
    """Replace ``{name}`` in `paths` by the source's name, or by a wildcard for a mosaic."""
    name = get_source_name(sources[0]) if len(sources) == 1 else "*"
    return [path.replace(NAME_PLACEHOLDER, name) for path in paths]


def distribute_paths(paths: Sequence[str], sources: Sequence[str]) -> list[list[str]]:
    """Return the paths of each source: one each if the counts are equal, and otherwise all."""
    if len(paths) == len(sources) and not any(NAME_PLACEHOLDER in path for path in paths):
        return [[path] for path in paths]
    return [substitute_name(paths, [source]) for source in sources]


def open_grid(path: str) -> "xr.Dataset":
    """Return an empty Dataset on the grid of a raster or a store."""
    import xarray as xr

    from ..grid import Grid
    from ..io.formats.zarr import is_store, open_store
    from ..io.tiles import read_rasters

    local_path = Path(path).expanduser()
    if is_store(local_path):
        grid = Grid.from_xarray(open_store(local_path))
    else:
        grid = read_rasters(path, None)[0].grid
    return xr.Dataset(coords=grid.build_coords())


def _read_numbers(value: list[float] | str | None) -> Any:
    """Return the numbers in the text file that `value` names, or else `value` itself."""
    import numpy as np

    if not isinstance(value, str):
        return value
    with wrap_read_errors(value):
        return np.loadtxt(Path(value).expanduser(), ndmin=1, encoding="utf-8-sig")
