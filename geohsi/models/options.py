"""The options of a fit, and the network and recipe that they select."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, Self

from torch import nn

from ..core.errors import (
    Argument,
    GeohsiError,
    build_argument_error,
    check_integer,
    format_list,
    get_option,
)
from ..networks import recipes
from ..networks.encoder import SeriesEncoder
from ..networks.recipes import Recipe
from ..networks.registry import NetworkSpec, get_network_specs
from ..runtime.training import TrainingConfig, is_positive_number
from ..spectral.terrain import Surface
from .estimators import ESTIMATOR_SPEC, is_estimator
from .model import CUSTOM_NETWORK, Model, require_model
from .targets import ClassWeight

MAX_WINDOW = 255  # pixels

_CUSTOM_RECIPES = {
    "scene": {"fast": Recipe(), "reference": recipes.LISTNET_REFERENCE},
    "series": {"fast": recipes.SERIES_FAST},
}


@dataclass(frozen=True, kw_only=True)
class FitOptions(TrainingConfig):
    """The keyword arguments of `geohsi.fit`, which documents them."""

    network: Any = "auto"
    pretrained: Model | None = None
    recipe: str | None = None
    window: int | None = None
    components: int | Literal["auto"] | None = "auto"
    bands: Any = None
    layout: str | None = None
    surface: Surface = None
    check: bool = True
    class_weight: ClassWeight = None
    augment: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.components not in ("auto", None):
            check_integer("components", self.components)
        if self.augment not in (None, True, False):
            raise build_argument_error("augment", "True or False", self.augment)
        is_valid_mapping = isinstance(self.class_weight, Mapping) and all(
            map(is_positive_number, self.class_weight.values())
        )
        if self.class_weight not in (None, "balanced") and not is_valid_mapping:
            raise GeohsiError(
                Argument("class_weight", subject=True),
                " must be 'balanced' or a mapping from classes to positive weights, such as ",
                Argument("class_weight", {"water": 3}),
                f", not {self.class_weight!r}.",
            )

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        """Build the options from a caller's ``**options``, naming any that do not exist."""
        names = [field.name for field in fields(cls)]
        if unknown := keywords.keys() - set(names):
            raise GeohsiError(
                f"fit has no argument {format_list(unknown)}. It has {format_list(names, 20)}."
            )
        return cls(**keywords)


@dataclass(frozen=True)
class FitPlan:
    """Checked options, with the network and the recipe that they select.

    Attributes
    ----------
    options
        The user's options.
    spec
        The network. For the user's module or estimator, ``spec.build`` returns that object.
    recipe_name
        A key of ``spec.recipes``.
    encoder
        The pretrained SITS-BERT that the network starts from, if any.
    """

    options: FitOptions
    spec: NetworkSpec
    recipe_name: str
    encoder: SeriesEncoder | None = None

    @classmethod
    def from_options(cls, options: FitOptions, modality: str) -> Self:
        """Select the network for data of that modality, and reject options that do not apply."""
        encoder, recipe_name = None, options.recipe or "fast"
        if options.pretrained is not None:
            spec, encoder = _select_pretrained_network(options, modality)
            if options.recipe is None and options.pretrained.recipe in spec.recipes:
                recipe_name = str(options.pretrained.recipe)
        else:
            spec = _select_network(options.network, options.window, modality)
            if (spec.name, modality, recipe_name.lower()) == ("auto", "scene", "reference"):
                spec = _select_network("listnet", options.window, modality)
        get_option("recipe", recipe_name, spec.recipes)
        _reject_inapplicable_options(options, spec)
        return cls(options, spec, recipe_name.lower(), encoder)

    @property
    def recipe(self) -> Recipe:
        """The selected recipe."""
        return self.spec.recipes[self.recipe_name]

    @property
    def title(self) -> str:
        """The display name of the model, for reports."""
        if self.encoder is not None and self.spec.method == "estimator":
            return f"{self.spec.title} on the features of SITS-BERT"
        return self.spec.title


def check_window(window: object) -> int:
    """Return `window` as an int, or raise an error if it is even or exceeds `MAX_WINDOW`."""
    width = check_integer("window", window, odd=True)
    if width > MAX_WINDOW:
        raise build_argument_error("window", f"at most {MAX_WINDOW} pixels", width)
    return width


def find_encoder(model: Model) -> SeriesEncoder | None:
    """Return the SITS-BERT in a model, if it has one."""
    encoder = getattr(model.module, "encoder", model.module)
    return encoder if isinstance(encoder, SeriesEncoder) else None


def _select_network(network: Any, window: int | None, modality: Any) -> NetworkSpec:
    specs = {name: spec for name, spec in get_network_specs(modality).items() if spec.recipes}
    title = type(network).__name__
    if isinstance(network, str):
        spec = get_option("network", network, specs)
    elif is_estimator(network):
        spec = replace(
            ESTIMATOR_SPEC, name="", title=title, build=lambda _: network, modality=modality
        )
    elif isinstance(network, nn.Module):
        if not any(parameter.requires_grad for parameter in network.parameters()):
            raise GeohsiError("The network has no trainable parameters.")
        window = 1 if modality == "series" else window or getattr(network, "window", None)
        if window is None:
            raise GeohsiError(
                "Pass ", Argument("window"), " with the width of your network's windows."
            )
        recipes_by_name = _CUSTOM_RECIPES[modality]
        spec = NetworkSpec(
            CUSTOM_NETWORK, title, lambda *_: network, window, recipes_by_name, modality
        )
    else:
        expected = "an instance of torch.nn.Module or a scikit-learn estimator"
        raise build_argument_error(
            "network", f"{format_list(map(repr, specs))}, {expected}", network
        )

    if window is not None and (spec.method == "estimator" or spec.name == CUSTOM_NETWORK):
        return replace(spec, window=check_window(window))
    if window not in (None, spec.window):
        argument = Argument("window", window)
        raise GeohsiError(f"{spec.name} has a fixed window size, so ", argument, " does not apply.")
    return spec


def _select_pretrained_network(
    options: FitOptions, modality: str
) -> tuple[NetworkSpec, SeriesEncoder | None]:
    """Return the pretrained model's own network, or one that takes its encoder's features."""
    model = require_model(options.pretrained, modality)
    encoder = find_encoder(model)
    if encoder is not None and (options.network != "auto" or model.target is None):
        spec = _select_network(
            "bert" if options.network == "auto" else options.network, None, modality
        )
        if spec.takes_tokens or spec.method == "estimator":
            return replace(spec, takes_tokens=True), encoder
        raise GeohsiError(
            f"{spec.title} has no SITS-BERT, so ", Argument("pretrained"), " does not apply."
        )

    network = model.estimator if model.estimator is not None else model.name or model.network
    if isinstance(network, str) and not get_network_specs(modality)[network].recipes:
        network, encoder = "auto", None
    fixed_values = {
        "network": ("auto", network),
        "window": (None, model.window),
        "components": ("auto", model.preprocessor.summarize().get("channels")),
        "bands": (None,),
        "layout": (None, getattr(model.module, "layout", None)),
        "surface": (None,),
    }
    for name, allowed in fixed_values.items():
        value = getattr(options, name)
        is_same_class = isinstance(value, nn.Module) and type(value) is type(network)
        if not is_same_class and not any(type(value) is type(v) and value == v for v in allowed):
            raise GeohsiError("The pretrained model determines ", Argument(name), ", so omit it.")
    spec = _select_network(network, None if isinstance(network, str) else model.window, modality)
    return replace(spec, takes_tokens=encoder is not None), encoder


def _reject_inapplicable_options(options: FitOptions, spec: NetworkSpec) -> None:
    if options.layout is not None and spec.name != CUSTOM_NETWORK:
        raise GeohsiError(Argument("layout"), " applies only to a custom torch.nn.Module.")
    if spec.modality == "series":
        for name, default in (("window", None), ("components", "auto"), ("surface", None)):
            if getattr(options, name) != default:
                raise GeohsiError(Argument(name), " applies only to scenes.")
    if spec.method in ("closed_form", "estimator"):
        for name in ("learning_rate", "batch_size", "augment"):
            if getattr(options, name):
                raise GeohsiError(
                    f"{spec.title} is not trained by gradient descent, so ",
                    Argument(name),
                    " does not apply.",
                )
