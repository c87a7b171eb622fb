"""Continuing from a pretrained model without forgetting what it was trained on."""

import copy
import warnings
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from ..core.errors import GeohsiError, GeohsiWarning, format_list
from ..core.legend import Legend
from ..grid.tiling import select_pixels
from ..labels.samples import LabelledPixels, merge_legends
from ..networks.encoder import SeriesEncoder
from .modalities import Source
from .model import Model
from .options import FitOptions
from .predict import probabilities
from .targets import Target
from .training_set import Inputs, TrainingSet, concatenate_inputs

FINE_TUNING_RATE_FACTOR = 1 / 3

# Pseudo-labels for each class. With new classes there are fewer, since the model mistakes those.
_PSEUDO_LABEL_COUNT, _PSEUDO_LABEL_COUNT_WITH_NEW_CLASSES = 200, 40
_MIN_PSEUDO_LABEL_ACCURACY = 0.5  # on the new labels, to add to classes that they include
_ANCHOR_COUNT, _CANDIDATES_PER_ANCHOR, _SEARCH_RADIUS = 8, 1024, 256
_DUPLICATE_TOLERANCE = 1e-4  # relative to the spread of the inputs


def extend_labels(
    labels: LabelledPixels,
    sources: Sequence[Source],
    model: Model,
    options: FitOptions,
    allow_pseudo_labels: bool,
) -> LabelledPixels:
    """Return the labels under the model's codes, with pseudo-labels if it stores no labels."""
    if model.legend is None or not _is_same_task(labels, model):
        return labels
    legend, (_, codes) = merge_legends([model.legend, labels.legend])
    labels = replace(labels, codes=codes[labels.class_indexes], legend=legend)
    if model.training_set is None and allow_pseudo_labels:
        labels = _add_pseudo_labels(labels, sources, model, options)
        is_present = np.isin(model.legend.codes, labels.codes)
        if missing := np.array(model.legend.display_names)[~is_present].tolist():
            message = (
                f"Neither the labels nor the ground near them show {format_list(missing)}, so the "
                "new model lacks those classes. Add a source that has labels of them."
            )
            warnings.warn(message, GeohsiWarning, stacklevel=4)
    return replace(labels, legend=legend.select_codes(np.unique(labels.codes)))


def add_stored_labels(
    samples: TrainingSet, model: Model, relabelled: Sequence[Inputs], rng: np.random.Generator
) -> TrainingSet:
    """Add the model's stored labels, except those whose input is among `relabelled`."""
    stored = model.training_set
    if stored is None or not _is_same_task(samples.labels, model):
        return samples
    is_kept = ~np.any([_find_duplicates(stored.inputs, inputs) for inputs in relabelled], axis=0)
    if not is_kept.any():
        return samples
    stored = stored.select(np.flatnonzero(is_kept))
    # Joining numbers the parts, so their site identifiers are put back.
    labels = LabelledPixels.concatenate([stored.labels, samples.labels])
    labels = replace(
        labels,
        scene_indexes=np.concatenate([stored.labels.scene_indexes, samples.labels.scene_indexes]),
    )
    inputs = concatenate_inputs([stored.inputs, samples.inputs])
    order = rng.permutation(len(labels))
    return TrainingSet(
        inputs[torch.from_numpy(order)] if isinstance(inputs, Tensor) else inputs.reorder(order),
        labels[order],
        np.concatenate([stored.weights, samples.weights])[order],
    )


@torch.no_grad()
def resize_output_layer(
    module: nn.Module, inputs: Tensor, pretrained: Model, target: Target
) -> nn.Module:
    """Return `module` with an output for each class of `target`. Known classes keep their weights.

    `inputs` is a small batch, on which the layers that produce the outputs are identified.
    """
    output_count = target.output_count
    if isinstance(module, SeriesEncoder) and module.head is None:
        module.head = nn.Linear(module.bert.width, output_count)
        return module
    legend = getattr(target, "legend", None)
    old_indexes = _match_classes(pretrained.legend, legend) if pretrained.legend and legend else {}
    old_count = module(inputs).shape[1]
    if old_count == output_count and all(new == old for new, old in old_indexes.items()):
        return module

    # A hidden layer may have the same width by chance, so as few layers are changed as possible.
    resized = copy.deepcopy(module)
    for name in _list_output_layers(module, inputs, old_count):
        _resize_layer(resized.get_submodule(name), output_count, old_indexes)
        try:
            if resized(inputs).shape[1] == output_count:
                return resized
        except RuntimeError:
            continue
    raise GeohsiError(
        f"{pretrained.title} gives {old_count} values, and its last layers cannot be changed to "
        f"give {output_count}."
    )


def _list_output_layers(module: nn.Module, inputs: Tensor, output_count: int) -> list[str]:
    """Return the names of the layers with that many outputs, the last to be called first."""
    layers = {
        name: layer
        for name, layer in module.named_modules()
        if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d)
        and len(layer.weight) == output_count
    }
    calls = list(layers)  # a layer whose weights are used directly is never called
    hooks = [
        layer.register_forward_hook(lambda *_, name=name: calls.append(name))
        for name, layer in layers.items()
    ]
    module(inputs)
    for hook in hooks:
        hook.remove()
    return list(dict.fromkeys(reversed(calls)))


def _resize_layer(layer: nn.Module, output_count: int, old_indexes: dict[int, int]) -> None:
    """Change the number of outputs. A new output starts as the mean of the old ones."""
    for name, old in list(layer.named_parameters(recurse=False)):
        new = old.mean(dim=0, keepdim=True).repeat_interleave(output_count, dim=0)
        new[list(old_indexes)] = old[list(old_indexes.values())]
        setattr(layer, name, nn.Parameter(new))
    setattr(layer, "out_features" if isinstance(layer, nn.Linear) else "out_channels", output_count)


def _match_classes(old: Legend, new: Legend) -> dict[int, int]:
    """Map the index of each class of `new` to its index in `old`, if it has one."""
    _, (old_codes, new_codes) = merge_legends([old, new])
    old_indexes = {code: index for index, code in enumerate(old_codes.tolist())}
    return {
        i: old_indexes[code] for i, code in enumerate(new_codes.tolist()) if code in old_indexes
    }


def _is_same_task(labels: LabelledPixels, model: Model) -> bool:
    """Return whether the labels hold the model's quantity, or one class or some of its classes."""
    if model.legend is None or labels.values is not None:
        return labels.quantity is not None and labels.quantity == model.quantity
    _, (_, codes) = merge_legends([model.legend, labels.legend])
    return len(codes) == 1 or bool(np.isin(codes, model.legend.codes).any())


def _find_duplicates(inputs: Inputs, others: Inputs) -> np.ndarray:
    """Return which of `inputs` are also in `others`, judged by four random projections."""
    from scipy.spatial import KDTree

    shape = np.maximum(inputs[:1].shape[1:], others[:1].shape[1:])
    directions = torch.randn(*shape, 4, generator=torch.Generator().manual_seed(0)).float()

    def project_inputs(part: Inputs) -> np.ndarray:
        weights = directions[tuple(slice(size) for size in part[:1].shape[1:])].flatten(0, -2)
        batches = torch.arange(len(part)).split(256)
        return torch.cat([part[batch].flatten(1).float() @ weights for batch in batches]).numpy()

    points = project_inputs(inputs)
    distances, _ = KDTree(project_inputs(others)).query(points)
    return distances <= _DUPLICATE_TOLERANCE * points.std()


def _add_pseudo_labels(
    labels: LabelledPixels, sources: Sequence[Source], model: Model, options: FitOptions
) -> LabelledPixels:
    """Add pixels that the model classifies confidently, for its classes that have few labels."""
    assert model.legend is not None
    old_codes = np.array(model.legend.codes)
    counts = (labels.codes == old_codes[:, None]).sum(axis=1)
    has_new_classes = counts.sum() < len(labels)
    quota = _PSEUDO_LABEL_COUNT_WITH_NEW_CLASSES if has_new_classes else _PSEUDO_LABEL_COUNT
    if (counts >= [min(model.label_counts.get(code, quota), quota) for code in old_codes]).all():
        return labels

    rng = np.random.default_rng(options.seed)
    tested = labels[labels.sample_indexes(_CANDIDATES_PER_ANCHOR, rng)]
    candidates = _draw_nearby_pixels(tested, labels, sources, rng)
    positions = np.hstack([[tested.scene_indexes, tested.rows, tested.columns], candidates])
    outputs = np.zeros((len(old_codes), positions.shape[1]), np.float32)
    for index in np.unique(positions[0]):
        is_in_source = positions[0] == index
        lazy = probabilities(sources[index], model, check=False, device=options.device).data
        lazy = lazy if lazy.ndim == 3 else lazy[..., None]
        outputs[:, is_in_source] = select_pixels(lazy, *positions[1:, is_in_source]).compute()
    predicted, confidences = old_codes[outputs.argmax(axis=0)], np.nan_to_num(outputs.max(axis=0))
    is_correct = (predicted[: len(tested)] == tested.codes)[np.isin(tested.codes, old_codes)]
    is_accurate = is_correct.sum() >= _MIN_PSEUDO_LABEL_ACCURACY * len(is_correct)

    predicted, confidences = predicted[len(tested) :], confidences[len(tested) :]
    chosen = []
    for code, count in zip(old_codes, counts, strict=True):
        matches = np.flatnonzero((predicted == code) & (confidences > 0))
        if len(matches) and (is_accurate or count == 0):
            confident = matches[confidences[matches] >= np.quantile(confidences[matches], 1 / 3)]
            chosen += rng.permutation(confident)[: max(quota - count, 0)].tolist()
    given = [labels.scene_indexes, labels.rows, labels.columns, labels.codes]
    table = np.hstack([given, np.vstack([candidates, predicted])[:, chosen]])
    order = np.lexsort(table[2::-1])
    scenes, rows, columns, codes = table[:, order]
    # The model selected its pseudo-labels, so they never count towards a held-out estimate.
    is_suggested = np.pad(labels.is_suggested, (0, len(chosen)), constant_values=True)
    return LabelledPixels(
        scenes, rows, columns, codes, labels.legend, is_suggested=is_suggested[order]
    )


def _draw_nearby_pixels(
    anchors: LabelledPixels,
    labels: LabelledPixels,
    sources: Sequence[Source],
    rng: np.random.Generator,
) -> np.ndarray:
    """Return the source, row and column ``(3, pixel)`` of unlabelled pixels near some labels."""
    parts = []
    for index, *position in np.c_[anchors.scene_indexes, anchors.rows, anchors.columns][
        :_ANCHOR_COUNT
    ]:
        sizes = sources[index].sizes
        shape = (sizes["sample"], 1) if "sample" in sizes else (sizes["y"], sizes["x"])
        low = np.clip(np.subtract(position, _SEARCH_RADIUS), 0, shape)
        high = np.add(position, _SEARCH_RADIUS).clip(0, shape)
        pixels = rng.integers(low, high, (_CANDIDATES_PER_ANCHOR, 2)).T
        parts.append(np.vstack([np.full(_CANDIDATES_PER_ANCHOR, index), pixels]))
    scenes, rows, columns = candidates = np.unique(np.hstack(parts), axis=1)
    is_labelled = LabelledPixels(scenes, rows, columns, scenes, labels.legend).find_near(labels, 0)
    return candidates[:, ~is_labelled]
