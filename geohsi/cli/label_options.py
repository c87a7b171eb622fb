"""The options that open labels, measured values and other features."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import geohsi

from ..core.errors import GeohsiError, rename_arguments
from .imagery import Image, ImageryOptions, distribute_paths, substitute_name
from .options import Colors, Decimal, Encoding, omit_unset, parse_integers, parse_list

if TYPE_CHECKING:
    import xarray as xr

    from ..models.model import Model


@dataclass(frozen=True)
class FeatureOptions:
    """The options for reading a file of polygons or points."""

    layer: Annotated[
        str | None, Option(metavar="NAME", help="The layer of features, of several in a file.")
    ] = None
    crs: Annotated[
        str | None, Option(metavar="CODE", help="The features' CRS, if they state none.")
    ] = None
    coordinates: Annotated[
        Any, Option(parser=parse_list, metavar="X,Y", help="A CSV's x and y columns.")
    ] = None
    decimal: Decimal = None
    encoding: Encoding = "utf-8-sig"


@dataclass(frozen=True, kw_only=True)
class LabelOptions:
    """The arguments of `open_labels`, or of `open_values`."""

    labels: Annotated[
        list[str] | None,
        Option(
            metavar="FILE",
            help="Polygons, points or a raster of classes. {name} is the source's name. "
            "Repeatable.",
        ),
    ] = None
    values: Annotated[
        list[str] | None,
        Option(metavar="FILE", help="Instead of --labels: a measured quantity, such as height."),
    ] = None
    column: Annotated[
        str | None, Option(metavar="NAME", help="The column that holds the classes or values.")
    ] = None
    quantity: Annotated[
        str | None, Option(metavar="NAME", help="The quantity's name, such as 'Height (m)'.")
    ] = None
    classes: Annotated[
        Any,
        Option(
            parser=parse_list,
            metavar="LIST",
            help="The classes to keep: water,road or 10,40 or 10=water,40=road.",
        ),
    ] = None
    colors: Colors = None
    unlabelled: Annotated[
        Any,
        Option(
            parser=parse_integers,
            metavar="CODES",
            help="Codes that mark no class or value, or none. For classes, 0 by default.",
        ),
    ] = None
    label_variable: Annotated[
        str | None, Option(metavar="NAME", help="The array of labels, of several in a file.")
    ] = None
    features: FeatureOptions

    def __post_init__(self) -> None:
        if bool(self.labels) == bool(self.values):
            raise GeohsiError("Pass either --labels, for classes, or --values, for a quantity.")
        if self.values and (self.classes or self.colors):
            raise GeohsiError("--classes and --colors do not apply to --values.")
        if self.labels and self.quantity:
            raise GeohsiError("--quantity does not apply to --labels.")

    @property
    def paths(self) -> list[str]:
        """The paths given to --labels or --values."""
        return self.labels or self.values or []

    def open_with_imagery(
        self, sources: Sequence[str], imagery: ImageryOptions, model: "Model | None" = None
    ) -> tuple[list[Image], list["xr.DataArray"]]:
        """Return each scene or series among `sources`, and the labels of each."""
        images = imagery.open_each(sources, model)
        if len(images) == 1:
            return images, [self.open_for_image(sources, images[0])]
        return images, self.open_for_sources(sources, images)

    def open_for_image(self, sources: Sequence[str], image: Image) -> "xr.DataArray":
        """Return the labels of the one scene or series that all `sources` form."""
        return self._open_paths(substitute_name(self.paths, sources), image)

    def open_for_sources(
        self, sources: Sequence[str], grids: Sequence[Image], paths: Sequence[str] | None = None
    ) -> list["xr.DataArray"]:
        """Return the labels of each source on its grid, from `paths` if given."""
        paths = paths or self.paths
        if len(sources) > 1 and len(paths) not in (1, len(sources)):
            raise GeohsiError(
                f"{len(paths)} files of labels do not match {len(sources)} sources. "
                "Name one file or glob for all sources, or one for each."
            )
        return [
            self._open_paths(source_paths, grid)
            for source_paths, grid in zip(distribute_paths(paths, sources), grids, strict=True)
        ]

    def _open_paths(self, paths: list[str], like: Image) -> "xr.DataArray":
        """Return the joined labels or values of `paths` on the grid of `like`."""
        options = asdict(self.features) | omit_unset(
            variable=self.label_variable, column=self.column, unlabelled=self.unlabelled
        )
        with rename_arguments(variable="label_variable"):  # --variable applies to the scene
            if self.values:  # one plot may be constant; `fit` checks all of them together
                return geohsi.open_values(
                    paths, like=like, quantity=self.quantity, check=False, **options
                )
            return geohsi.open_labels(
                paths, like=like, classes=self.classes, colors=self.colors, **options
            )
