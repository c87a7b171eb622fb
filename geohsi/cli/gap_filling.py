"""`geohsi pretrain`, `geohsi reconstruct`, `geohsi validate` and `geohsi embed`."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

import geohsi

from .command import CommandResult
from .imagery import SeriesOptions
from .masks import MaskedPeriods, Screen, build_date_mask, build_mask
from .options import (
    Check,
    Device,
    Epochs,
    Indices,
    InferenceOptions,
    ModelPath,
    Seed,
    Sources,
    omit_unset,
    parse_names,
)
from .outputs import RASTER, RASTER_SET, Batch, Format, OutputOptions

if TYPE_CHECKING:
    import xarray as xr

PretrainedModelPath = Annotated[
    str | None,
    Option(
        "--model", metavar="FILE", help="From pretrain. Without one, bert pretrains on the series."
    ),
]


def pretrain_model(
    sources: Sources,
    output: OutputOptions,
    *,
    mask: MaskedPeriods = None,
    recipe: Annotated[
        Literal["fast", "reference"], Option(help="reference is the published training.")
    ] = "fast",
    epochs: Epochs = None,
    pixels: Annotated[int, Option(metavar="N", help="The size of the training sample.")] = 4096,
    seed: Seed = 0,
    device: Device = None,
    series: SeriesOptions,
) -> CommandResult:
    """Train SITS-BERT on a series, without labels.

    The model is for `geohsi reconstruct`, `geohsi embed` and `geohsi train --pretrained`.
    """
    target = output.check([Format.MODEL], [*sources, *series.list_input_paths()])
    cube = series.open(sources)
    model = cube.sits.pretrain(
        mask=build_date_mask(cube, mask),
        recipe=recipe,
        epochs=epochs,
        pixels=pixels,
        seed=seed,
        device=device,
    )
    target.write(model)
    return target.report(str(model), model=model.summary())


def reconstruct_series(
    sources: Sources,
    output: OutputOptions,
    *,
    model_path: PretrainedModelPath = None,
    mask: MaskedPeriods = None,
    screen: Screen = False,
    index: Indices = None,
    times: Annotated[
        Any,
        Option(parser=parse_names, metavar="DATES", help="Other dates: a step (7D) or a list."),
    ] = None,
    method: Annotated[
        Literal["auto", "bert", "whittaker", "linear"],
        Option(help="auto weights several estimators by their errors on this series."),
    ] = "auto",
    denoise: Annotated[bool, Option("--denoise", help="Smooth the clear values too.")] = False,
    same_day: Annotated[
        bool | None,
        Option(help="Under a cloud, regress on that date's clear pixels. On for auto and bert."),
    ] = None,
    quality: Annotated[
        bool,
        Option("--quality", help="Also write what was observed, and a 90 % interval for the rest."),
    ] = False,
    seed: Seed = 0,
    inference: InferenceOptions,
    series: SeriesOptions,
) -> CommandResult:
    """Fill the clouds and gaps of a series.

    The output is a Zarr store (.zarr), or a directory with a GeoTIFF for each date.
    """
    batch = Batch.plan(sources, series, output, RASTER_SET, [model_path])
    model = geohsi.load_model(model_path) if model_path else None

    def fill_gaps(cube: "xr.DataArray") -> Any:
        is_masked = build_mask(cube, mask, screen=screen, seed=seed)
        if index:  # after the screen, which needs the bands
            cube = cube.sits.compute_index(index)
        return cube.sits.reconstruct(
            model,
            mask=is_masked,
            times=times,
            method=method,
            denoise=denoise,
            same_day=same_day,
            quality=quality,
            seed=seed,
            **asdict(inference),
        )

    return batch.run(fill_gaps)


def validate_filling(
    sources: Sources,
    *,
    model_path: PretrainedModelPath = None,
    mask: Annotated[
        list[str] | None,
        Option(
            metavar="DATES",
            help="Hide this day, month or range, such as 2024-07/2024-08. Repeatable. By default "
            "two months, single days and half-cloudy days are hidden.",
        ),
    ] = None,
    method: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="By default linear, whittaker and auto. Repeatable."),
    ] = None,
    epochs: Epochs = None,
    check: Check = True,
    seed: Seed = 0,
    device: Device = None,
    series: SeriesOptions,
) -> CommandResult:
    """Print each filling method's error on hidden values."""
    model = geohsi.load_model(model_path) if model_path else None
    cube = series.open(sources)
    table = cube.sits.validate(
        model,
        mask=build_date_mask(cube, mask),
        epochs=epochs,
        check=check,
        seed=seed,
        device=device,
        **omit_unset(methods=method),
    )
    errors_by_mask = {name: table.loc[name].to_dict("index") for name in table.index.unique(0)}
    formatters = dict.fromkeys(("relative", "covered"), "{:.2f}".format)
    text = table.to_string(formatters=formatters, float_format="{:.4f}".format)
    return CommandResult(text, errors_by_mask)


def embed_series(
    sources: Sources,
    model_path: ModelPath,
    output: OutputOptions,
    inference: InferenceOptions,
    series: SeriesOptions,
) -> CommandResult:
    """Write SITS-BERT's 128 features for each pixel.

    The output is a GeoTIFF or a Zarr store (.zarr).
    """
    batch = Batch.plan(sources, series, output, RASTER, [model_path])
    model = geohsi.load_model(model_path)
    return batch.run(lambda cube: cube.sits.embed(model, **asdict(inference)))
