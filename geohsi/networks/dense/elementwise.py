"""Dense rules for operations that do not combine positions: views and per-position arithmetic."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import torch
from torch import Tag, Tensor

from .graph import Graph, RowFunction
from .recording import (
    EXAMPLE_BATCH_SIZE,
    BatchDependentInt,
    Operation,
    UnsupportedOperationError,
    Variable,
    map_nested,
)
from .symbolic import FlattenOutput, SymbolicTensor, apply_per_position

SymbolTable = Mapping[Variable, SymbolicTensor]  # the variables that are stored in feature maps

REARRANGEMENTS = {
    *("reshape", "reshape_as", "view_as", "flatten", "unflatten", "squeeze", "unsqueeze"),
    *("permute", "transpose", "movedim", "moveaxis", "swapaxes", "swapdims", "mT"),
    *("slice", "select", "narrow", "index", "index_select", "unfold", "flip", "roll", "rot90"),
    *("split", "split_with_sizes", "chunk", "tensor_split", "unbind", "channel_shuffle"),
    *("cat", "concat", "concatenate", "stack", "expand", "expand_as", "repeat"),
    *("pad", "constant_pad_nd"),
}
COPIES = {"clone", "contiguous"}
AXISWISE_OPERATORS = {"softmax", "log_softmax", "layer_norm", "linear", "linalg_vector_norm"}

_UNTAGGED_POINTWISE_OPERATORS = {
    *("relu6", "selu", "celu", "elu", "hardswish", "log_sigmoid", "prelu"),
    *("where", "to", "batch_norm"),
}
_BATCH_AXIS_MESSAGE = "The operation combines different windows of the batch."


def is_pointwise(operation: Operation) -> bool:
    """Return whether each output element depends only on the input elements at its index."""
    is_tagged = Tag.pointwise in operation.function.tags
    return is_tagged or operation.name in _UNTAGGED_POINTWISE_OPERATORS


def compile_rearrangement(operation: Operation, symbols: SymbolTable) -> list[SymbolicTensor]:
    """Apply one of `REARRANGEMENTS` to the references and to the feature indexes of its inputs."""
    if operation["value"]:
        raise UnsupportedOperationError(f"The padding value must be 0, got {operation['value']}.")
    batched_refs, batched_indexes = {}, {}
    for variable in operation.inputs:
        if variable in symbols:
            tensor = symbols[variable]
            refs = tensor.refs.expand(tensor.shape)
            feature_indexes = tensor.feature_indexes.expand(tensor.shape)
            # The second window is negated, to detect elements that move between windows.
            batched_refs[variable] = torch.stack([refs, -refs])
            batched_indexes[variable] = torch.stack([feature_indexes, feature_indexes])

    output_refs = _call_on_integers(operation, batched_refs)
    output_indexes = _call_on_integers(operation, batched_indexes)
    outputs = []
    for refs, feature_indexes in zip(output_refs, output_indexes, strict=True):
        if not refs.any() or (refs[0] < 0).any() or not torch.equal(refs[0], -refs[1]):
            raise UnsupportedOperationError(_BATCH_AXIS_MESSAGE)
        outputs.append(SymbolicTensor.from_elements(refs[0], feature_indexes[0]))
    return outputs


def compile_pointwise(graph: Graph, operation: Operation, symbols: SymbolTable) -> SymbolicTensor:
    """Apply a pointwise operation to rows, with its constants flattened like the features."""
    shape = operation.outputs[0].shape
    function, arguments = _lower_to_broadcasting(operation)
    operands = {variable: symbols[variable] for variable in operation.inputs if variable in symbols}
    feature_axes = _select_feature_axes(list(operands.values()), shape)

    def flatten_argument(argument: Any) -> Any:
        if argument in operands:
            return argument
        return _flatten_constant(_get_constant(argument), shape, feature_axes)

    arguments = map_nested(flatten_argument, arguments, (Variable, Tensor))

    def compute_row(*rows: Tensor) -> Tensor:
        rows_by_variable = dict(zip(operands, rows, strict=True))
        return function(**map_nested(rows_by_variable.get, arguments, Variable))

    operand_refs = [
        replace(tensor, shape=shape).gather_features(graph, feature_axes)
        for tensor in operands.values()
    ]
    varies_with_position = [len(refs.unique()) > 1 for refs in operand_refs]
    if any(varies_with_position) and not all(varies_with_position):
        raise UnsupportedOperationError(
            "An operand, such as a gate, is broadcast over the window, so no result is shared."
        )
    # The rule for max pooling recognises a ReLU by the identity of its function.
    row_function: RowFunction = torch.relu if operation.name == "relu" else compute_row
    feature_count = prod(shape[axis] for axis in feature_axes)
    refs = apply_per_position(graph, row_function, *operand_refs, feature_count=feature_count)
    return SymbolicTensor.from_refs(shape, refs, feature_axes)


def compile_axiswise(graph: Graph, operation: Operation, symbols: SymbolTable) -> SymbolicTensor:
    """Apply one of `AXISWISE_OPERATORS` to rows, as batches of windows with a single position."""
    tensor, shape = symbols[operation.inputs[0]], operation.outputs[0].shape
    if operation.name == "layer_norm":
        dims: Any = range(-len(operation["normalized_shape"]), 0)
    elif "dim" in operation.arguments or operation.name == "linalg_vector_norm":
        dims = operation["dim"]
    else:
        dims = -1
    position_axes = tensor.position_axes
    combines_positions = not set(position_axes).isdisjoint(to_window_axes(dims, len(tensor.shape)))
    if combines_positions or len(operation.inputs) > 1 or len(shape) != len(tensor.shape):
        raise UnsupportedOperationError("The operation does not act on one position at a time.")
    feature_axes = [axis for axis in range(len(shape)) if axis not in position_axes]
    position_shape = [size if axis in feature_axes else 1 for axis, size in enumerate(tensor.shape)]

    def compute_row(row: Tensor) -> Tensor:
        batch = row.view(-1, *position_shape)
        return operation.function(**map_nested(lambda _: batch, operation.arguments, Variable))

    feature_count = prod(shape[axis] for axis in feature_axes)
    refs = apply_per_position(
        graph,
        FlattenOutput(compute_row),
        tensor.gather_features(graph, feature_axes),
        feature_count=feature_count,
        multiply_add_count=operation.multiply_add_count * feature_count // prod(shape),
    )
    return SymbolicTensor.from_refs(shape, refs, feature_axes)


def to_window_axes(dims: Any, window_ndim: int) -> list[int]:
    """Convert the `dim` argument for a batch to sorted axes of one window."""
    if isinstance(dims, int):
        dims = [dims]
    # No dimensions means all of them, the batch axis included.
    if not dims or any(dim % (window_ndim + 1) == 0 for dim in dims):
        raise UnsupportedOperationError(_BATCH_AXIS_MESSAGE)
    return sorted(dim % (window_ndim + 1) - 1 for dim in dims)


def compute_scale_and_shift(batch_norm: Operation) -> tuple[Tensor, Tensor]:
    """Return the per-channel affine transform that a batch normalisation applies."""
    if batch_norm["training"] or len(batch_norm.inputs) > 1:
        raise UnsupportedOperationError("The batch normalisation has no constant statistics.")
    weight = 1 if batch_norm["weight"] is None else batch_norm["weight"]
    bias = 0 if batch_norm["bias"] is None else batch_norm["bias"]
    scale = weight / (batch_norm["running_var"] + batch_norm["eps"]).sqrt()
    return scale, bias - batch_norm["running_mean"] * scale


def _call_on_integers(operation: Operation, inputs: dict[Variable, Tensor]) -> Sequence[Tensor]:
    """Return the outputs of a rearrangement, with integer tensors instead of its variables."""

    def convert_argument(argument: Any) -> Any:
        if isinstance(argument, BatchDependentInt):
            return argument.evaluate(EXAMPLE_BATCH_SIZE)
        if argument in inputs:
            return inputs[argument]
        constant = _get_constant(argument).cpu()
        if "index" in operation.name:
            return constant
        if constant.any():
            raise UnsupportedOperationError("A non-zero constant is concatenated with the maps.")
        return constant.long()

    types = Variable, Tensor, BatchDependentInt
    try:
        result = operation.function(**map_nested(convert_argument, operation.arguments, types))
    except RuntimeError as error:
        raise UnsupportedOperationError("The operator does not accept integers.") from error
    return [result] if isinstance(result, Tensor) else result


def _select_feature_axes(operands: list[SymbolicTensor], shape: Sequence[int]) -> list[int]:
    """Return the feature axes of a pointwise result, in the order of its widest operand."""
    if any(len(tensor.shape) != len(shape) for tensor in operands):
        raise UnsupportedOperationError(_BATCH_AXIS_MESSAGE)
    position_axes = {axis for tensor in operands for axis in tensor.position_axes}
    feature_axes = []
    for tensor in sorted(operands, key=lambda tensor: -tensor.feature_indexes.numel()):
        feature_axes += tensor.feature_axes
    if position_axes.intersection(feature_axes):
        raise UnsupportedOperationError(
            "An axis is a position axis of one operand and a feature axis of another."
        )
    for axis, size in enumerate(shape):
        if size > 1 and axis not in position_axes:  # a constant may broadcast a new axis
            feature_axes.append(axis)
    return list(dict.fromkeys(feature_axes))


def _lower_to_broadcasting(operation: Operation) -> tuple[Any, dict[str, Any]]:
    """Return an equivalent function and arguments, in which per-channel weights broadcast."""
    channel_shape = [-1] + [1] * (len(operation.outputs[0].shape) - 1)
    if operation.name == "batch_norm":
        scale, shift = (vector.view(channel_shape) for vector in compute_scale_and_shift(operation))
        return torch.addcmul, {"input": shift, "tensor1": operation["input"], "tensor2": scale}
    if operation.name == "prelu":
        slope = _get_constant(operation["weight"]).view(channel_shape)
        return torch.ops.aten._prelu_kernel.default, {"self": operation["self"], "weight": slope}
    return operation.function, operation.arguments


def _get_constant(argument: Variable | Tensor) -> Tensor:
    if not isinstance(argument, Variable):
        return argument
    if argument.depends_on_input:
        raise UnsupportedOperationError("An input is not stored in feature maps.")
    return argument.example


def _flatten_constant(
    constant: Tensor, shape: Sequence[int], feature_axes: Sequence[int]
) -> Tensor:
    """Convert a constant that broadcasts against windows to one that broadcasts against rows."""
    if constant.ndim == 0:
        return constant
    expanded = constant.expand(EXAMPLE_BATCH_SIZE, *shape)
    feature_dims = [axis + 1 for axis in feature_axes]
    other_dims = [dim for dim in range(expanded.ndim) if dim not in feature_dims]
    for dim in other_dims:
        first = expanded.narrow(dim, 0, 1)
        is_broadcast = expanded.stride(dim) == 0 or expanded.shape[dim] == 1
        if not is_broadcast and (expanded != first).any():
            raise UnsupportedOperationError("A constant differs between positions.")
        expanded = first
    return expanded.permute(*other_dims, *feature_dims).flatten().contiguous()
