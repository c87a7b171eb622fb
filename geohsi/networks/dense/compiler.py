"""Compiling a recorded forward pass to a program of feature maps.

An operation can be evaluated densely if its inputs are, and if it has a rule. Each padded layer
reduces the work that positions share, so the dense part ends where the estimated total cost is
lowest. The remaining operations are replayed on windows that are gathered from the last maps.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..onednn import PackedLinear
from ..window_adapter import BatchIndex, run_in_batches
from .convolution import FusedLayer, compile_convolution, compile_linear
from .elementwise import (
    AXISWISE_OPERATORS,
    COPIES,
    REARRANGEMENTS,
    SymbolTable,
    compile_axiswise,
    compile_pointwise,
    compile_rearrangement,
    is_pointwise,
)
from .graph import ACCESS_COST, CALL_COST, Graph, MapRef, Program
from .kernels import count_effective_channels
from .pooling import compile_pooling, is_pooling
from .recording import (
    CONVOLUTIONS,
    BatchDependentInt,
    Operation,
    Recording,
    UnsupportedOperationError,
    Variable,
    find_nested,
    map_nested,
)
from .symbolic import Gather, SymbolicTensor, drop_padding, unpack_refs

Consumers = Mapping[Variable, list[Operation | None]]  # None stands for the network's caller

_DATA_MOVEMENTS = REARRANGEMENTS | COPIES
_WINDOWED_COST_FACTOR = 1.3  # of a multiply-add on small windows, relative to one on long rows
_MAX_COST_RATIO = 3  # of an operation's dense to its windowed cost; later savings may offset it
_COST_TOLERANCE = 0.08  # the relative error of the cost model, within which dense is preferred

# The size of a replayed batch's largest tensor: it must fit a CPU's cache, and saturate a GPU.
_CPU_BATCH_ELEMENTS = 2**19
_GPU_BATCH_ELEMENTS = 2**27
_MIN_BATCH_SIZE = 8


@dataclass(frozen=True)
class CompiledNetwork:
    """The result of `compile_recording`.

    Attributes
    ----------
    program
        Computes the logits.
    dense_fraction
        The fraction of the network's arithmetic that is evaluated densely.
    first_windowed_operation
        A description of the first arithmetic operation that runs on windows, if there is one.
    """

    program: Program
    dense_fraction: float
    first_windowed_operation: str | None


@dataclass(frozen=True)
class _Stage:
    """An operation with those that are fused into it, their outputs and the cost of their maps."""

    operations: list[Operation]
    outputs: dict[Variable, SymbolicTensor]
    cost: int


def compile_recording(recording: Recording) -> CompiledNetwork:
    """Split a forward pass into a dense part and a replayed part, and build their program."""
    windows, operations = recording.windows, recording.operations
    channel_count, window = windows.shape[:2]
    graph = Graph(channel_count, windows.example.device)
    consumers: Consumers = defaultdict(list, {recording.logits: [None]})
    for operation in operations:
        for variable in operation.inputs:
            consumers[variable].append(operation)

    symbols = {windows: SymbolicTensor.from_window(channel_count, window)}
    stages = list(_compile_stages(graph, operations, symbols, consumers))
    stages = stages[: _select_stage_count(stages, operations, symbols, consumers)]
    dense_operations = set()
    for stage in stages:
        symbols |= stage.outputs
        dense_operations.update(stage.operations)

    remaining = [operation for operation in operations if operation not in dense_operations]
    replay = _WindowReplay(graph, symbols, remaining, recording.logits)
    logits = graph.apply(
        replay,
        *replay.inputs,
        feature_count=recording.logits.size,
        multiply_add_count=_sum_windowed_costs(remaining),
    )

    total_arithmetic = _count_arithmetic(operations)
    windowed = _find_windowed_operations(remaining, replay, total_arithmetic)
    dense_fraction = 1 - _count_arithmetic(windowed) / max(total_arithmetic, 1)
    descriptions = (
        operation.description
        for operation in windowed
        if operation.inputs and operation.name not in _DATA_MOVEMENTS
    )
    return CompiledNetwork(Program(graph, logits), dense_fraction, next(descriptions, None))


def _compile_stages(
    graph: Graph, operations: list[Operation], inputs: SymbolTable, consumers: Consumers
) -> Iterator[_Stage]:
    """Yield a stage for each operation that has a rule and is not far slower when dense."""
    symbols = dict(inputs)
    for operation in operations:
        # An operation that was fused into an earlier one is skipped, as its input has no symbol.
        fused_operations = _find_fusable_operations(operation, consumers)
        first_map_id = len(graph.definitions)
        try:
            tensors = _apply_rule(graph, fused_operations, symbols, consumers)
        except UnsupportedOperationError:
            continue
        packed_refs = [ref for tensor in tensors for ref in tensor.refs.unique().tolist()]
        cost = graph.sum_costs(drop_padding(unpack_refs(packed_refs)), first_map_id)
        gather_cost = sum(
            _estimate_gather_cost(variable, symbols[variable])
            for variable in operation.inputs
            if variable in symbols
        )
        if cost <= _MAX_COST_RATIO * _sum_windowed_costs(fused_operations) + gather_cost:
            outputs = dict(zip(fused_operations[-1].outputs, tensors, strict=False))
            symbols |= outputs
            yield _Stage(fused_operations, outputs, cost)


def _find_fusable_operations(operation: Operation, consumers: Consumers) -> list[Operation]:
    """Return `operation`, and the batch normalisation and ReLU that can be fused into it."""
    operations = [operation]
    is_flat_linear = operation.name == "linear" and operation.outputs[0].example.ndim == 2
    if operation.name in CONVOLUTIONS or is_flat_linear:
        for name in ("batch_norm", "relu"):
            candidates = consumers[operations[-1].outputs[0]]
            consumer = candidates[0] if len(candidates) == 1 else None
            if consumer is not None and consumer.name == name and not consumer.is_aliased:
                operations.append(consumer)
    return operations


def _apply_rule(
    graph: Graph, fused_operations: list[Operation], symbols: SymbolTable, consumers: Consumers
) -> list[SymbolicTensor]:
    """Return the symbolic outputs of the operations, adding their maps to `graph`."""
    operation = fused_operations[0]
    operands = [variable for variable in operation.inputs if variable.depends_on_input]
    if operation.is_aliased:
        raise UnsupportedOperationError("The operation uses an aliased storage.")
    if not operands or any(variable not in symbols for variable in operands):
        raise UnsupportedOperationError("The inputs are not stored in feature maps.")
    if not all(output.is_batched and output.size > 0 for output in operation.outputs):
        raise UnsupportedOperationError("An output is empty, or has no batch axis.")
    if operation.name in REARRANGEMENTS:
        return compile_rearrangement(operation, symbols)
    if any(consumers[output] for output in operation.outputs[1:]):
        raise UnsupportedOperationError("A second output, such as the indexes of maxima, is used.")

    tensor = symbols[operands[0]]
    if operation.name in COPIES:
        return [tensor]
    if operation.name in CONVOLUTIONS:
        layer = FusedLayer.from_operations(fused_operations)
        return [compile_convolution(graph, operation, tensor, layer)]
    if operation.name == "linear" and tensor.feature_axes in ([], [len(tensor.shape) - 1]):
        layer = FusedLayer.from_operations(fused_operations)
        return [compile_linear(graph, operation, tensor, layer)]
    if operation.name in AXISWISE_OPERATORS:
        return [compile_axiswise(graph, operation, symbols)]
    if is_pooling(operation):
        return [compile_pooling(graph, operation, tensor)]
    if is_pointwise(operation):
        return [compile_pointwise(graph, operation, symbols)]
    raise UnsupportedOperationError(f"The operator {operation.name} has no dense rule.")


def _select_stage_count(
    stages: list[_Stage], operations: list[Operation], inputs: SymbolTable, consumers: Consumers
) -> int:
    """Return the largest number of dense stages whose total cost is close to the minimum."""
    symbols = dict(inputs)
    pending_consumers = {variable: set(consumers[variable]) for variable in inputs}
    compute_cost = _sum_windowed_costs(operations)
    total_costs = []
    for stage in [_Stage([], {}, 0), *stages]:
        symbols |= stage.outputs
        pending_consumers |= {variable: set(consumers[variable]) for variable in stage.outputs}
        for variable in list(pending_consumers):
            pending_consumers[variable].difference_update(stage.operations)
            if not pending_consumers[variable]:
                del pending_consumers[variable]
        compute_cost += stage.cost - _sum_windowed_costs(stage.operations)
        gather_cost = sum(
            _estimate_gather_cost(variable, symbols[variable]) for variable in pending_consumers
        )
        total_costs.append(compute_cost + gather_cost)
    max_cost = (1 + _COST_TOLERANCE) * min(total_costs)
    return max(count for count, cost in enumerate(total_costs) if cost <= max_cost)


def _estimate_gather_cost(variable: Variable, tensor: SymbolicTensor) -> int:
    """Return the cost of copying a variable from its maps into a window."""
    position_count = variable.size // tensor.feature_indexes.numel()
    return 2 * ACCESS_COST * variable.size + CALL_COST // 4 * position_count


def _estimate_windowed_cost(operation: Operation) -> int:
    """Return the cost of an operation that runs on each window separately."""
    if operation.name in REARRANGEMENTS:
        return 0
    multiply_add_count = operation.multiply_add_count
    if operation.name in CONVOLUTIONS and isinstance(operation["weight"], Tensor):
        output_channels, channels_per_group = operation["weight"].shape[:2]
        effective_channels = count_effective_channels(
            output_channels, channels_per_group, operation["groups"]
        )
        multiply_add_count = multiply_add_count * effective_channels // output_channels
    access_count = sum(variable.size for variable in (*operation.inputs, *operation.outputs))
    return CALL_COST + int(_WINDOWED_COST_FACTOR * multiply_add_count) + ACCESS_COST * access_count


def _sum_windowed_costs(operations: Iterable[Operation]) -> int:
    return sum(_estimate_windowed_cost(operation) for operation in operations)


def _count_arithmetic(operations: Iterable[Operation]) -> int:
    """Count multiply-adds per window, or output elements for operations without weights."""
    return sum(
        operation.multiply_add_count or operation.outputs[0].size
        for operation in operations
        if operation.name not in _DATA_MOVEMENTS
    )


def _find_windowed_operations(
    operations: list[Operation], replay: "_WindowReplay", total_arithmetic: int
) -> list[Operation]:
    """Return the replayed operations that are reported as not dense.

    A head on a single position repeats no work, so it counts as dense unless it dominates the cost.
    """
    is_dominant = 2 * _count_arithmetic(operations) > total_arithmetic
    windowed_variables = {
        variable
        for variable, gather in replay.gathers.items()
        if is_dominant or len(gather.refs) > 1
    }
    windowed_operations = []
    for operation in operations:
        may_alias_windows = operation.is_aliased and len(windowed_variables) > 0
        if may_alias_windows or windowed_variables.intersection(operation.inputs):
            windowed_variables.update(operation.outputs)
            windowed_operations.append(operation)
    return windowed_operations


class _WindowGather:
    """Assembles a batch of one variable from rows of maps, with its features last in memory."""

    def __init__(self, graph: Graph, tensor: SymbolicTensor, dtype: torch.dtype) -> None:
        feature_axes = tensor.feature_axes
        if tensor.position_axes:  # gathering each position's features first is shared work
            refs = tensor.gather_features(graph, feature_axes)
            tensor = SymbolicTensor.from_refs(tensor.shape, refs, feature_axes)
        axes = range(len(tensor.shape))
        memory_order = [axis for axis in axes if axis not in feature_axes] + feature_axes
        refs, source_indexes, feature_indexes = tensor.find_sources(memory_order)
        operands = unpack_refs(refs.flatten().tolist())
        source_sizes = tuple(graph.get_feature_count(ref) for ref in operands)
        self.refs = drop_padding(operands)
        self.gather = Gather(source_indexes, feature_indexes, source_sizes, graph.device)
        self.memory_shape = [tensor.shape[axis] for axis in memory_order]
        self.permutation = [0] + [memory_order.index(axis) + 1 for axis in axes]
        self.dtype = dtype

    def __call__(self, rows: dict[MapRef, Tensor]) -> Tensor:
        batch = self.gather(*(rows[ref] for ref in self.refs)).to(self.dtype).contiguous()
        return batch.view(len(batch), *self.memory_shape).permute(self.permutation)


class _ReplayCall(NamedTuple):
    """An operation that is prepared for replay."""

    function: Any
    constant_arguments: dict[str, Any]
    dynamic_arguments: dict[str, Any]  # these contain variables, or depend on the batch size
    outputs: list[Variable]
    releases: list[Variable]  # the inputs that no later call reads


class _WindowReplay:
    """A row function that runs `operations` on batches of windows, and returns their logits."""

    def __init__(
        self, graph: Graph, symbols: SymbolTable, operations: Sequence[Operation], logits: Variable
    ) -> None:
        last_consumers: dict[Variable, Operation | None] = {}
        for operation in operations:
            last_consumers |= dict.fromkeys(operation.inputs, operation)
        last_consumers[logits] = None
        self.logits = logits
        self.gathers = {
            variable: _WindowGather(graph, symbols[variable], variable.example.dtype)
            for variable in last_consumers
            if variable in symbols
        }
        refs = [ref for gather in self.gathers.values() for ref in gather.refs]
        self.inputs = list(dict.fromkeys(refs))
        self.calls = [_prepare_call(operation, last_consumers) for operation in operations]

        outputs = [variable for call in self.calls for variable in call.outputs]
        max_size = max(variable.size for variable in (*last_consumers, *outputs))
        element_count = _CPU_BATCH_ELEMENTS if graph.device.type == "cpu" else _GPU_BATCH_ELEMENTS
        self.batch_size = max(element_count // max(max_size, 1), _MIN_BATCH_SIZE)

    def __call__(self, *rows: Tensor) -> Tensor:
        def compute_logits(index: BatchIndex) -> Tensor:
            pairs = zip(self.inputs, rows, strict=True)
            return self._run_batch({ref: row[index] for ref, row in pairs})

        return run_in_batches(compute_logits, len(rows[0]), self.batch_size)

    def _run_batch(self, rows: dict[MapRef, Tensor]) -> Tensor:
        values = {variable: gather(rows) for variable, gather in self.gathers.items()}
        batch_size = len(rows[self.inputs[0]])

        def resolve_argument(argument: Variable | BatchDependentInt) -> Any:
            if isinstance(argument, Variable):
                return values[argument]
            return argument.evaluate(batch_size)

        types = Variable, BatchDependentInt
        for function, constant_arguments, dynamic_arguments, outputs, releases in self.calls:
            result = function(
                **constant_arguments, **map_nested(resolve_argument, dynamic_arguments, types)
            )
            tensors = [result] if isinstance(result, Tensor) else result
            values.update(zip(outputs, tensors, strict=True))
            for variable in releases:
                values.pop(variable, None)
        return values[self.logits]


def _prepare_call(
    operation: Operation, last_consumers: Mapping[Variable, Operation | None]
) -> _ReplayCall:
    """Split an operation's arguments, and substitute a faster equivalent if there is one."""
    releases = [variable for variable in operation.inputs if last_consumers[variable] is operation]
    is_linear = operation.name == "linear" and operation.inputs == [operation["input"]]
    if is_linear and operation["weight"].ndim == 2:
        linear = PackedLinear(operation["weight"], operation["bias"])
        return _ReplayCall(linear, {}, {"rows": operation["input"]}, operation.outputs, releases)
    if not any(output in last_consumers for output in operation.outputs[1:]):
        operation = _drop_index_output(operation)
    constant_arguments, dynamic_arguments = {}, {}
    for name, argument in operation.arguments.items():
        if find_nested(argument, (Variable, BatchDependentInt)):
            dynamic_arguments[name] = argument
        else:
            constant_arguments[name] = argument
    return _ReplayCall(
        operation.function, constant_arguments, dynamic_arguments, operation.outputs, releases
    )


def _drop_index_output(operation: Operation) -> Operation:
    """Replace `max` or `min` along a dimension by `amax` or `amin`, which are much faster."""
    if operation.name not in ("max", "min") or list(operation.arguments)[:2] != ["self", "dim"]:
        return operation
    function = torch.ops.aten.amax if operation.name == "max" else torch.ops.aten.amin
    arguments = operation.arguments | {"dim": [operation["dim"]]}
    outputs = operation.outputs[:1]
    return replace(operation, function=function.default, arguments=arguments, outputs=outputs)
