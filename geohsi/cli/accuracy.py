"""`geohsi validation-sample`, `geohsi assess` and `geohsi band-importance`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import geohsi

from ..core.errors import GeohsiError
from .command import CommandResult
from .imagery import ImageryOptions, open_grid
from .label_options import LabelOptions
from .options import Device, Html, ModelPath, Seed, Sheet, Sources, omit_unset
from .outputs import Format, InputPaths, Output, OutputOptions, Overwrite

if TYPE_CHECKING:
    import xarray as xr


def sample_validation_points(
    map_path: Annotated[str, Argument(metavar="MAP", help="The class map to validate.")],
    output: OutputOptions,
    *,
    count: Annotated[int | None, Option(metavar="N", help="The number of points.")] = None,
    standard_error: Annotated[
        float | None,
        Option(metavar="X", help="Instead of --count: the target for the overall accuracy."),
    ] = None,
    expected_accuracy: Annotated[
        float | None,
        Option(metavar="X", help="The user's accuracy that you expect, for the sample's size."),
    ] = None,
    min_per_class: Annotated[
        int | None, Option(metavar="N", help="The minimum number of points in each class.")
    ] = None,
    html: Sheet = None,
    scene: Annotated[
        str | None, Option(metavar="SOURCE", help="With --html: the scene or series to show.")
    ] = None,
    seed: Seed = 0,
) -> CommandResult:
    """Draw a stratified random sample of a map, to label.

    The output is a GeoPackage. Fill in its column `label`, and pass it to `geohsi assess`, which
    weights the points by their strata.
    """
    if bool(html) != bool(scene):
        raise GeohsiError("Pass both --html and --scene, or neither.")
    target = output.check([Format.POINTS], [map_path, scene], html)
    image = ImageryOptions().open([scene]) if scene else None
    points = geohsi.sample_validation_points(
        map_path,
        count,
        standard_error=standard_error,
        min_per_class=min_per_class,
        seed=seed,
        **omit_unset(expected_accuracy=expected_accuracy),
    )
    target.write(points)
    if html and image is not None:
        geohsi.write_point_sheet(points, image, html, overwrite=output.overwrite)
    return target.report(f"Sampled {len(points)} points.", points=len(points))


def assess_maps(
    maps: Annotated[
        list[str],
        Argument(metavar="MAP", help="A map of classes or values, or several to assess together."),
    ],
    labels: LabelOptions,
    train: Annotated[
        list[str] | None,
        Option(
            metavar="FILE",
            help="The training labels, read as --labels is. The report then states how many test "
            "pixels have a training pixel inside their window.",
        ),
    ] = None,
    window: Annotated[
        int | None, Option(metavar="N", help="That window's width. By default, the model's.")
    ] = None,
    model_path: Annotated[
        str | None,
        Option("--model", metavar="FILE", help="The map's model, for its window and the report."),
    ] = None,
    areas: Annotated[
        bool,
        Option(
            "--areas",
            help="Weight all figures by class area, and estimate areas with 95 % intervals.",
        ),
    ] = False,
    html: Html = None,
    title: Annotated[
        str, Option(metavar="TEXT", help="With --html: the page's heading.")
    ] = "Accuracy report",
    scene: Annotated[
        str | None, Option(metavar="FILE", help="With --html: plot this scene and its spectra.")
    ] = None,
    uncertainty: Annotated[
        str | None, Option(metavar="FILE", help="With --html: plot this uncertainty.")
    ] = None,
    novelty: Annotated[
        str | None, Option(metavar="FILE", help="With --html: plot this novelty.")
    ] = None,
    overwrite: Overwrite = False,
) -> CommandResult:
    """Compare a map with independent labels or values."""
    plotted_paths = [scene, uncertainty, novelty]
    if html:
        inputs = InputPaths([*maps, *labels.paths, *(train or ()), model_path, *plotted_paths])
        Output.from_path(html, [Format.HTML], inputs, overwrite=overwrite)
    elif any(plotted_paths):
        raise GeohsiError("--scene, --uncertainty and --novelty apply only with --html.")
    model = geohsi.load_model(model_path) if model_path else None

    test_labels = labels.open_for_sources(maps, [open_grid(path) for path in maps])
    rasters = [_open_map(path, expects_values=bool(labels.values)) for path in maps]
    if model:  # a window that the map records takes precedence: it includes any smoothing
        default_attrs = {"window": model.window}
        rasters = [raster.assign_attrs(default_attrs | raster.attrs) for raster in rasters]
    train_labels = labels.open_for_sources(maps, rasters, train) if train else None
    report = geohsi.assess(rasters, test_labels, train=train_labels, window=window, areas=areas)
    if html:
        is_single_map = len(maps) == 1
        geohsi.write_report(
            report,
            html,
            map=rasters[0] if is_single_map else None,
            labels=test_labels[0] if is_single_map else None,
            uncertainty=_open_first_band(uncertainty),
            novelty=_open_first_band(novelty),
            scene=geohsi.open_scene(scene) if scene else None,
            model=model,
            title=title,
            colors=labels.colors,
            inputs={"Imagery": scene, "Model": model_path},
            overwrite=overwrite,
        )
    return CommandResult(str(report), report.to_dict())


def compute_band_importance(
    sources: Sources,
    model_path: ModelPath,
    labels: LabelOptions,
    *,
    group_count: Annotated[
        int, Option(metavar="N", help="The number of groups of bands, or of periods.")
    ] = 8,
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="Write a bar chart as .png, .svg or .pdf.")
    ] = None,
    overwrite: Overwrite = False,
    seed: Seed = 0,
    device: Device = None,
    imagery: ImageryOptions,
) -> CommandResult:
    """Print the accuracy lost without each input.

    The inputs are groups of bands, LiDAR layers and periods. Use labels that the model was not
    trained on.
    """
    inputs = InputPaths([*sources, model_path, *labels.paths, *imagery.list_input_paths()])
    target = plot and Output.from_path(plot, [Format.FIGURE], inputs, overwrite=overwrite)
    model = geohsi.load_model(model_path)
    image = imagery.open(sources, model)
    table = geohsi.compute_band_importance(
        model,
        image,
        labels.open_for_image(sources, image),
        group_count=group_count,
        seed=seed,
        device=device,
    )
    if target:
        from matplotlib.figure import Figure

        figure = Figure(layout="constrained")
        geohsi.plot_band_importance(table, ax=figure.subplots())
        target.write(figure)
    metric, baseline = table.attrs["metric"], table.attrs["baseline"]
    rows = table[["importance", "margin"]].rename_axis(None).to_string(float_format="{:.4f}".format)
    return CommandResult(
        f"With all inputs, the {metric} is {baseline:.4f}.\n\n{rows}",
        {"metric": metric, "baseline": baseline, "inputs": table.to_dict("index")},
    )


def _open_map(path: str, *, expects_values: bool) -> "xr.DataArray":
    """Open a map as the type that its file declares, so that `assess` can reject a mismatch."""
    from ..io.tiles import read_rasters

    raster, grid = read_rasters(path, None)[0], open_grid(path)
    if raster.quantity or (expects_values and not raster.class_codes):
        return geohsi.open_values(path, like=grid, check=False)
    return geohsi.open_labels(path, like=grid, unlabelled=None)  # 0 is a class unless it is nodata


def _open_first_band(path: str | None) -> "xr.DataArray | None":
    return geohsi.open_scene(path).spectra.isel(band=0) if path else None
