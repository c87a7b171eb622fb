"""A trained model, for scenes or for series."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from html import escape
from typing import Any, ClassVar, Protocol, Self

import numpy as np
from torch import Tensor, nn

from ..core.atomic import PathLike
from ..core.errors import GeohsiError, format_heading, format_list
from ..core.legend import Legend
from ..core.provenance import Provenance
from ..networks import WindowAdapter, describe_evaluation
from ..networks.discriminant import MemberMixture
from ..networks.recipes import Recipe
from ..networks.registry import NetworkSpec, get_network_specs
from ..networks.student import NoveltyDetector
from .estimators import serialize_estimator
from .held_out import HeldOut
from .model_file import ModelRecord, export_weights
from .targets import Classes, Quantity, Target
from .training_set import TrainingSet

CUSTOM_NETWORK = "custom"  # the name of any module that is not registered
DETECTOR_PREFIX = "detector."


class Preprocessor(Protocol):
    """The part of a model that is specific to its modality."""

    kind: ClassVar[str]

    @property
    def window(self) -> int:
        """The width in pixels of the network's input."""

    @property
    def edge(self) -> str:
        """What windows hold beyond the scene."""

    def compute_features(self, source: Any) -> Any:
        """Return the lazy input of the network."""

    def build_module(
        self, spec: NetworkSpec, recipe: Recipe, target: Target, layout: str | None
    ) -> tuple[nn.Module, Self]:
        """Return a new network in its adapter, and the preprocessor of the inputs that it takes."""

    def build_discriminant(self, output_count: int, landmark_count: int) -> MemberMixture:
        """Return an unfitted discriminant with all members."""

    def wrap_network(self, network: nn.Module) -> tuple[nn.Module, Self]:
        """Return a registered network in its adapter, and the preprocessor with its window."""

    def augment(self, inputs: Tensor, recipe: Recipe) -> Tensor:
        """Return a randomly perturbed batch of training inputs."""

    def extract_pixel_features(self, module: Any, inputs: Tensor) -> Tensor:
        """Return ``(pixel, feature)`` for a novelty detector, from a batch of training inputs."""

    def extract_estimator_features(self, module: Any, inputs: Tensor) -> Tensor:
        """Return ``(pixel, feature)`` for an estimator, from a batch of training inputs."""

    def summarize(self) -> dict[str, Any]:
        """Return the entries for `Model.summary`."""

    def export(self, module: Any) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Return the settings and the arrays of itself and `module`, for a model file."""

    @classmethod
    def from_record(cls, record: ModelRecord) -> Self:
        """Restore it from a model file."""

    def restore_module(
        self, record: ModelRecord, network: NetworkSpec | nn.Module, output_count: int
    ) -> nn.Module:
        """Return a registered network, or a copy of the user's, with the stored weights."""


@dataclass(frozen=True, repr=False, eq=False)
class Model:
    """A network with everything needed to apply it to another scene or series.

    Attributes
    ----------
    preprocessor
        Converts a scene or series to the network's input.
    module
        The network in its adapter; None for an estimator on plain features.
    target
        The classes or the quantity that it predicts; None if it is only pretrained.
    name, recipe
        The names of the network, if it is registered, and of the recipe that trained it.
    estimator
        The fitted scikit-learn classifier or regressor, if there is one.
    history
        The loss at each step of the latest training.
    held_out
        The cross-validated performance of an ensemble.
    detector
        Measures how unlike the training labels a pixel is.
    training_set
        The inputs of some of the training labels, which ``pretrained=`` trains on again.
    provenance
        The names of the files that it was trained on, and the warnings that this gave.
    label_counts
        The number of training pixels of each class, by code.
    """

    preprocessor: Any
    module: Any
    target: Target | None = None
    name: str | None = None
    recipe: str | None = None
    estimator: Any = None
    history: np.ndarray = field(default_factory=lambda: np.zeros(0, np.float32))
    held_out: HeldOut | None = None
    detector: NoveltyDetector | None = None
    training_set: TrainingSet | None = None
    provenance: Provenance = field(default_factory=Provenance)
    label_counts: Mapping[int, int] = field(default_factory=dict)

    @property
    def kind(self) -> str:
        """``"scene"`` or ``"series"``."""
        return self.preprocessor.kind

    @property
    def legend(self) -> Legend | None:
        """The code, name and colour of each class, if the model has classes."""
        return self.target.legend if isinstance(self.target, Classes) else None

    @property
    def quantity(self) -> str | None:
        """The name of what the model predicts, if it was fitted to values."""
        return self.target.name if isinstance(self.target, Quantity) else None

    @property
    def network(self) -> Any:
        """The plain torch module, on the CPU and in eval mode; or the scikit-learn estimator."""
        return self.estimator if self.module is None else self.module.network

    @property
    def title(self) -> str:
        """The network's name in reports."""
        if self.name is None:
            return type(self.network).__name__
        return get_network_specs(self.kind)[self.name].title

    @property
    def window(self) -> int:
        """The width of the network's windows in pixels."""
        return self.preprocessor.window

    @property
    def edge(self) -> str:
        """What windows hold beyond the scene; see `scene.hsi.windows`."""
        return self.preprocessor.edge

    def require_target_type[Kind: (Classes, Quantity)](self, kind: type[Kind]) -> Kind:
        """Return `target`, or raise an error if it is not of the type `kind`."""
        if self.target is None:
            raise GeohsiError(f"The model is only pretrained. Train it on {kind.kind} first.")
        if not isinstance(self.target, kind):
            function = "classify" if self.legend else "predict"
            raise GeohsiError(f"The model gives {self.target}, not {kind.kind}. Use {function}.")
        return self.target

    def features(self, source: Any) -> Any:
        """Compute the network's input, lazily.

        Parameters
        ----------
        source
            A scene, cube or table.

        Returns
        -------
        xarray.Dataset or xarray.DataArray
            For a scene, the ``spectra`` and ``lidar`` that windows are cut from, with 0 for nodata.
            For a series, its standardised time steps.
        """
        return self.preprocessor.compute_features(source)

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the model as one safetensors file, which `geohsi.load_model` reads.

        Parameters
        ----------
        path
            The output file.
        overwrite
            Whether to replace an existing file.
        """
        settings, arrays = self.preprocessor.export(self.module)
        settings |= {
            "network": None if self.module is None else self.name or CUSTOM_NETWORK,
            "recipe": self.recipe,
            "held_out": None if self.held_out is None else asdict(self.held_out),
            "provenance": asdict(self.provenance),
            "label_counts": list(self.label_counts.items()),
        }
        arrays["history"] = self.history
        if self.target is not None:
            settings |= self.target.to_settings()
        if self.estimator is not None:
            arrays["estimator"] = serialize_estimator(self.estimator)
        if self.detector is not None:
            settings["detector_sizes"] = self.detector.sizes
            arrays |= export_weights(self.detector, DETECTOR_PREFIX)
        if self.training_set is not None:
            arrays |= self.training_set.to_arrays()
        ModelRecord(self.kind, settings, arrays).write(path, overwrite=overwrite)

    def summary(self) -> dict[str, Any]:
        """Describe what the model is, takes and gives, in types that JSON can hold."""
        parameters = () if self.module is None else self.module.parameters()
        has_estimator_head = self.module is not None and self.estimator is not None
        final_losses = self.history[-(len(self.history) // 10 + 1) :]
        return {
            "kind": self.kind,
            "network": self.title,
            "classifier": type(self.estimator).__name__ if has_estimator_head else None,
            "recipe": self.recipe,
            **self.preprocessor.summarize(),
            "parameters": sum(parameter.numel() for parameter in parameters) or None,
            "mapping": describe_evaluation(self.module)
            if isinstance(self.module, WindowAdapter)
            else None,
            "steps": len(self.history) or None,
            "final_loss": round(float(final_losses.mean()), 4) if len(final_losses) else None,
            "classes": None,
            **(self.target.summarize() if self.target else {}),
            "held_out": None if self.held_out is None else self.held_out.summarize(self.legend),
        }

    def format_rows(self) -> list[tuple[str, str]]:
        """Return the headings and texts of the printed model."""
        entries = self.summary() | {"held_out": None}
        rows = [(format_heading(k), _format_value(v)) for k, v in entries.items() if v is not None]
        return rows + (self.held_out.format_rows(self.legend) if self.held_out else [])

    def __repr__(self) -> str:
        recipe = f", {self.recipe} recipe" if self.recipe else ""
        return f"<{self.title} for {self.preprocessor}; {self.target or 'pretrained'}{recipe}>"

    def __str__(self) -> str:
        rows = self.format_rows()
        width = max(len(heading) for heading, _ in rows) + 2
        return "\n".join(heading.ljust(width) + text for heading, text in rows)

    def _repr_html_(self) -> str:
        row = '<tr><th style="white-space: pre">{}</th><td style="text-align: left">{}</td></tr>'
        rows = (row.format(escape(heading), escape(text)) for heading, text in self.format_rows())
        return f"<table>{''.join(rows)}</table>"


def require_model(model: object, kind: str) -> Model:
    """Return `model`, or raise an error if it is not a model of that kind of data."""
    if not isinstance(model, Model) or model.kind != kind:
        raise GeohsiError(f"Expected a model of a {kind}, not {model!r}.")
    return model


def _format_value(value: object) -> str:
    if isinstance(value, Mapping):
        value = [name if name == code else f"{code} = {name}" for code, name in value.items()]
    if isinstance(value, list):
        return format_list(value, 30)
    return f"{value:,}" if isinstance(value, int) else str(value)
