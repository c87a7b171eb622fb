"""Upgrading the contents of older model files, so that all other code reads one format."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from .model_file import FORMAT_VERSION, ModelRecord
from .scale_check import EXAMPLE_COUNT

# The names of format 3 and those of format 4. A name is a key of the settings at any depth, or a
# dot-separated part of an array's name.
FORMAT_4_NAMES = {
    "n_bands": "band_count",
    "n_layers": "layer_count",
    "n_labels": "label_counts",
    "ground": "ground_windows",
    "inputs": "input_sizes",
    "fewest_months": "min_month_count",
    "fewest_dates": "min_date_count",
    "corrects": "predicts_residual",
    "classifier": "estimator",
    "views": "members",
    "shares": "mixture_weights",
    "sharpness": "inverse_temperature",
    "preference": "log_class_weights",
    "dark": "origin",
    "knee": "asinh_scale",
    "spread": "std",
    "stepped": "discriminant",
}
FORMAT_4_MEMBERS = {
    "bands kernel": "bands_rbf",
    "shape kernel": "shape_rbf",
    "shape": "shape_linear",
    "components": "components_linear",
    "unlit context": "normalised_context_linear",
    "far context": "far_context_linear",
    "all context": "all_context_linear",
    "context kernel": "context_rbf",
    "steps": "steps_linear",
    "steps kernel": "steps_rbf",
    "medians": "medians_linear",
    "medians kernel": "medians_rbf",
    "ranks kernel": "quantiles_rbf",
}
_CUSTOM_NETWORK = "own"


def upgrade_record(record: ModelRecord) -> ModelRecord:
    """Return the contents of a file of any earlier format in the current format."""
    settings, arrays = dict(record.settings), dict(record.arrays)
    if record.version < 3:
        _upgrade_to_format_3(record.kind, settings, arrays)
    if record.version < 4:
        settings, arrays = _upgrade_to_format_4(record.kind, settings, arrays)
    return ModelRecord(record.kind, settings, arrays, FORMAT_VERSION)


def _upgrade_to_format_3(kind: str, settings: dict[str, Any], arrays: dict[str, Any]) -> None:
    """Add what formats 1 and 2 lack. Their example spectra are simulated from their statistics."""
    if kind == "scene":
        settings["ground"] = [0] * min(int(settings["n_layers"]), 2**16)
        prefix = "likeness" if "likeness.mean" in arrays else "spectra"
        mean, weights = arrays[f"{prefix}.mean"], arrays[f"{prefix}.weights"]
        if weights.ndim == 2:  # a whitening projection
            arrays["examples"] = _simulate_gaussian(mean, np.linalg.pinv(weights))
        else:
            arrays["examples"] = _simulate_flat_spectra(settings["scale"], len(mean))
        return
    settings.setdefault("network", "bert")
    settings.setdefault("months", [])
    settings |= {"fewest_months": 0, "fewest_dates": 1}
    scale, mean, std = (arrays[f"network.{name}"] for name in ("knee", "mean", "spread"))
    if settings["corrects"]:
        arrays["examples"] = np.sinh(_simulate_gaussian(mean, np.diag(std))) * scale[:, None]
    else:
        arrays["examples"] = _simulate_flat_spectra(settings["scale"], len(mean))


def _upgrade_to_format_4(
    kind: str, settings: dict[str, Any], arrays: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    is_custom = settings["network"] == _CUSTOM_NETWORK
    arrays = {_rename_array(name, kind, is_custom): array for name, array in arrays.items()}
    settings = _rename_keys(settings)
    network_settings = dict(settings.pop("layers", {}))
    if "members" in network_settings:
        network_settings["members"] = [FORMAT_4_MEMBERS[m] for m in network_settings["members"]]
    if "predicts_residual" in settings:
        network_settings["predicts_residual"] = settings.pop("predicts_residual")
    settings["network_settings"] = network_settings
    if held_out := settings.get("held_out"):
        weights = held_out["mixture_weights"].items()
        held_out["mixture_weights"] = {FORMAT_4_MEMBERS.get(n, n): weight for n, weight in weights}
    new_names = {"auto": "blend", _CUSTOM_NETWORK: "custom"}
    settings["network"] = new_names.get(settings["network"], settings["network"])
    return settings, arrays


def _rename_keys(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {
        FORMAT_4_NAMES.get(key, key): _rename_keys(value) if isinstance(value, dict) else value
        for key, value in settings.items()
    }


def _rename_array(name: str, kind: str, is_custom: bool) -> str:
    if kind == "series":  # format 3 stored the adapter around a network of time steps
        name = re.sub(r"^network\.(stepped\.)?network\.", r"network.\1", name)
    if is_custom and name.startswith("network."):
        return name
    name = re.sub(r"(?<=\.members\.)[^.]+", lambda match: FORMAT_4_MEMBERS[match[0]], name)
    name = re.sub(r"\.bands\.(?=weight$|bias$)", ".to_bands.", name)
    name = re.sub(r"\.shape\.(?=weight$|bias$)", ".to_spectrum.", name)
    return ".".join(FORMAT_4_NAMES.get(part, part) for part in name.split("."))


def _simulate_gaussian(mean: np.ndarray, axes: np.ndarray) -> np.ndarray:
    """Return spectra ``(band, pixel)`` with that mean and principal `axes` ``(band, axis)``."""
    coefficients = np.random.default_rng(0).normal(size=(axes.shape[1], EXAMPLE_COUNT))
    return mean[:, None] + axes @ coefficients


def _simulate_flat_spectra(brightness: Mapping[str, float], band_count: int) -> np.ndarray:
    """Return constant spectra ``(band, pixel)`` across the stored range of brightness."""
    levels = np.geomspace(max(brightness["dimmest"], 1e-30), brightness["largest"], 16)
    return np.tile(levels, (band_count, 1))
