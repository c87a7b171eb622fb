"""Splitting labels into training and test sets."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, overload

import numpy as np
import xarray as xr

from ..core.errors import (
    Argument,
    GeohsiError,
    GeohsiWarning,
    Message,
    build_argument_error,
    check_integer,
    format_list,
    get_option,
)
from ..core.legend import Legend
from ..core.provenance import Provenance
from ..core.values import build_value_array
from ..grid.run_length import RunLengthRaster
from .grouping import Sites, assign_blocks
from .samples import LabelledPixels, check_label_array

if TYPE_CHECKING:
    from scipy.sparse import csr_array

DEFAULT_BUFFER_PIXELS = 15  # the radius of the default model's window

# A block that contains a larger fraction of a class is subdivided.
_MAX_CLASS_FRACTION_IN_DEFAULT_BLOCK = 0.1
_MAX_CLASS_FRACTION_IN_USER_BLOCK = 0.9

# A split beyond these limits gives a warning.
_MAX_FRACTION_ERROR = 0.2
_MAX_DISCARDED_FRACTION = 0.5

# The local search for training groups.
_RESTART_COUNT = 5
_ITERATION_COUNT = 90
_CANDIDATE_COUNT = 48
_COST_SAMPLE_SIZE = 6000

# The terms of its cost, for each class. Training pixels matter more than test pixels.
_FRACTION_ERROR_WEIGHT = 5  # an error of 0.1 costs as much as discarding a tenth of the labels
_NO_TRAINING_PENALTY = 100
_SCARCE_TRAINING_PENALTY = 6  # grows from 0 as training falls below a third of its target
_NO_TEST_PENALTY = 2


@overload
def split_labels(
    labels: xr.DataArray,
    *,
    train: float,
    method: str = "blocks",
    seed: int = 0,
    block: int | None = None,
    buffer: int = DEFAULT_BUFFER_PIXELS,
) -> tuple[xr.DataArray, xr.DataArray]: ...
@overload
def split_labels(
    labels: Sequence[xr.DataArray],
    *,
    train: float,
    method: str = "blocks",
    seed: int = 0,
    block: int | None = None,
    buffer: int = DEFAULT_BUFFER_PIXELS,
) -> tuple[list[xr.DataArray], list[xr.DataArray]]: ...
def split_labels(
    labels: xr.DataArray | Sequence[xr.DataArray],
    *,
    train: float,
    method: str = "blocks",
    seed: int = 0,
    block: int | None = None,
    buffer: int = DEFAULT_BUFFER_PIXELS,
) -> tuple[Any, Any]:
    """Split labels into a training and a test set, with every class in both where possible.

    Parameters
    ----------
    labels
        Labels or values ``(y, x)``, or a list with those of each scene. For a list, the blocks are
        whole scenes. Scenes that overlap stay together, and if all do they are split as one scene.
        Values are split like the labels of a single class.
    train
        The fraction of each class to train on, among the labels outside the buffer; or an integer
        number of pixels for each class. Blocks are selected to approximate it while discarding few
        labels, and a warning reports where that fails.
    method
        ``"blocks"`` trains on whole square blocks and tests outside a buffer around them, which
        estimates the accuracy in new areas. ``"random"`` samples single pixels, as most papers do;
        training and test windows then overlap, and the accuracy is optimistic.
    seed
        The random seed.
    block
        The width of a block in pixels. By default an eighth of the labelled extent, from 16 to 128,
        and less where a block would contain over a tenth of a class.
    buffer
        Labels within this many pixels of a training pixel are excluded from the test set. The
        default is the radius of the default model's window. 9 suffices for LiSTNet and CNN3D.

    Returns
    -------
    train, test : xarray.DataArray
        Both on the grid of `labels`. For a list, two lists of the same length, in which a held-out
        scene has no training labels.
    """
    use_blocks = get_option("method", method, {"blocks": True, "random": False})
    is_count = isinstance(train, Integral) and train >= 1
    is_fraction = isinstance(train, Real) and 0 < train < 1
    if not (is_count or is_fraction):
        raise build_argument_error(
            "train", "a fraction between 0 and 1 or a number of pixels", train
        )
    rng = np.random.default_rng(check_integer("seed", seed, 0))
    buffer = check_integer("buffer", buffer, 0)
    inputs = labels if isinstance(labels, Sequence) else [labels]
    arrays = [check_label_array(array) for array in inputs]
    samples = LabelledPixels.from_scenes(arrays, arrays)
    target_counts = _compute_target_counts(samples, train)

    if use_blocks:
        site_samples = Sites.from_scenes(arrays, samples).to_site_coordinates(samples)
        if np.ptp(site_samples.scene_indexes):
            groups, buffer = np.unique(site_samples.scene_indexes, return_inverse=True)[1], 0
            description = "Whole scenes were held out."
            constraint = Message("Scenes are not divided, so a class must occur in several.")
        else:
            groups = _assign_split_blocks(site_samples, block)
            description = (
                f"Whole blocks were held out, over {buffer} pixels from any training label."
            )
            constraint = Message(
                f"Training and test labels must lie over {buffer} pixels apart; ",
                Argument("buffer"),
                " sets that distance.",
            )
        target = target_counts if is_count else float(train)
        is_train = _select_training_groups(site_samples, groups, target, buffer, rng)
        is_test = ~site_samples.find_near(site_samples[is_train], buffer)
    else:
        is_train = _sample_training_pixels(samples.class_indexes, target_counts, rng)
        is_test = ~is_train
        description = (
            "Single pixels were held out at random, so they lie among the training pixels."
        )
        constraint = Message("A class needs at least two labelled pixels.")
    if not is_test.any():
        raise GeohsiError("The split leaves no test pixel. ", constraint)

    summary = _describe_counts(is_train, is_test, seed)
    provenance = replace(Provenance.from_sources(arrays), split=f"{description} {summary}")
    if problems := _list_problems(samples, is_train, is_test, train if use_blocks else None):
        warning = GeohsiWarning(f"{' '.join(problems)} ", constraint)
        warnings.warn(warning, stacklevel=2)
        provenance = provenance.with_warnings([warning])

    train_arrays = _build_arrays(samples, is_train, arrays, provenance, "train")
    test_arrays = _build_arrays(samples, is_test, arrays, provenance, "test")
    if isinstance(labels, Sequence):
        return train_arrays, test_arrays
    return train_arrays[0], test_arrays[0]


def _compute_target_counts(samples: LabelledPixels, train: float) -> np.ndarray:
    """Return each class's number of training pixels, leaving at least one on each side."""
    class_counts = np.bincount(samples.class_indexes)
    if isinstance(train, Integral):
        target_counts = np.full(len(class_counts), train)
    else:
        target_counts = (class_counts * train).round()
    capped_counts = np.minimum(target_counts, class_counts - 1)
    return np.maximum(capped_counts, 1).astype(int)


def _assign_split_blocks(samples: LabelledPixels, block_size: int | None) -> np.ndarray:
    """Return the block index of each sample."""
    if block_size is None:
        return assign_blocks(samples, None, _MAX_CLASS_FRACTION_IN_DEFAULT_BLOCK)
    return assign_blocks(samples, block_size, _MAX_CLASS_FRACTION_IN_USER_BLOCK)


def _sample_training_pixels(
    classes: np.ndarray, target_counts: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return the mask of a stratified random sample."""
    is_train = np.zeros(len(classes), dtype=bool)
    for class_index, count in enumerate(target_counts):
        is_train[rng.choice(np.flatnonzero(classes == class_index), count, replace=False)] = True
    return is_train


def _select_training_groups(
    samples: LabelledPixels,
    groups: np.ndarray,
    target: np.ndarray | float,
    buffer: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return the mask of training samples, found by a local search with random restarts.

    Each restart begins with the groups on one side of a random line. `target` is the training
    fraction of every class, or an array with each class's number of training pixels.
    """
    bounds = _compute_group_bounds(samples, groups)
    cost = _SplitCost(samples, groups, bounds, target, buffer, rng)
    positions = bounds.mean(axis=0)
    if np.ptp(samples.scene_indexes):  # separate scenes have no common coordinates
        positions = rng.random(positions.shape)
    extent = max(np.ptp(positions, axis=1).max(), 1e-9)
    positions = (positions - positions.min(axis=1)[:, None]) / extent

    fraction = np.mean(target / np.bincount(samples.class_indexes)) if np.ndim(target) else target
    projections = positions.T @ rng.standard_normal((2, _RESTART_COUNT))
    initial_splits = projections <= np.quantile(projections, fraction, axis=0)
    splits = np.column_stack(
        [_improve_split(split, positions, cost, rng) for split in initial_splits.T]
    )
    return splits[groups, cost.evaluate(splits).argmin()]


def _improve_split(
    split: np.ndarray, positions: np.ndarray, cost: "_SplitCost", rng: np.random.Generator
) -> np.ndarray:
    """Hill-climb from the mask `split` (group,), by assigning random rectangles to either side."""
    for _ in range(_ITERATION_COUNT):
        centres = positions[:, rng.choice(cost.sampled_groups, _CANDIDATE_COUNT)]
        half_sizes = 2 ** rng.uniform(-6, 0, (2, 1, _CANDIDATE_COUNT))
        half_sizes[..., : _CANDIDATE_COUNT // 4] = 0  # these candidates move a single group
        offsets = positions[..., None] - centres[:, None]
        in_rectangle = (abs(offsets) <= half_sizes).all(axis=0)
        candidates = np.where(in_rectangle, rng.random(_CANDIDATE_COUNT) < 0.5, split[:, None])
        candidates[:, 0] = split
        split = candidates[:, cost.evaluate(candidates).argmin()]
    return split


class _SplitCost:
    """The objective of the local search. Test counts are estimated from a sample of the labels."""

    def __init__(
        self,
        samples: LabelledPixels,
        groups: np.ndarray,
        bounds: np.ndarray,
        target: np.ndarray | float,
        buffer: int,
        rng: np.random.Generator,
    ) -> None:
        from scipy.sparse import csr_array

        subset, classes = samples.sample_indexes(_COST_SAMPLE_SIZE, rng), samples.class_indexes
        class_counts, subset_classes = np.bincount(classes), classes[subset]
        weights = (class_counts / np.bincount(subset_classes))[subset_classes].astype(np.float32)
        positions = np.stack([samples.rows[subset], samples.columns[subset]])
        self.sampled_groups = groups[subset]
        self._target = target
        self._class_counts = class_counts[:, None]
        self._counts_by_class_and_group = csr_array(
            (np.ones(len(classes), np.float32), (classes, groups))
        )
        self._weights_by_class_and_sample = csr_array(
            (weights, (subset_classes, np.arange(len(subset))))
        )
        self._is_near_group = _find_nearby_groups(positions, self.sampled_groups, bounds, buffer)

    def evaluate(self, splits: np.ndarray) -> np.ndarray:
        """Return the cost of each column of `splits` (group, candidate), in which true is train."""
        splits = splits.astype(np.float32)
        is_test = (self._is_near_group @ splits == 0).astype(np.float32)
        train_counts = self._counts_by_class_and_group @ splits
        test_counts = self._weights_by_class_and_sample @ is_test
        used_counts = train_counts + test_counts
        if np.ndim(self._target):
            target_counts = np.reshape(self._target, (-1, 1))
            errors = (train_counts - target_counts) / (train_counts + target_counts)
        else:
            target_counts = self._target * self._class_counts
            errors = train_counts / np.maximum(used_counts, 1) - self._target

        relative_sizes = self._class_counts / self._class_counts.mean()
        costs = _FRACTION_ERROR_WEIGHT * (1 + relative_sizes) * errors**2
        costs += relative_sizes * (1 - used_counts / self._class_counts)
        costs += _SCARCE_TRAINING_PENALTY * (1 - 3 * train_counts / target_counts).clip(0)
        costs += _NO_TRAINING_PENALTY * (train_counts == 0)
        costs += _NO_TEST_PENALTY * (test_counts == 0)
        return costs.sum(axis=0)


def _compute_group_bounds(samples: LabelledPixels, groups: np.ndarray) -> np.ndarray:
    """Return the minimum and maximum row and column of each group, as (2, 2, group_count)."""
    order = np.argsort(groups, kind="stable")
    positions = np.stack([samples.rows, samples.columns])[:, order]
    starts = np.flatnonzero(np.diff(groups[order], prepend=-1))
    minima = np.minimum.reduceat(positions, starts, axis=1)
    maxima = np.maximum.reduceat(positions, starts, axis=1)
    return np.stack([minima, maxima])


def _find_nearby_groups(
    positions: np.ndarray, groups: np.ndarray, bounds: np.ndarray, buffer: int
) -> "csr_array":
    """Return a matrix (sample, group) that is 1 where a sample is within `buffer` of the bounds."""
    from scipy.sparse import csr_array
    from scipy.spatial import KDTree

    sample_indexes, group_indexes = np.arange(len(groups)), groups
    if buffer:
        max_distance = np.ptp(bounds, axis=0).max() / 2 + buffer
        pairs = KDTree(positions.T).sparse_distance_matrix(
            KDTree(bounds.mean(axis=0).T), max_distance, np.inf, "ndarray"
        )
        pair_positions = positions[:, pairs["i"]]
        minima, maxima = bounds[..., pairs["j"]]
        is_near = (minima - buffer <= pair_positions) & (pair_positions <= maxima + buffer)
        pairs = pairs[is_near.all(axis=0)]
        sample_indexes, group_indexes = pairs["i"], pairs["j"]
    ones = np.ones(len(group_indexes), np.float32)
    return csr_array((ones, (sample_indexes, group_indexes)), (len(groups), bounds.shape[2]))


def _build_arrays(
    samples: LabelledPixels,
    mask: np.ndarray,
    templates: list[xr.DataArray],
    provenance: Provenance,
    side: str,
) -> list[xr.DataArray]:
    """Return the samples under `mask` as one array for each scene."""
    subset, arrays = samples[mask], []
    for scene_index, template in enumerate(templates):
        array = _rasterize_samples(subset.select_scene(scene_index), samples.legend, template)
        array = provenance.attach_to(array)
        array.encoding["side"] = side  # lets `assess` warn if it is given the training side
        arrays.append(array)
    return arrays


def _rasterize_samples(
    samples: LabelledPixels, legend: Legend, template: xr.DataArray
) -> xr.DataArray:
    """Return the labels or values of one scene on the grid of `template`."""
    pixels = samples.rows * template.shape[1] + samples.columns
    if samples.values is not None:
        values = RunLengthRaster.from_pixels(pixels, samples.values, np.nan, template.shape)
        return build_value_array(
            values.to_array(), template.dims, template.coords, str(samples.quantity)
        )
    codes = RunLengthRaster.from_pixels(
        pixels, samples.codes.astype(legend.dtype), legend.nodata, template.shape
    )
    return legend.build_array(codes.to_array(), template.dims, template.coords)


def _describe_counts(is_train: np.ndarray, is_test: np.ndarray, seed: int) -> str:
    """Return the sentence for reports that gives the sizes of both sets."""
    counts = (
        f"With seed {seed}, {is_train.sum():,} labelled pixels are for training and "
        f"{is_test.sum():,} for testing"
    )
    if unused_count := (~is_train & ~is_test).sum():
        return f"{counts}; {unused_count:,} between them are not used."
    return f"{counts}."


def _list_problems(
    samples: LabelledPixels, is_train: np.ndarray, is_test: np.ndarray, requested: float | None
) -> list[str]:
    """Return a sentence for each way in which the split misses the `requested` training size."""
    names = np.array([samples.quantity] if samples.quantity else samples.legend.display_names)
    train_counts = np.bincount(samples.class_indexes[is_train], minlength=len(names))
    test_counts = np.bincount(samples.class_indexes[is_test], minlength=len(names))
    problems = [
        f"No {side} pixel is left for {format_list(names[counts == 0])}."
        for side, counts in (("training", train_counts), ("test", test_counts))
        if not counts.all()
    ]
    if requested is None:
        return problems

    if isinstance(requested, Integral):
        actual, template = train_counts, "{:,} pixels"
        is_off_target = (train_counts > 2 * requested) | (train_counts < requested / 2)
    else:
        actual, template = train_counts / np.maximum(train_counts + test_counts, 1), "{:.0%}"
        is_off_target = np.abs(actual - requested).round(2) > _MAX_FRACTION_ERROR
    off_target = np.flatnonzero(is_off_target & (train_counts > 0) & (test_counts > 0))
    if len(off_target):
        sizes = format_list(
            f"{template.format(actual[index])} of {names[index]}" for index in off_target
        )
        problems.append(f"Training gets {sizes}, where {template.format(requested)} was asked for.")
    discarded_fraction = 1 - (train_counts + test_counts).sum() / len(samples)
    if discarded_fraction > _MAX_DISCARDED_FRACTION:
        problems.append(f"The buffer discards {discarded_fraction:.0%} of the labels.")
    return problems
