"""Region merging on an image of features.

Every pixel starts as a region. In each round, all regions below a size threshold look for their
cheapest neighbour at once, and the threshold then doubles. No step ranks the merges of the whole
image, so a region depends only on its surroundings, and tiles with a halo agree with each other.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

_FINAL_THRESHOLD = 0.7  # times the requested size, which is then about the mean size
_FORCED_MERGE_FRACTION = 0.25  # of the threshold
_MIN_THRESHOLD = 1.5  # pixels
# Added to each squared distance, so that size and border length decide in uniform areas.
_DISTANCE_OFFSET = np.float32(0.02)
_BATCH_SIZE = 2**13  # borders; their features stay in the cache


@dataclass(frozen=True)
class _RegionGraph:
    """A region adjacency graph.

    Attributes
    ----------
    means : ndarray of shape (region_count, feature_count)
    sizes : ndarray of shape (region_count,)
        In pixels.
    first, second, lengths : ndarray of shape (border_count,)
        The regions on the two sides of each border, and its length in pixels.
    """

    means: np.ndarray
    sizes: np.ndarray
    first: np.ndarray
    second: np.ndarray
    lengths: np.ndarray

    @classmethod
    def from_pixels(cls, features: np.ndarray, is_valid: np.ndarray) -> Self:
        """Return the graph of the 4-connected pixels of `features` (y, x, feature)."""
        indexes = np.arange(is_valid.size).reshape(is_valid.shape)
        left = indexes[:, :-1][is_valid[:, :-1] & is_valid[:, 1:]]
        upper = indexes[:-1][is_valid[:-1] & is_valid[1:]]
        first = np.concatenate([left, upper])
        second = np.concatenate([left + 1, upper + is_valid.shape[1]])
        sizes, lengths = np.ones(is_valid.size, np.float32), np.ones(len(first), np.float32)
        return cls(features.reshape(is_valid.size, -1), sizes, first, second, lengths)

    def compute_costs(self) -> np.ndarray:
        """Return Ward's criterion for each border, divided by the square root of its length."""
        costs = np.empty(len(self.first), np.float32)
        for start in range(0, len(costs), _BATCH_SIZE):
            batch = slice(start, start + _BATCH_SIZE)
            first, second = self.first[batch], self.second[batch]
            differences = self.means.take(first, axis=0) - self.means.take(second, axis=0)
            distances = np.einsum("bf,bf->b", differences, differences) + _DISTANCE_OFFSET
            inverse_sizes = 1 / self.sizes.take(first) + 1 / self.sizes.take(second)
            costs[batch] = distances / inverse_sizes
        return costs / np.sqrt(self.lengths)

    def find_cheapest_neighbours(self) -> np.ndarray:
        """Return each region's cheapest neighbour, or the region itself if it has none."""
        # Positive floats sort like their bits. The low bits hold the border and so break ties.
        keys = self.compute_costs().view(np.int32).astype(np.int64)
        keys <<= 32
        keys |= np.arange(len(keys))
        no_border = np.iinfo(np.int64).max
        lowest_keys = np.full(len(self.sizes), no_border)
        np.minimum.at(lowest_keys, self.first, keys)
        np.minimum.at(lowest_keys, self.second, keys)

        regions = np.flatnonzero(lowest_keys != no_border)
        borders = lowest_keys[regions] & 0xFFFFFFFF
        neighbours = np.arange(len(self.sizes))
        neighbours[regions] = self.first[borders] + self.second[borders] - regions
        return neighbours

    def merge(self, groups: np.ndarray, group_count: int) -> Self:
        """Return the graph in which the regions of each of `groups` are one."""
        from scipy.sparse import csc_array, csr_array

        sizes = np.bincount(groups, self.sizes).astype(np.float32)
        weights = csc_array((self.sizes / sizes[groups], groups, np.arange(len(groups) + 1)))
        first, second = groups.take(self.first), groups.take(self.second)
        kept = np.flatnonzero(first != second)
        first, second = first.take(kept), second.take(kept)
        pairs = np.minimum(first, second), np.maximum(first, second)
        # The conversion adds up the lengths of the borders between the same two groups.
        borders = csr_array((self.lengths.take(kept), pairs), (group_count, group_count)).tocoo()
        return type(self)(weights @ self.means, sizes, borders.row, borders.col, borders.data)


def merge_regions(features: np.ndarray, size: int) -> np.ndarray:
    """Segment an image into 4-connected regions of about `size` pixels.

    A region below the threshold merges with its cheapest neighbour if that choice is mutual. One
    that is far below it merges in any case. Two regions above the threshold never merge.

    Parameters
    ----------
    features : ndarray of shape (height, width, feature_count)
        Float32 with a total variance of about 1, and NaN in the pixels without data.
    size : int
        The mean number of pixels in a region.

    Returns
    -------
    ndarray of shape (height, width)
        A positive label for each region, and 0 for the pixels without data.
    """
    is_valid = np.isfinite(np.einsum("yxf->yx", features))
    graph = _RegionGraph.from_pixels(features, is_valid)
    final_threshold = _FINAL_THRESHOLD * size
    threshold = min(_MIN_THRESHOLD, final_threshold)
    groups_by_round = []
    while True:
        groups, group_count = _group_regions(graph, threshold)
        if group_count == len(groups) and threshold == final_threshold:
            break
        graph = graph.merge(groups, group_count)
        groups_by_round.append(groups)
        threshold = min(2 * threshold, final_threshold)

    labels = np.arange(1, group_count + 1)
    for groups in reversed(groups_by_round):
        labels = labels.take(groups)
    return labels.reshape(is_valid.shape) * is_valid


def _group_regions(graph: _RegionGraph, threshold: float) -> tuple[np.ndarray, int]:
    """Return the group of each region in one round of merging, and the number of groups."""
    neighbours = graph.find_cheapest_neighbours()
    regions = np.arange(len(neighbours))
    is_mutual = neighbours.take(neighbours) == regions
    is_forced = graph.sizes < max(_FORCED_MERGE_FRACTION * threshold, _MIN_THRESHOLD)
    is_merging = (graph.sizes < threshold) & (is_mutual | is_forced)

    # The links form trees, except that two regions may link to each other. The first is the root.
    parents = np.where(is_merging, neighbours, regions)
    is_root = (parents.take(parents) == regions) & (regions <= parents)
    parents = np.where(is_root, regions, parents)
    while not is_root.take(parents).all():
        parents = parents.take(parents)
    root_numbers = is_root.cumsum()
    return root_numbers.take(parents) - 1, int(root_numbers[-1])
