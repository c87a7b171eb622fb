"""`geohsi train` and `geohsi cross-validate`."""

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

import geohsi

from ..core.errors import GeohsiError, rename_arguments
from .command import CommandResult
from .imagery import Image, ImageryOptions, get_accessor
from .label_options import LabelOptions
from .options import (
    Check,
    Device,
    Epochs,
    Html,
    LabelledSources,
    Seed,
    Surface,
    list_given_flags,
    parse_class_weights,
    parse_component_count,
    parse_fraction_or_count,
    parse_numbers_or_path,
)
from .outputs import Format, OutputOptions

if TYPE_CHECKING:
    import xarray as xr

    from ..models.model import Model

# Above this size, the report omits the map rather than computing all of it for one plot.
_MAX_REPORT_MAP_PIXELS = 2**24


@dataclass(frozen=True)
class TrainingOptions:
    """The arguments of `geohsi.fit`."""

    network: Annotated[
        str,
        Option(
            metavar="NAME",
            help="auto, discriminant, forest or svm; for scenes also listnet, cnn3d, hybridsn or "
            "ssrn; for series also bert.",
        ),
    ] = "auto"
    pretrained: Annotated[str | None, Option(metavar="FILE", help="A model to fine-tune.")] = None
    recipe: Annotated[
        Literal["fast", "reference"] | None,
        Option(help="reference is the published training of listnet or cnn3d."),
    ] = None
    window: Annotated[
        int | None, Option(metavar="N", help="Scenes: the window width of a forest or an svm.")
    ] = None
    components: Annotated[
        Any,
        Option(
            parser=parse_component_count,
            metavar="N",
            help="Scenes: the number of spectral components, or all for the bands themselves.",
        ),
    ] = "auto"
    shared_bands: Annotated[
        Any,
        Option(
            parser=parse_numbers_or_path,
            metavar="SOURCE",
            help="Use only the bands that this other scene or series has too, so that the model "
            "applies to it. For scenes, a list of wavelengths in nm is also accepted.",
        ),
    ] = None
    surface: Surface = None
    check: Check = True
    class_weight: Annotated[
        Any,
        Option(
            parser=parse_class_weights, metavar="WEIGHTS", help="balanced, or water=3,road=0.5."
        ),
    ] = None
    epochs: Epochs = None
    learning_rate: Annotated[float | None, Option(metavar="X", help="The peak rate.")] = None
    batch_size: Annotated[int | None, Option(metavar="N", help="Samples in a step.")] = None
    augment: Annotated[
        bool | None, Option(help="Perturb the training inputs. By default, the recipe's choice.")
    ] = None
    seed: Seed = 0
    device: Device = None

    def list_input_paths(self) -> list[str | None]:
        """Return the files that these options name."""
        return [self.pretrained, self.shared_bands if isinstance(self.shared_bands, str) else None]

    def load_pretrained(self) -> "Model | None":
        """Return the model of --pretrained, if it is given."""
        return geohsi.load_model(self.pretrained) if self.pretrained else None

    def build_arguments(self, image: Image, pretrained: "Model | None") -> dict[str, Any]:
        """Return the keyword arguments of `geohsi.fit`, for sources of the same kind as `image`."""
        arguments = asdict(self) | {"pretrained": pretrained}
        if self.components == "all":
            arguments["components"] = None
        bands = arguments.pop("shared_bands")
        if isinstance(bands, str):
            bands = geohsi.open_series(bands) if "time" in image.dims else geohsi.open_scene(bands)
        return arguments | {"bands": bands}


@dataclass(frozen=True)
class SplitOptions:
    """The arguments of `geohsi.split_labels`."""

    train: Annotated[
        Any,
        Option(
            parser=parse_fraction_or_count,
            metavar="FRACTION",
            help="Train on this fraction of the labels, or this many pixels of each class, and "
            "report the accuracy on the rest. Of several sources, whole ones are held out.",
        ),
    ] = None
    method: Annotated[
        Literal["blocks", "random"],
        Option(help="With --train: hold out blocks, or single pixels, which is optimistic."),
    ] = "blocks"
    block: Annotated[
        int | None, Option(metavar="N", help="With --train: the width of a block in pixels.")
    ] = None
    buffer: Annotated[
        int, Option(metavar="N", help="With --train: test only this far from any training pixel.")
    ] = 15


def train_model(
    sources: LabelledSources,
    output: OutputOptions,
    labels: LabelOptions,
    split: SplitOptions,
    *,
    html: Html = None,
    training: TrainingOptions,
    imagery: ImageryOptions,
) -> CommandResult:
    """Train a model of classes or values on scenes or series.

    The model is one safetensors file, for `geohsi classify` or `geohsi predict`.
    """
    if split.train is None and (html or list_given_flags(split)):
        flag = "--html" if html else list_given_flags(split)[0]
        raise GeohsiError(f"{flag} needs held-out labels. Pass --train, such as --train 0.7.")
    inputs = [*sources, *labels.paths, *imagery.list_input_paths(), *training.list_input_paths()]
    target = output.check([Format.MODEL], inputs, html)

    pretrained = training.load_pretrained()
    images, train_labels = labels.open_with_imagery(sources, imagery, pretrained)
    arguments = training.build_arguments(images[0], pretrained)
    if split.train is not None:
        train_labels, test_labels = geohsi.split_labels(
            train_labels, seed=training.seed, **asdict(split)
        )
    with rename_arguments(bands="shared_bands"):
        model = geohsi.fit(list(zip(images, train_labels, strict=True)), **arguments)
    target.write(model)
    result = target.report(str(model), model=model.summary())
    if split.train is None:
        return result

    maps = []
    for accessor in map(get_accessor, images):
        apply_model = accessor.predict if labels.values else accessor.classify
        maps.append(apply_model(model, check=training.check, device=training.device))
    assessment = geohsi.assess(maps, test_labels, train=train_labels)
    if html:
        geohsi.write_report(
            assessment,
            html,
            model=model,
            inputs={"Imagery": images},
            overwrite=output.overwrite,
            **_select_report_plots(images, train_labels, maps),
        )
    return CommandResult(
        f"{result.text}\n\nOn the labels that were held out:\n{assessment}",
        result.data | {"assessment": assessment.to_dict()},
    )


def cross_validate_model(
    sources: LabelledSources,
    labels: LabelOptions,
    *,
    folds: Annotated[int, Option(metavar="N", help="The number of folds.")] = 5,
    block: Annotated[
        int | None, Option(metavar="N", help="The width in pixels of the blocks that stay whole.")
    ] = None,
    buffer: Annotated[
        int | None, Option(metavar="N", help="Train only this far from any test pixel.")
    ] = None,
    training: TrainingOptions,
    imagery: ImageryOptions,
) -> CommandResult:
    """Score a model beside a simple baseline, on few labels.

    The baseline is a random forest, or for values partial least squares. Of several sources, whole
    ones are held out.
    """
    pretrained = training.load_pretrained()
    images, label_arrays = labels.open_with_imagery(sources, imagery, pretrained)
    arguments = training.build_arguments(images[0], pretrained)
    pairs = list(zip(images, label_arrays, strict=True))
    with rename_arguments(bands="shared_bands"):
        result = geohsi.cross_validate(pairs, folds=folds, block=block, buffer=buffer, **arguments)
    return CommandResult(str(result), result.to_dict())


def _select_report_plots(
    images: list[Image], labels: list["xr.DataArray"], maps: list["xr.DataArray"]
) -> dict[str, Any]:
    """Return the rasters for `write_report`, which plots a single source only."""
    if len(images) > 1:
        return {}
    is_small = maps[0].size <= _MAX_REPORT_MAP_PIXELS
    return {"scene": images[0], "labels": labels[0], "map": maps[0] if is_small else None}
