"""`geohsi composite`, `geohsi phenology` and `geohsi changes`."""

from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

from .command import CommandResult
from .imagery import SeriesOptions
from .masks import MaskedPeriods, Screen, build_date_mask, build_mask
from .options import Indices, Seed, Sources
from .outputs import RASTER_SET, Batch, OutputOptions

if TYPE_CHECKING:
    import xarray as xr


def compute_composite(
    sources: Sources,
    output: OutputOptions,
    *,
    period: Annotated[
        str, Option(metavar="FREQUENCY", help="A pandas frequency, such as MS, QS-DEC, YS or 16D.")
    ],
    method: Annotated[
        Literal["median", "medoid", "greenest"],
        Option(help="medoid and greenest keep the whole spectrum of one date."),
    ] = "median",
    index: Annotated[
        str | None, Option(metavar="NAME", help="What greenest maximises. By default NDVI.")
    ] = None,
    count: Annotated[bool, Option("--count", help="Also write the number of clear dates.")] = False,
    mask: MaskedPeriods = None,
    screen: Screen = False,
    seed: Seed = 0,
    series: SeriesOptions,
) -> CommandResult:
    """Make one cloud-free image for each period.

    The output is a Zarr store (.zarr), or a directory with a GeoTIFF for each period.
    """

    def compute(cube: "xr.DataArray") -> Any:
        is_masked = build_mask(cube, mask, screen=screen, seed=seed)
        return cube.sits.compute_composite(period, method, index=index, mask=is_masked, count=count)

    return Batch.plan(sources, series, output, RASTER_SET).run(compute)


def extract_phenology(
    sources: Sources,
    output: OutputOptions,
    *,
    index: Annotated[
        str | None, Option(metavar="NAME", help="A vegetation index or a band. By default EVI2.")
    ] = None,
    threshold: Annotated[
        float,
        Option(metavar="X", help="The fraction of the amplitude that starts and ends a season."),
    ] = 0.5,
    min_amplitude: Annotated[
        float | None,
        Option(metavar="X", help="The smallest rise and fall of the index that is a season."),
    ] = None,
    max_gap_days: Annotated[
        int, Option(metavar="N", help="Flag a date that lies in a longer gap.")
    ] = 32,
    max_season_count: Annotated[
        int, Option(metavar="N", help="The maximum number of seasons in a year.")
    ] = 3,
    mask: MaskedPeriods = None,
    series: SeriesOptions,
) -> CommandResult:
    """Map the start, peak and end of each growing season.

    Pass the series as observed, not a filled one. The output is a Zarr store (.zarr), or a
    directory with a GeoTIFF for each variable, whose bands are the years and seasons.
    """

    def compute(cube: "xr.DataArray") -> "xr.Dataset":
        return cube.sits.extract_phenology(
            index,
            threshold=threshold,
            min_amplitude=min_amplitude,
            max_gap_days=max_gap_days,
            max_season_count=max_season_count,
            mask=build_date_mask(cube, mask),
        )

    return Batch.plan(sources, series, output, RASTER_SET).run(compute)


def detect_changes(
    sources: Sources,
    output: OutputOptions,
    *,
    index: Indices = None,
    since: Annotated[
        str | None,
        Option(metavar="DATE", help="Monitor the dates from this one on, such as 2024-06-01."),
    ] = None,
    threshold: Annotated[
        float, Option(metavar="X", help="The score from which a shift is a change.")
    ] = 3.0,
    min_duration: Annotated[
        int, Option(metavar="DAYS", help="How long a change must last, or take to be confirmed.")
    ] = 90,
    mask: MaskedPeriods = None,
    series: SeriesOptions,
) -> CommandResult:
    """Map the date and size of lasting changes.

    Pass the series as observed, not a filled one. The output is a Zarr store (.zarr), or a
    directory with a GeoTIFF for each variable.
    """

    def compute(cube: "xr.DataArray") -> "xr.Dataset":
        return cube.sits.detect_changes(
            index,
            since=since,
            threshold=threshold,
            min_duration=min_duration,
            mask=build_date_mask(cube, mask),
        )

    return Batch.plan(sources, series, output, RASTER_SET).run(compute)
