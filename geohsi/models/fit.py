"""Fitting a model to the labelled pixels of scenes or series."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import xarray as xr

from ..core.errors import GeohsiError, record_warnings
from ..core.provenance import Provenance
from ..runtime.devices import Device
from ..spectral.terrain import Surface
from .modalities import Source, get_source_kind
from .model import Model
from .options import FitOptions, FitPlan
from .targets import ClassWeight
from .trainer import Trainer

Pairs = Iterable[tuple[Source, Any]]


def fit(
    source: Source | Pairs,
    labels: Any = None,
    *,
    network: Any = "auto",
    pretrained: Model | None = None,
    recipe: str | None = None,
    window: int | None = None,
    components: int | Literal["auto"] | None = "auto",
    bands: Any = None,
    layout: str | None = None,
    surface: Surface = None,
    check: bool = True,
    class_weight: ClassWeight = None,
    epochs: int | None = None,
    learning_rate: float | None = None,
    batch_size: int | None = None,
    augment: bool | None = None,
    seed: int = 0,
    device: Device = None,
    progress: bool = True,
) -> Model:
    """Train a model of classes or values on labelled scenes, cubes or tables.

    Parameters
    ----------
    source
        A scene, a cube or a table. Or, without `labels`, ``[(source, labels), ...]`` of any sizes,
        locations and years. Classes are then matched by name if all labels have names, and
        otherwise by code. A source without labels is ignored.
    labels
        Classes ``(y, x)`` from `open_labels`, or values from `open_values`. For a table, a code or
        a name for each sample; or values, as a DataArray along ``sample`` with their name in the
        attribute ``quantity``.
    network
        ``"auto"`` weights linear, kernel and tree members by spatial cross-validation, and distils
        them into one small network. ``"discriminant"`` keeps the linear and kernel members
        themselves. ``"forest"`` and ``"svm"`` are scikit-learn's. For scenes there are also
        ``"listnet"``, ``"cnn3d"``, ``"hybridsn"`` and ``"ssrn"``, and for series ``"bert"``.
        Or your own `torch.nn.Module` or scikit-learn estimator, of which a copy is trained.
    pretrained
        A model to continue from, which is left unchanged. The new model has its network and its
        preprocessing, and is trained on its stored labels together with the new ones. If it is a
        SITS-BERT and `network` is an estimator, that is fitted to the embeddings.
    recipe
        ``"fast"``, the default, or ``"reference"`` for the published training of CNN3D or LiSTNet.
    window
        For scenes: the odd width of your module's windows. For an estimator it defaults to 1.
    components
        For scenes: the number of whitened principal components, or None for all bands,
        standardised. For an ensemble, the number of MNF components. With ``"auto"``, the recipe
        decides, and your own module gets 30 components.
    bands
        Use only the bands that this other scene or series also has, so that the model applies to
        it. For scenes, wavelengths in nanometres may be given instead, and for series band names.
    layout
        The axes of your module's input. For scenes ``"NCHW"``, ``"N1CHW"`` or ``"N1HWC"``, and for
        series ``"NTC"`` or ``"NCT"``. By default the first if it fits, or else the one that does.
    surface
        Whether the LiDAR, or each of its layers, is a surface model from which the local ground is
        to be subtracted. By default a layer is one unless its heights have a mode at 0. The
        reference recipe takes the LiDAR as it is.
    check
        Reject sources whose values are on another scale than the others', or in another order.
    class_weight
        ``"balanced"``, or a mapping from some classes' codes or names to their weights.
    epochs, learning_rate, batch_size
        The number of passes, the peak learning rate and the samples in a step. By default the
        recipe's. With ``"auto"`` they apply to the distillation.
    augment
        Whether to perturb the training inputs. By default the recipe decides.
    seed
        The same seed gives the same model on the same machine.
    device
        By default, the first available of CUDA, MPS and CPU.
    progress
        Show a progress bar, on a terminal or in a notebook.

    Returns
    -------
    Model
        Print it to see what it holds, and its accuracy on held-out labels.
    """
    options = FitOptions(
        network=network,
        pretrained=pretrained,
        recipe=recipe,
        window=window,
        components=components,
        bands=bands,
        layout=layout,
        surface=surface,
        check=check,
        class_weight=class_weight,
        epochs=epochs,
        learning_rate=learning_rate,
        batch_size=batch_size,
        augment=augment,
        seed=seed,
        device=device,
        progress=progress,
    )
    sources, label_arrays = split_pairs(source, labels)
    plan = FitPlan.from_options(options, get_source_kind(sources[0]))
    with record_warnings() as warning_log:
        trainer = Trainer.from_sources(sources, label_arrays, plan)
        model = trainer.train(np.arange(len(trainer.data.labels)))
        if model.held_out is not None:
            model.held_out.warn_of_missed_classes(model.legend)
    # A list of class names is not a list of files.
    opened_labels = [array for array in label_arrays if isinstance(array, xr.DataArray)]
    provenance = Provenance.from_sources(
        sources, opened_labels, pretrained and pretrained.provenance
    )
    return replace(model, provenance=provenance.with_warnings(warning_log))


def split_pairs(source: Source | Pairs, labels: Any) -> tuple[list[Source], list[Any]]:
    """Return the sources and their labels, from one of each or from an iterable of pairs."""
    if isinstance(source, xr.Dataset | xr.DataArray):
        pairs = [] if labels is None else [(source, labels)]
    else:
        pairs = list(source) if isinstance(source, Iterable) and labels is None else []
    if not pairs or not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        raise GeohsiError(
            "Expected a source and labels, or a list of pairs: [(scene, labels), ...]."
        )
    sources = [source for source, _ in pairs]
    if len(set(map(get_source_kind, sources))) > 1:
        raise GeohsiError("Scenes and series cannot train one model.")
    return sources, [labels for _, labels in pairs]
