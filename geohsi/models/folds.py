"""Spatial folds whose held-out labels are as far from the training labels as the map's pixels are.

This follows k-fold nearest neighbour distance matching (Linnenbrink et al. 2024, Geoscientific
Model Development 17): several groupings of the labels are tried, and the one whose distribution of
nearest-neighbour distances is closest to the map's is kept.
"""

from dataclasses import dataclass

import numpy as np

from ..labels.samples import LabelledPixels

FOLD_COUNT = 8

_BLOCK_SIZES = (1, 2, 4, 8, 16, 32)  # pixels
_MAX_DISTANCE = 16  # pixels; a label beyond the widest context shares no input with a pixel
_MIN_IMPROVEMENT = 0.03  # in the distance between distributions, for a coarser grouping
_MIN_SITE_COUNT = 5  # from which whole scenes are held out
_MAX_GROUP_FRACTION = 0.5  # of a class; a larger group is divided
_SOLE_POLYGON_FRACTION = 0.9  # of a class; a larger polygon is its only one
_MAX_SOLE_POLYGON_DISTANCE = 3  # pixels to the map; a polygon's own labels test no farther
_CONTACT_CELL_SIZE, _MAX_CONTACT = 4, 0.05  # pixels, and a fraction of a polygon's labels
_SEPARATION = 1e6  # pixels between sites or classes in a nearest-neighbour search


@dataclass(frozen=True)
class Folds:
    """An assignment of labels to folds.

    Attributes
    ----------
    indexes
        The fold of each label.
    groups
        The group of each label. A group has one class, and is never split between folds.
    is_testable
        Whether the label's class also occurs in another fold.
    is_representative
        Whether the label's held-out prediction says something about the map. It does not if it
        relies on the label's own polygon while the map lies far from all labels.
    unit
        What was held out, for reports.
    """

    indexes: np.ndarray
    groups: np.ndarray
    is_testable: np.ndarray
    is_representative: np.ndarray
    unit: str

    def list_members(self) -> list[np.ndarray]:
        """Return the indexes of the labels in each fold that is not empty."""
        return [np.flatnonzero(self.indexes == fold) for fold in np.unique(self.indexes)]


def build_folds(
    labels: LabelledPixels, weights: np.ndarray, map_positions: np.ndarray, rng: np.random.Generator
) -> Folds:
    """Assign labels to folds.

    Parameters
    ----------
    labels
        Labels whose `scene_indexes` identify sites.
    weights
        The number of labelled pixels that each label represents.
    map_positions
        The site, row and column ``(pixel, 3)`` of a sample of the pixels to be mapped. It is empty
        for a table, whose samples are held out by row.
    rng
        Breaks ties.
    """
    classes, sites = labels.class_indexes, _enumerate_keys(labels.scene_indexes)
    is_representative = np.ones(len(labels), bool)
    if sites.max() + 1 >= _MIN_SITE_COUNT:
        groups, unit = sites, "scenes"
        folds = _assign_groups(groups, classes, rng)
    elif len(map_positions) == 0:
        groups, unit = _enumerate_keys(sites, labels.rows), "samples"
        folds = _assign_groups(groups, classes, rng)
    else:
        positions = np.column_stack([labels.rows, labels.columns]) - [
            labels.rows.min(),
            labels.columns.min(),
        ]
        polygons = find_polygons(labels, weights)
        class_sizes = np.bincount(classes)[classes]
        is_sole_polygon = np.bincount(polygons)[polygons] > _SOLE_POLYGON_FRACTION * class_sizes
        map_distances = _compute_map_distances(labels, map_positions)
        candidates = _generate_groupings(sites, positions, classes, polygons, is_sole_polygon)
        best_mismatch = np.inf
        for candidate_groups, candidate_unit in candidates:
            candidate_folds = _assign_groups(candidate_groups, classes, rng)
            distances = _compute_fold_distances(sites, positions, classes, candidate_folds)
            mismatch = _compare_distances(distances, map_distances)
            if mismatch < best_mismatch - _MIN_IMPROVEMENT:
                best_mismatch = mismatch
                groups, folds, unit = candidate_groups, candidate_folds, candidate_unit
        if np.median(map_distances) > _MAX_SOLE_POLYGON_DISTANCE:
            is_representative = ~is_sole_polygon

    has_class = np.zeros((classes.max() + 1, FOLD_COUNT), bool)
    has_class[classes, folds] = True
    is_testable = (has_class.sum(axis=1) > 1)[classes]
    groups = _enumerate_keys(groups, classes)
    return Folds(folds, groups, is_testable, is_representative & is_testable, unit)


def find_polygons(labels: LabelledPixels, weights: np.ndarray) -> np.ndarray:
    """Number the 8-connected components of each class.

    A class that was subsampled, and so has `weights` over 1, is connected on a coarser grid.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components
    from scipy.spatial import KDTree

    classes = labels.class_indexes
    class_weights = np.bincount(classes, weights) / np.bincount(classes)
    cell_sizes = np.where(class_weights > 1, np.ceil(1.5 * np.sqrt(class_weights)), 1)[classes]
    layers = 2 * _enumerate_keys(labels.scene_indexes, classes)
    cells = np.column_stack([layers, labels.rows // cell_sizes, labels.columns // cell_sizes])
    cells, cell_indexes = np.unique(cells, axis=0, return_inverse=True)
    pairs = KDTree(cells).query_pairs(1, p=np.inf, output_type="ndarray")
    graph = coo_array((np.ones(len(pairs), bool), pairs.T), shape=(len(cells), len(cells)))
    return connected_components(graph, directed=False)[1][cell_indexes]


def _generate_groupings(
    sites: np.ndarray,
    positions: np.ndarray,
    classes: np.ndarray,
    polygons: np.ndarray,
    is_sole_polygon: np.ndarray,
) -> list[tuple[np.ndarray, str]]:
    """Return groupings from fine to coarse, each with its description."""
    polygon_count = polygons.max() + 1
    low, high = np.full((polygon_count, 2), np.inf), np.zeros((polygon_count, 2))
    np.minimum.at(low, polygons, positions)
    np.maximum.at(high, polygons, positions)
    extents, centres = (high - low).max(axis=1)[polygons], ((low + high) / 2)[polygons]

    # Where labels cover the ground wall to wall, a connected component is not a drawn polygon.
    is_isolated = (extents < _BLOCK_SIZES[-1]) | _are_isolated(sites, positions, polygons)

    def group_by_block(block_size: int, is_whole: np.ndarray) -> np.ndarray:
        anchors = np.where((is_whole & ~is_sole_polygon)[:, None], centres, positions)
        return _group_by_block(sites, anchors, classes, block_size)

    groupings = [
        (group_by_block(size, extents < size), f"blocks of {size} pixels" if size > 1 else "pixels")
        for size in _BLOCK_SIZES
    ]
    return [*groupings, (group_by_block(_BLOCK_SIZES[-1], is_isolated), "polygons")]


def _are_isolated(sites: np.ndarray, positions: np.ndarray, polygons: np.ndarray) -> np.ndarray:
    """Return whether each label's polygon rarely shares a small cell with another polygon."""
    cells = _enumerate_keys(sites, *(positions // _CONTACT_CELL_SIZE).T)
    _, first_indexes = np.unique(_enumerate_keys(cells, polygons), return_index=True)
    is_shared = np.bincount(cells[first_indexes])[cells] > 1
    return (np.bincount(polygons, is_shared) / np.bincount(polygons) < _MAX_CONTACT)[polygons]


def _group_by_block(
    sites: np.ndarray, anchors: np.ndarray, classes: np.ndarray, block_size: int
) -> np.ndarray:
    """Group labels by the block of their anchor. A block with most of a class is quartered."""
    limits = (_MAX_GROUP_FRACTION * np.bincount(classes)).clip(1)[classes]
    groups = _enumerate_keys(sites, *(anchors // block_size).T)
    while block_size > 1:
        class_groups = _enumerate_keys(groups, classes)
        is_too_large = np.bincount(class_groups)[class_groups] > limits
        is_divided = np.isin(groups, groups[is_too_large])
        if not is_divided.any():
            break
        block_size //= 2
        groups = _enumerate_keys(groups, *(anchors // block_size % 2).T * is_divided)
    return groups


def _assign_groups(groups: np.ndarray, classes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return each label's fold. Groups are assigned so that each class is spread evenly."""
    fractions = np.zeros((groups.max() + 1, classes.max() + 1), np.float32)
    np.add.at(fractions, (groups, classes), 1 / np.bincount(classes)[classes])
    order = np.lexsort([rng.random(len(fractions)), -fractions.max(axis=1)])
    # Only large groups can unbalance a class, so the many small ones are dealt out in turn.
    large, small = np.split(order, [32 * FOLD_COUNT])
    totals, folds = np.zeros((FOLD_COUNT, fractions.shape[1])), np.zeros(len(fractions), int)
    for group in large:
        folds[group] = np.argmin(totals @ fractions[group] + 1e-6 * totals.sum(axis=1))
        totals[folds[group]] += fractions[group]
    small = small[np.argsort(fractions[small].argmax(axis=1), kind="stable")]
    folds[small] = np.arange(len(small)) % FOLD_COUNT
    return folds[groups]


def _compute_map_distances(labels: LabelledPixels, map_positions: np.ndarray) -> np.ndarray:
    """Return the distance from each unlabelled map pixel to the nearest label."""
    from scipy.spatial import KDTree

    positions = np.vstack([np.c_[labels.scene_indexes, labels.rows, labels.columns], map_positions])
    points = np.column_stack([_enumerate_keys(positions[:, 0]) * _SEPARATION, positions[:, 1:]])
    distances, _ = KDTree(points[: len(labels)]).query(points[len(labels) :])
    return distances[distances > 0] if distances.any() else np.ones(1)


def _compute_fold_distances(
    sites: np.ndarray, positions: np.ndarray, classes: np.ndarray, folds: np.ndarray
) -> np.ndarray:
    """Return distances from labels to the nearest label of the same class in another fold."""
    from scipy.spatial import KDTree

    points = np.column_stack([_enumerate_keys(sites, classes) * _SEPARATION, positions])
    distances = []
    for fold in np.unique(folds):
        tree = KDTree(points[folds != fold], balanced_tree=False, compact_nodes=False)
        distances.append(tree.query(points[folds == fold], distance_upper_bound=_MAX_DISTANCE)[0])
    return np.concatenate(distances)


def _compare_distances(first: np.ndarray, second: np.ndarray) -> float:
    """Return the Wasserstein distance between two samples of distances, on a log scale."""
    levels = np.linspace(0.005, 0.995, 100)
    first, second = (
        np.quantile(np.log(distances.clip(1, _MAX_DISTANCE)), levels)
        for distances in (first, second)
    )
    return float(np.abs(first - second).mean())


def _enumerate_keys(*keys: np.ndarray) -> np.ndarray:
    """Number the distinct combinations of `keys` from 0."""
    numbers = np.zeros(len(keys[0]), np.int64)
    for key in keys:
        values, ranks = np.unique(key, return_inverse=True)
        numbers = numbers * len(values) + ranks
    return np.unique(numbers, return_inverse=True)[1]
