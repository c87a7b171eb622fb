"""`geohsi index`, `geohsi match` and `geohsi unmix`."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

import geohsi

from ..core.errors import rename_arguments
from .command import CommandResult
from .imagery import Image, ImageryOptions, SceneOptions, get_accessor
from .options import Decimal, Encoding, Seed, Sources, parse_list, parse_names, parse_number_mapping
from .outputs import RASTER, RASTER_SET, Batch, OutputOptions

if TYPE_CHECKING:
    import xarray as xr

LibraryCheck = Annotated[bool, Option(help="Reject a library on another scale than the scene's.")]


@dataclass(frozen=True)
class LibraryOptions:
    """The arguments of `open_library`."""

    library: Annotated[str, Option(metavar="FILE", help="An ENVI spectral library or a CSV.")]
    column: Annotated[
        str | None, Option(metavar="NAME", help="The library's attribute that holds the classes.")
    ] = None
    library_scale: Annotated[
        float | None,
        Option(metavar="X", help="A factor on the library's values, such as 0.01 for per cent."),
    ] = None
    decimal: Decimal = None
    encoding: Encoding = "utf-8-sig"

    def open(self) -> "xr.DataArray":
        """Return the library's spectra."""
        with rename_arguments(scale="library_scale"):
            return geohsi.open_library(
                self.library,
                column=self.column,
                scale=self.library_scale,
                decimal=self.decimal,
                encoding=self.encoding,
            )


def compute_index(
    sources: Sources,
    output: OutputOptions,
    *,
    index: Annotated[
        Any, Option(parser=parse_names, metavar="LIST", help="The indices, such as NDVI,NBR.")
    ],
    index_bands: Annotated[
        Any,
        Option(
            parser=parse_list,
            metavar="LIST",
            help="The bands that cannot be found by name or wavelength: red=3,nir=4.",
        ),
    ] = None,
    constants: Annotated[
        Any,
        Option(parser=parse_number_mapping, metavar="LIST", help="Of the formula, such as L=0.25."),
    ] = None,
    imagery: ImageryOptions,
) -> CommandResult:
    """Compute spectral indices of a scene or series.

    The output is a Zarr store (.zarr), or a GeoTIFF for a scene and a directory with a GeoTIFF for
    each date for a series.
    """

    def compute(image: Image) -> Any:
        with rename_arguments(name="index", bands="index_bands"):
            return get_accessor(image).compute_index(index, bands=index_bands, constants=constants)

    kind = imagery.resolve_kind(sources)
    formats = RASTER if kind == "scene" else RASTER_SET
    return Batch.plan(sources, replace(imagery, kind=kind), output, formats).run(compute)


def match_spectra(
    sources: Sources,
    output: OutputOptions,
    library: LibraryOptions,
    *,
    max_angle: Annotated[
        float | None,
        Option(metavar="RADIANS", help="Leave pixels beyond this angle unmatched."),
    ] = None,
    check: LibraryCheck = True,
    scene: SceneOptions,
) -> CommandResult:
    """Map the nearest class of a spectral library.

    The output is a Zarr store (.zarr), or a directory with label.tif and angle.tif.
    """
    batch = Batch.plan(sources, scene, output, RASTER_SET, [library.library])
    spectra = library.open()

    def compute(image: Image) -> "xr.Dataset":
        with rename_arguments(scale="library_scale"):
            return image.hsi.match_spectra(spectra, max_angle=max_angle, check=check)

    return batch.run(compute)


def unmix_spectra(
    sources: Sources,
    output: OutputOptions,
    library: LibraryOptions,
    *,
    method: Annotated[
        Literal["auto", "nnls", "regression"],
        Option(help="auto takes the one with the lower error on held-out mixtures."),
    ] = "auto",
    check: LibraryCheck = True,
    seed: Seed = 0,
    scene: SceneOptions,
) -> CommandResult:
    """Map the fractions of a spectral library's classes.

    The output is a Zarr store (.zarr), or a directory with fraction.tif and rmse.tif.
    """
    batch = Batch.plan(sources, scene, output, RASTER_SET, [library.library])
    spectra = library.open()

    def compute(image: Image) -> "xr.Dataset":
        with rename_arguments(scale="library_scale"):
            return image.hsi.unmix_spectra(spectra, method=method, check=check, seed=seed)

    return batch.run(compute)
