"""A graph of shift-invariant feature maps, and its execution on a tile.

A feature map holds a feature vector for each pixel of a tile. It is defined as a function of other
maps at fixed offsets. Equal definitions share one map, wherever in the window they occur, so common
subexpression elimination finds all the work that overlapping windows have in common.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

# Takes a row (n_pixels, n_features) of each input map, and returns a row of the output map.
RowFunction = Callable[..., Tensor]

INPUT_MAP_ID = 0

# Costs are in multiply-adds per pixel. They were measured on a CPU, with rows of about 300 pixels.
ACCESS_COST = 6  # of reading or writing one element
CALL_COST = 2000
_CALL_COST_PER_ROW = 10**6


class MapRef(NamedTuple):
    """The feature vector of a map at the offset (y, x) from the upper left corner of a window."""

    map_id: int
    y: int
    x: int


class MapDefinition(NamedTuple):
    """`function` of a row of each of `inputs`, which reads `span` columns per output column."""

    function: RowFunction
    inputs: tuple[MapRef, ...]
    span: int = 1


class Graph:
    """The definitions of feature maps, in topological order. The first map is the input tile.

    Attributes
    ----------
    definitions, feature_counts, costs : list
        Indexed by map id.
    total_cost : int
        The sum of `costs`.
    """

    def __init__(self, channel_count: int, device: torch.device) -> None:
        self.device = device
        self.definitions = [MapDefinition(Tensor.contiguous, ())]
        self.feature_counts = [channel_count]
        self.costs = [0]
        self.total_cost = 0
        self._map_ids = {self.definitions[INPUT_MAP_ID]: INPUT_MAP_ID}

    def apply(
        self,
        function: RowFunction,
        *inputs: MapRef,
        span: int = 1,
        feature_count: int = 0,
        multiply_add_count: int = 0,
    ) -> MapRef:
        """Return a reference to `function` of `inputs`, adding a map unless an equal one exists.

        By default, the result has as many features as the first input.
        """
        top, left = min(ref.y for ref in inputs), min(ref.x for ref in inputs)
        relative_inputs = tuple(MapRef(ref.map_id, ref.y - top, ref.x - left) for ref in inputs)
        definition = MapDefinition(function, relative_inputs, span)
        if definition not in self._map_ids:
            input_counts = [self.feature_counts[ref.map_id] for ref in inputs]
            feature_count = feature_count or input_counts[0]
            access_count = feature_count + sum(input_counts)
            cost = CALL_COST + multiply_add_count + ACCESS_COST * access_count
            self._map_ids[definition] = len(self.definitions)
            self.definitions.append(definition)
            self.feature_counts.append(feature_count)
            self.costs.append(cost)
            self.total_cost += cost
        return MapRef(self._map_ids[definition], top, left)

    def get_feature_count(self, ref: MapRef | None) -> int:
        """Return the number of features of a map, or 0 for None, which stands for padding."""
        return 0 if ref is None else self.feature_counts[ref.map_id]

    def find_operand(self, function: RowFunction, ref: MapRef) -> MapRef | None:
        """Return the operand of `ref` if its map is defined by the unary `function`."""
        definition = self.definitions[ref.map_id]
        if definition.function is not function:
            return None
        return ref._replace(map_id=definition.inputs[0].map_id)

    def sum_costs(self, refs: Iterable[MapRef], first_map_id: int) -> int:
        """Return the cost of the maps that `refs` depend on, from `first_map_id` onwards."""
        required_ids, cost = {ref.map_id for ref in refs}, 0
        for map_id in reversed(range(first_map_id, len(self.definitions))):
            if map_id in required_ids:
                required_ids.update(ref.map_id for ref in self.definitions[map_id].inputs)
                cost += self.costs[map_id]
        return cost


@dataclass
class _ScheduledMap:
    """A feature map, with the extent over which it is computed and the lifetime of its rows."""

    definition: MapDefinition
    feature_count: int
    # The inclusive range of the offsets from a window's corner at which the map is read.
    top: int
    bottom: int
    left: int
    right: int
    # For `run_rows`: row r is computed at tile row r + delay, and last read `lifetime` rows later.
    delay: int = 0
    lifetime: int = 0
    # The ids of the input maps whose rows, or whole tiles, are freed after this map is computed.
    row_releases: list[int] = field(default_factory=list)
    tile_releases: list[int] = field(default_factory=list)


class Program:
    """The maps that `output` depends on, scheduled for execution.

    Attributes
    ----------
    maps : dict
        By map id, in topological order.
    elements_per_column : int
        The peak number of live elements in `run_rows`, per column of the tile.
    elements_per_pixel : int
        The peak number of live elements in `run_tile`, per pixel of the tile.
    max_feature_count : int
        The number of features of the widest tensor in `run_tile`.
    """

    def __init__(self, graph: Graph, output: MapRef) -> None:
        self.output_id = output.map_id
        self.maps = _find_required_maps(graph, output)
        self._pixel_costs = {map_id: graph.costs[map_id] - CALL_COST for map_id in self.maps}
        self.elements_per_column = self._schedule_rows()
        self.elements_per_pixel, self.max_feature_count = self._schedule_tile()

    def estimate_cost(self, height: int, width: int) -> int:
        """Return the cost of `run_rows`. Each map exceeds the output by its own margins."""
        cost = 0
        for map_id, feature_map in self.maps.items():
            row_count = height + feature_map.bottom - feature_map.top
            column_count = width + feature_map.right - feature_map.left
            cost += row_count * (_CALL_COST_PER_ROW + self._pixel_costs[map_id] * column_count)
        return cost

    def run_tile(self, tile: Tensor, height: int, width: int) -> Tensor:
        """Compute the output with one function call per map, which suits a GPU.

        The tile is flattened to one row. The windows that wrap from the end of a tile row to the
        start of the next are computed and discarded.

        Parameters
        ----------
        tile : Tensor of shape (height + window - 1, width + window - 1, n_channels)
        height, width
            The number of windows along each axis.

        Returns
        -------
        Tensor of shape (height, width, n_features)
        """
        row_stride = tile.shape[1]
        output_length = (height - 1) * row_stride + width
        flat_maps = {INPUT_MAP_ID: tile.flatten(0, 1).contiguous()}
        first_pixels = {INPUT_MAP_ID: 0}
        for map_id, feature_map in self.maps.items():
            if map_id == INPUT_MAP_ID:
                continue
            function, inputs, span = feature_map.definition
            first_pixel = feature_map.top * row_stride + feature_map.left
            last_pixel = feature_map.bottom * row_stride + feature_map.right
            length = output_length + last_pixel - first_pixel + span - 1
            arguments = []
            for input_id, y, x in inputs:
                start = first_pixel + y * row_stride + x - first_pixels[input_id]
                arguments.append(_narrow_rows(flat_maps[input_id], start, length))
            flat_maps[map_id], first_pixels[map_id] = function(*arguments), first_pixel
            arguments.clear()  # these views would keep the released maps alive
            for input_id in feature_map.tile_releases:
                del flat_maps[input_id]
        output = flat_maps[self.output_id].contiguous()
        feature_count = output.shape[1]
        strides = row_stride * feature_count, feature_count, 1
        return output.as_strided((height, width, feature_count), strides)

    def run_rows(self, tile: Tensor, height: int, width: int) -> Iterator[Tensor]:
        """Yield the output rows (width, n_features), for the arguments of `run_tile`.

        Rows are streamed through all maps together, which suits a CPU: each is still in the cache
        when it is read, and memory does not depend on the height of the tile.
        """
        buffers: dict[int, dict[int, Tensor]] = {map_id: {} for map_id in self.maps}
        # The loop below runs for every row of every map, so its look-ups are done in advance.
        plan = []
        for map_id, feature_map in self.maps.items():
            reads = [
                (buffers[ref.map_id], ref.y, self._get_input_columns(feature_map, ref, width))
                for ref in feature_map.definition.inputs
            ]
            releases = [
                (buffers[input_id], self.maps[input_id].delay + self.maps[input_id].lifetime)
                for input_id in feature_map.row_releases
            ]
            plan.append((feature_map, buffers[map_id], reads, releases))

        for tile_row_index, tile_row in enumerate(tile):
            for feature_map, buffer, reads, releases in plan:
                row = tile_row_index - feature_map.delay
                if feature_map.top <= row < height + feature_map.bottom:
                    arguments = [
                        source[row + y] if columns is None else source[row + y][columns]
                        for source, y, columns in reads
                    ]
                    if not arguments:  # the input map
                        arguments = [tile_row[feature_map.left :]]
                    buffer[row] = feature_map.definition.function(*arguments)
                for source, age in releases:
                    source.pop(tile_row_index - age, None)
            if buffers[self.output_id]:
                yield buffers[self.output_id].popitem()[1]

    def _get_input_columns(self, consumer: _ScheduledMap, ref: MapRef, width: int) -> slice | None:
        """Return the columns of an input's row that `consumer` reads, or None for all of them."""
        source = self.maps[ref.map_id]
        start = consumer.left + ref.x - source.left
        length = width + consumer.right - consumer.left + consumer.definition.span - 1
        if ref.map_id != INPUT_MAP_ID and length == width + source.right - source.left:
            return None
        return slice(start, start + length)

    def _schedule_rows(self) -> int:
        """Set when `run_rows` computes and frees each row, and return `elements_per_column`."""
        last_consumers = {}
        for consumer in self.maps.values():
            inputs = consumer.definition.inputs
            consumer.delay = max((self.maps[ref.map_id].delay + ref.y for ref in inputs), default=0)
            for ref in inputs:
                source = self.maps[ref.map_id]
                age = consumer.delay - ref.y - source.delay
                if age >= source.lifetime:
                    source.lifetime = age
                    last_consumers[ref.map_id] = consumer
        for map_id, consumer in last_consumers.items():
            consumer.row_releases.append(map_id)
        return sum(entry.feature_count * (entry.lifetime + 1) for entry in self.maps.values())

    def _schedule_tile(self) -> tuple[int, int]:
        """Set when `run_tile` frees each map; return `elements_per_pixel`, `max_feature_count`."""
        last_consumers = {}
        for consumer in self.maps.values():
            for ref in consumer.definition.inputs:
                last_consumers[ref.map_id] = consumer
        for map_id, consumer in last_consumers.items():
            consumer.tile_releases.append(map_id)

        live_count = peak_count = max_feature_count = 0
        for feature_map in self.maps.values():
            # A function may concatenate its inputs into a temporary tensor.
            inputs = feature_map.definition.inputs
            input_count = sum(self.maps[ref.map_id].feature_count for ref in inputs)
            live_count += feature_map.feature_count
            peak_count = max(peak_count, live_count + input_count)
            max_feature_count = max(max_feature_count, input_count, feature_map.feature_count)
            for map_id in feature_map.tile_releases:
                live_count -= self.maps[map_id].feature_count
        return peak_count, max_feature_count


def _find_required_maps(graph: Graph, output: MapRef) -> dict[int, _ScheduledMap]:
    """Return the maps that `output` depends on, each with an extent that covers its consumers."""
    maps: dict[int, _ScheduledMap] = {}

    def require_extent(map_id: int, top: int, bottom: int, left: int, right: int) -> None:
        if map_id not in maps:
            definition, feature_count = graph.definitions[map_id], graph.feature_counts[map_id]
            maps[map_id] = _ScheduledMap(definition, feature_count, top, bottom, left, right)
        entry = maps[map_id]
        entry.top, entry.bottom = min(entry.top, top), max(entry.bottom, bottom)
        entry.left, entry.right = min(entry.left, left), max(entry.right, right)

    require_extent(output.map_id, output.y, output.y, output.x, output.x)
    for map_id in range(output.map_id, INPUT_MAP_ID, -1):
        if map_id not in maps:
            continue
        consumer = maps[map_id]
        right = consumer.right + consumer.definition.span - 1
        for input_id, y, x in consumer.definition.inputs:
            top, bottom = consumer.top + y, consumer.bottom + y
            require_extent(input_id, top, bottom, consumer.left + x, right + x)
    return dict(sorted(maps.items()))


def _narrow_rows(tensor: Tensor, start: int, length: int) -> Tensor:
    return tensor if len(tensor) == length else tensor.narrow(0, start, length)
