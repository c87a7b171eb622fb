"""Loading a model file."""

from collections.abc import Sequence
from zipfile import BadZipFile

import numpy as np
from safetensors import SafetensorError
from torch import nn

from ..core.atomic import PathLike
from ..core.errors import Argument, GeohsiError, wrap_read_errors
from ..core.provenance import Provenance
from ..networks.registry import NetworkSpec, get_network_specs
from ..networks.student import NoveltyDetector
from .estimators import deserialize_estimator
from .held_out import HeldOut
from .migrations import upgrade_record
from .modalities import MODALITIES
from .model import CUSTOM_NETWORK, DETECTOR_PREFIX, Model
from .model_file import ModelRecord, require
from .targets import restore_target
from .training_set import TrainingSet

# What a damaged file, or settings of the wrong type or size, can raise.
_READ_ERRORS = (
    SafetensorError,
    BadZipFile,
    ImportError,
    LookupError,
    TypeError,
    AttributeError,
    ArithmeticError,
    RuntimeError,
    GeohsiError,
)


def load_model(
    path: PathLike, *, network: nn.Module | None = None, trusted: Sequence[str] = ()
) -> Model:
    """Read a model that `model.save` wrote, in this or any earlier release. No stored code runs.

    Parameters
    ----------
    path
        The safetensors file.
    network
        If the model was trained with your own module: an instance of it. A copy gets the weights.
    trusted
        If its estimator has parts from outside scikit-learn: the full names of their types, which
        are then imported. The error lists them.

    Returns
    -------
    Model
    """
    with wrap_read_errors(path, *_READ_ERRORS):
        record = ModelRecord.read(path)
        require(record.kind in MODALITIES, f"it is of an unknown kind, {record.kind!r}.")
        return _restore_model(upgrade_record(record), network, trusted)


def _restore_model(record: ModelRecord, custom: nn.Module | None, trusted: Sequence[str]) -> Model:
    settings = record.settings
    preprocessor = MODALITIES[record.kind].preprocessor_type.from_record(record)
    target = restore_target(settings)
    output_count = target.output_count if target else 0
    legend, quantity = getattr(target, "legend", None), getattr(target, "name", None)
    network = _find_network(record, custom)

    module = estimator = detector = held_out = None
    if network is None or "estimator" in record.arrays:
        estimator = deserialize_estimator(record.arrays["estimator"], trusted, output_count)
    if network is not None:
        module = preprocessor.restore_module(record, network, 0 if estimator else output_count)
    if sizes := settings.get("detector_sizes"):
        detector = record.build_module(lambda: NoveltyDetector(sizes), DETECTOR_PREFIX)
    if settings.get("held_out"):
        held_out = HeldOut.from_dict(settings["held_out"], legend)
    return Model(
        preprocessor,
        module,
        target,
        name=network.name if isinstance(network, NetworkSpec) else None,
        recipe=str(settings["recipe"]) if settings["recipe"] else None,
        estimator=estimator,
        history=record.arrays.get("history", np.zeros(0, np.float32)).ravel(),
        held_out=held_out,
        detector=detector,
        training_set=TrainingSet.from_arrays(record.arrays, legend, quantity),
        provenance=Provenance.from_dict(settings.get("provenance") or {}),
        label_counts={int(code): int(count) for code, count in settings.get("label_counts", ())},
    )


def _find_network(record: ModelRecord, custom: nn.Module | None) -> NetworkSpec | nn.Module | None:
    """Return what the stored weights belong to, or None if the model is only an estimator."""
    name, argument = record.settings["network"], Argument("network")
    if name == CUSTOM_NETWORK:
        message = "it holds the weights of your own module. Pass an instance of that as "
        require(isinstance(custom, nn.Module), message, argument, ".")
        return custom
    require(custom is None, "it holds no module of your own, so ", argument, " does not apply.")
    specs = get_network_specs(record.kind)
    require(
        name is None or name in specs,
        f"its network {name!r} is unknown. Import the module that registers it first.",
    )
    return specs.get(name)
