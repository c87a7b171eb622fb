"""`geohsi classify`, `geohsi predict` and `geohsi check-device`."""

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

import geohsi

from .command import CommandResult
from .imagery import Image, ImageryOptions, get_accessor
from .options import Colors, Device, InferenceOptions, MaxNovelty, ModelPath, PixelMask, Sources
from .outputs import MAP, RASTER, RASTER_SET, Batch, OutputOptions

if TYPE_CHECKING:
    import xarray as xr

    from ..models.model import Model

_SMOOTHING_WIDTH = 7  # the default of `geohsi.smooth`

Novelty = Annotated[
    bool, Option("--novelty", help="Also write how unlike the training labels each pixel is.")
]


@dataclass(frozen=True)
class PredictionOptions(InferenceOptions):
    """The arguments that `classify` and `predict` share."""

    max_novelty: MaxNovelty = None
    mask: PixelMask = None


def classify_sources(
    sources: Sources,
    model_path: ModelPath,
    output: OutputOptions,
    *,
    smooth: Annotated[
        bool, Option("--smooth", help="Smooth the probabilities with an edge-preserving filter.")
    ] = False,
    min_size: Annotated[
        int, Option(min=1, metavar="N", help="Merge patches of fewer pixels into their neighbours.")
    ] = 1,
    colors: Colors = None,
    probabilities: Annotated[
        bool, Option("--probabilities", help="Also write each class's probability.")
    ] = False,
    uncertainty: Annotated[
        bool, Option("--uncertainty", help="Also write the uncertainty, from 0 (certain) to 1.")
    ] = False,
    method: Annotated[
        Literal["entropy", "margin"], Option(help="The measure of uncertainty.")
    ] = "entropy",
    novelty: Novelty = False,
    prediction: PredictionOptions,
    imagery: ImageryOptions,
) -> CommandResult:
    """Map the class of every pixel of a scene or series.

    The output is a GeoTIFF, a Zarr store (.zarr) or polygons (.gpkg). With --probabilities,
    --uncertainty or --novelty it is a store, or a directory with a GeoTIFF for each. With {name} in
    its path, each source gets an output of its own.
    """
    formats = RASTER_SET if probabilities or uncertainty or novelty else MAP
    batch = Batch.plan(sources, imagery, output, formats, [model_path, prediction.mask])
    model = geohsi.load_model(model_path)
    arguments = asdict(prediction) | {"smooth": _SMOOTHING_WIDTH if smooth else 1}

    def compute_layers(image: Image) -> Any:
        accessor, layers = get_accessor(image), {}
        if probabilities or uncertainty:
            scores = _set_colors(accessor.probabilities(model, **arguments), colors)
            classes = geohsi.most_likely(scores)
            if probabilities:
                layers["probabilities"] = scores
            if uncertainty:
                layers["uncertainty"] = geohsi.uncertainty(scores, method=method)
        else:
            classes = accessor.classify(model, **arguments)
            if colors:
                classes = geohsi.with_legend(classes, colors=colors)
        if min_size > 1:
            classes = geohsi.sieve(classes, min_size)
        if novelty:
            layers["novelty"] = _compute_novelty(image, model, prediction)
        return classes.to_dataset(name="classes").assign(layers) if layers else classes

    return batch.run(compute_layers, model)


def predict_values(
    sources: Sources,
    model_path: ModelPath,
    output: OutputOptions,
    *,
    interval: Annotated[
        bool, Option("--interval", help="Also write the bounds of a 90 % prediction interval.")
    ] = False,
    novelty: Novelty = False,
    prediction: PredictionOptions,
    imagery: ImageryOptions,
) -> CommandResult:
    """Map a quantity, with a model trained on --values.

    The output is a GeoTIFF or a Zarr store (.zarr). With --interval or --novelty it is a store, or
    a directory with a GeoTIFF for each. With {name} in its path, each source gets an output of its
    own.
    """
    formats = RASTER_SET if interval or novelty else RASTER
    batch = Batch.plan(sources, imagery, output, formats, [model_path, prediction.mask])
    model = geohsi.load_model(model_path)

    def compute_layers(image: Image) -> Any:
        result = get_accessor(image).predict(model, interval=interval, **asdict(prediction))
        if not novelty:
            return result
        layers = result if interval else result.to_dataset(name="prediction")
        return layers.assign(novelty=_compute_novelty(image, model, prediction))

    return batch.run(compute_layers, model)


def check_device(device: Device = None) -> CommandResult:
    """Check and time the whole job on a GPU.

    The exit status is 1 if the device's results differ from the CPU's.
    """
    from ..datasets import device_check

    result = device_check.check_device(device)
    data = {"is_consistent": result.is_consistent, "report": str(result)}
    return CommandResult(str(result), data, exit_status=0 if result.is_consistent else 1)


def _compute_novelty(image: Image, model: "Model", options: PredictionOptions) -> "xr.DataArray":
    # The prediction has already checked the imagery against the model.
    return get_accessor(image).compute_novelty(model, check=False, device=options.device)


def _set_colors(probabilities: "xr.DataArray", colors: Any) -> "xr.DataArray":
    from ..core.legend import Legend

    legend = Legend.from_coords(probabilities).with_colors(colors)
    return probabilities.assign_coords(legend.to_coords())
