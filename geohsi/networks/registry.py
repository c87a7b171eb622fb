"""The networks that `network=` and model files refer to by name."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from . import recipes
from .blend import Blend
from .cnn3d import CNN3D
from .discriminant import Discriminant, SeriesDiscriminant
from .encoder import SeriesBlend, SeriesEncoder
from .hybridsn import HybridSN
from .listnet import LiSTNet
from .recipes import Recipe
from .ssrn import SSRN
from .student import SceneStudent, SeriesStudent

Modality = Literal["scene", "series"]
FitMethod = Literal["gradient_descent", "closed_form", "distillation", "estimator"]


@dataclass(frozen=True)
class NetworkSpec:
    """All that geohsi needs to know to train, store and load a network.

    Attributes
    ----------
    name
        The lower-case value of ``network=``.
    title
        The name in reports.
    build
        Returns a new `torch.nn.Module`. For scenes its arguments are the number of outputs, of
        spectral channels and, if there are any, of LiDAR layers. For series they are the number
        of outputs, of time steps and of bands.
    window
        The width in pixels of the windows that a network of scenes takes.
    recipes
        The training recipes, by the value of ``recipe=``. A network without any only loads.
    modality
        ``"scene"`` or ``"series"``.
    method
        How the network is fitted.
    takes_tokens
        For series: whether it takes the clear dates as they are, instead of fixed time steps.
    """

    name: str
    title: str
    build: Callable[..., Any]
    window: int = 1
    recipes: Mapping[str, Recipe] = field(default_factory=lambda: {"fast": Recipe()})
    modality: Modality = "scene"
    method: FitMethod = "gradient_descent"
    takes_tokens: bool = False

    @property
    def is_ensemble(self) -> bool:
        """Whether it is fitted from cross-validated members."""
        return self.method in ("closed_form", "distillation")


_SPECS: dict[str, dict[str, NetworkSpec]] = {"scene": {}, "series": {}}


def register_network(spec: NetworkSpec) -> None:
    """Make a network available to `geohsi.fit` and `geohsi.load_model` under ``spec.name``.

    Parameters
    ----------
    spec
        The description of the network. It replaces any of the same name and modality.
    """
    _SPECS[spec.modality][spec.name.lower()] = spec


def get_network_specs(modality: str) -> Mapping[str, NetworkSpec]:
    """Return the registered networks of a modality, by name."""
    return _SPECS[modality]


def _build_listnet(n_classes: int, n_bands: int, n_lidar: int = 0) -> LiSTNet:
    return LiSTNet(n_classes, n_bands, n_lidar)


_ENSEMBLE = {"fast": recipes.ENSEMBLE}
_LISTNET = {"fast": recipes.LISTNET_FAST, "reference": recipes.LISTNET_REFERENCE}
_BERT = {"fast": recipes.SERIES_FAST}
_CNN3D = {"fast": recipes.CNN3D_FAST, "reference": recipes.CNN3D_REFERENCE}

for _spec in (
    NetworkSpec("auto", "Distilled ensemble", SceneStudent, 31, _ENSEMBLE, method="distillation"),
    NetworkSpec("discriminant", "Discriminant", Discriminant, 31, _ENSEMBLE, method="closed_form"),
    NetworkSpec("listnet", "LiSTNet", _build_listnet, LiSTNet.window, _LISTNET),
    NetworkSpec("cnn3d", "CNN3D", CNN3D, CNN3D.window, _CNN3D),
    NetworkSpec("hybridsn", "HybridSN", HybridSN, HybridSN.window, {"fast": recipes.HYBRIDSN_FAST}),
    NetworkSpec("ssrn", "SSRN", SSRN, SSRN.window, {"fast": recipes.SSRN_FAST}),
    NetworkSpec("blend", "Discriminant and LiSTNet", Blend, recipes={}),
    NetworkSpec(
        "auto", "Distilled ensemble", SeriesStudent, 1, _ENSEMBLE, "series", "distillation"
    ),
    NetworkSpec(
        "discriminant", "Discriminant", SeriesDiscriminant, 1, _ENSEMBLE, "series", "closed_form"
    ),
    NetworkSpec("bert", "SITS-BERT", SeriesEncoder, 1, _BERT, "series", takes_tokens=True),
    NetworkSpec("blend", "Discriminant and SITS-BERT", SeriesBlend, 1, {}, "series"),
):
    register_network(_spec)
