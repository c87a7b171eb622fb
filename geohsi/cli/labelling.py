"""`geohsi cluster`, `geohsi suggest` and `geohsi label-errors`."""

from typing import Annotated, Literal

from typer import Option

import geohsi

from .command import CommandResult
from .imagery import ImageryOptions, get_accessor
from .label_options import LabelOptions
from .options import Check, Device, PixelMask, Seed, Sheet, Sources
from .outputs import MAP, Batch, Format, OutputOptions

_PRINTED_ROW_COUNT = 10
_SHEET_POINT_COUNT = 50


def cluster_pixels(
    sources: Sources,
    output: OutputOptions,
    *,
    cluster_count: Annotated[int, Option(metavar="N", help="The number of clusters.")],
    mask: PixelMask = None,
    seed: Seed = 0,
    imagery: ImageryOptions,
) -> CommandResult:
    """Map clusters of similar pixels, without labels.

    The output is a GeoTIFF, a Zarr store (.zarr) or polygons (.gpkg).
    """
    batch = Batch.plan(sources, imagery, output, MAP, [mask])
    return batch.run(
        lambda image: get_accessor(image).cluster_pixels(cluster_count, mask=mask, seed=seed)
    )


def suggest_labels(
    sources: Sources,
    output: OutputOptions,
    *,
    count: Annotated[int, Option(metavar="N", help="The number of points.")],
    model_path: Annotated[
        str | None, Option("--model", metavar="FILE", help="A model of the labels so far.")
    ] = None,
    html: Sheet = None,
    candidates: Annotated[
        str | None,
        Option(metavar="FILE", help="Select only in these polygons, or where a raster is not 0."),
    ] = None,
    seed: Seed = 0,
    check: Check = True,
    device: Device = None,
    imagery: ImageryOptions,
) -> CommandResult:
    """Select the points to label next.

    The output is a GeoPackage. Fill in its column `label`, and pass it to `geohsi train`.
    """
    inputs = [*sources, model_path, candidates, *imagery.list_input_paths()]
    target = output.check([Format.POINTS], inputs, html)
    model = geohsi.load_model(model_path) if model_path else None
    image = imagery.open(sources, model)
    points = get_accessor(image).suggest_labels(
        count, model=model, candidates=candidates, seed=seed, check=check, device=device
    )
    target.write(points)
    if html:
        geohsi.write_point_sheet(points, image, html, overwrite=output.overwrite)
    return target.report(points=len(points))


def find_label_errors(
    sources: Sources,
    output: OutputOptions,
    labels: LabelOptions,
    *,
    by: Annotated[
        Literal["pixel", "polygon"], Option(help="Rank each labelled pixel, or whole polygons.")
    ] = "pixel",
    html: Sheet = None,
    seed: Seed = 0,
    device: Device = None,
    imagery: ImageryOptions,
) -> CommandResult:
    """Rank labels by how likely they are to be wrong.

    The output is a GeoPackage with a point for each. The first 10 are printed, and --html shows the
    first 50.
    """
    inputs = [*sources, *labels.paths, *imagery.list_input_paths()]
    target = output.check([Format.POINTS], inputs, html)
    image = imagery.open(sources)
    points = geohsi.find_label_errors(
        image, labels.open_for_image(sources, image), by=by, seed=seed, device=device
    )
    target.write(points)
    if html:
        suspects, title = points.head(_SHEET_POINT_COUNT), "Labels to check"
        geohsi.write_point_sheet(suspects, image, html, title=title, overwrite=output.overwrite)
    first_rows = points.head(_PRINTED_ROW_COUNT).drop(columns=points.geometry.name)
    return target.report(
        first_rows.to_string(index=False, float_format="{:.2f}".format),
        points=len(points),
        most_suspect=first_rows.to_dict("records"),
    )
