"""Recording a network's forward pass as a list of ATen operations, valid for any batch size.

The network is executed, so it may contain arbitrary Python. It runs on a batch of two windows and
on a batch of three. An integer argument that differs between the two passes is taken to be a
linear function of the batch size.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any, NamedTuple, Self

import torch
from torch import Tag, Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

CONVOLUTIONS = {"conv1d", "conv2d", "conv3d"}
EXAMPLE_BATCH_SIZE = 2
RECORDED_WINDOW_COUNT = 2 * EXAMPLE_BATCH_SIZE + 1

_MATRIX_PRODUCTS = {"linear", "matmul", "mm", "bmm", "einsum", "scaled_dot_product_attention"}
_EXPORT_METHODS = {"numpy", "tolist", "__array__", "__dlpack__"}
_UNTAGGED_DYNAMIC_SHAPES = {"argwhere", "nonzero_numpy", "unique_dim_consecutive"}
_BATCH_DEPENDENCE_MESSAGE = "its operations depend on the batch size"


class UnsupportedOperationError(TypeError):
    """A network, or one of its operations, cannot be evaluated densely."""


class DataDependenceError(UnsupportedOperationError):
    """The network reads tensor values in Python, so a recording is not valid for other inputs."""

    def __str__(self) -> str:
        return "it reads tensor values in Python"


@dataclass(eq=False)
class Variable:
    """A tensor that is computed during the forward pass.

    Attributes
    ----------
    example
        Its value for a batch of `EXAMPLE_BATCH_SIZE` windows.
    depends_on_input
        Whether it depends on the values of the windows, and not only on their number.
    is_batched
        Whether its first axis, and no other, is the batch axis.
    """

    example: Tensor
    depends_on_input: bool = False
    is_batched: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape without the batch axis."""
        return tuple(self.example.shape[1:])

    @property
    def size(self) -> int:
        """The number of elements per window."""
        return self.example.numel() // EXAMPLE_BATCH_SIZE


@dataclass(frozen=True)
class BatchDependentInt:
    """An integer argument that is a linear function of the batch size."""

    slope: int
    intercept: int

    def evaluate(self, batch_size: int) -> int:
        """Return the argument's value for `batch_size`."""
        return self.slope * batch_size + self.intercept


@dataclass(frozen=True, eq=False)
class Operation:
    """One call of an ATen operator.

    Attributes
    ----------
    function
        The operator overload.
    arguments
        By name. Tensors that the forward pass computes are replaced by `Variable` objects.
    outputs
        A variable for each returned tensor.
    module_name
        The qualified name of the innermost module that made the call.
    is_aliased
        Whether it uses a storage that is written through one view and read through another. Such
        an operation must be replayed exactly as it was recorded.
    """

    function: Any
    arguments: dict[str, Any]
    outputs: list[Variable]
    module_name: str
    is_aliased: bool = False

    @property
    def name(self) -> str:
        """The name of the operator, such as ``"conv2d"``."""
        return self.function.overloadpacket.__name__

    @property
    def description(self) -> str:
        """The operator and its module, named from the user's module and not from its wrapper."""
        module_name = self.module_name.removeprefix("network").strip(".")
        return f"{self.name.strip('_')} in {module_name or 'forward'}"

    @cached_property
    def inputs(self) -> list[Variable]:
        """The variables among the arguments."""
        return find_nested(self.arguments, Variable)

    @property
    def multiply_add_count(self) -> int:
        """The approximate number of multiply-adds per window; 0 for an operator without weights."""
        tensors = find_nested(self.arguments, (Variable, Tensor))
        shapes = [getattr(tensor, "example", tensor).shape for tensor in tensors]
        if self.name in CONVOLUTIONS:
            return self.outputs[0].size * prod(shapes[1][1:])
        if self.name in _MATRIX_PRODUCTS:
            return self.outputs[0].size * prod(shapes[0][-1:])
        if "params" in self.arguments:  # a recurrent layer
            sequence_length = prod(shapes[0][:-1]) // EXAMPLE_BATCH_SIZE
            return sequence_length * sum(prod(shape) for shape in shapes[2:])
        return 0

    def __getitem__(self, name: str) -> Any:
        """Return an argument or its default, or None if the operator has no such parameter."""
        parameters = self.function._schema.arguments
        defaults = {parameter.name: parameter.default_value for parameter in parameters}
        return self.arguments.get(name, defaults.get(name))

    def to_functional(self) -> Self:
        """Return the equivalent operation that accepts any strides and modifies no input."""
        if self.name in ("view", "_unsafe_view") and "size" in self.arguments:
            arguments = {"self": self["self"], "shape": self["size"]}
            return replace(self, function=torch.ops.aten.reshape.default, arguments=arguments)
        if not self.function._schema.is_mutable:
            return self
        out_of_place = getattr(torch.ops.aten, self.name.removesuffix("_"), None)
        if out_of_place is not None:
            for overload_name in out_of_place.overloads():
                overload = getattr(out_of_place, overload_name)
                if _get_signature(overload) == _get_signature(self.function):
                    return replace(self, function=overload, is_aliased=overload._schema.is_mutable)
        return replace(self, is_aliased=True)


@dataclass(frozen=True)
class Recording:
    """The operations from `windows` to `logits`, with constants folded and dead code removed."""

    windows: Variable
    operations: list[Operation]
    logits: Variable


@torch.inference_mode()
def record_forward(network: nn.Module, windows: Tensor) -> Recording:
    """Record the forward pass of a network.

    Parameters
    ----------
    network
        A module in eval mode, with one input and one output.
    windows : Tensor of shape (RECORDED_WINDOW_COUNT, n_channels, window, window)
        Example inputs.

    Raises
    ------
    UnsupportedOperationError
        If the recording would not be valid for other inputs. The message is a clause that gives
        the reason.
    """
    first = _Recorder(network, windows[:EXAMPLE_BATCH_SIZE].clone())
    second = _Recorder(network, windows[EXAMPLE_BATCH_SIZE:].clone())
    if first.list_operators() != second.list_operators():
        raise UnsupportedOperationError(_BATCH_DEPENDENCE_MESSAGE)

    counterparts = {first.windows: second.windows}
    constants: dict[Variable, Tensor] = {}
    operations = []
    for operation, counterpart in zip(first.operations, second.operations, strict=True):
        arguments = {
            name: _merge_argument(argument, counterpart[name], counterparts, constants)
            for name, argument in operation.arguments.items()
        }
        for output, other in zip(operation.outputs, counterpart.outputs, strict=True):
            counterparts[output] = other
            batch_sizes = output.example.shape[:1] + other.example.shape[:1]
            has_batch_axis = batch_sizes == (EXAMPLE_BATCH_SIZE, EXAMPLE_BATCH_SIZE + 1)
            output.is_batched = has_batch_axis and output.shape == other.shape
            output.depends_on_input = first.depends_on_input(output.example)

        has_dynamic_output = any(output.depends_on_input for output in operation.outputs)
        if not has_dynamic_output and not find_nested(arguments, (Variable, BatchDependentInt)):
            constants |= {output: output.example for output in operation.outputs}
        elif first.is_aliased(operation):
            operations.append(replace(operation, arguments=arguments, is_aliased=True))
        else:
            operations.append(replace(operation, arguments=arguments).to_functional())

    if not isinstance(first.logits, Variable) or not first.logits.depends_on_input:
        raise UnsupportedOperationError("its output does not depend on its input")
    return Recording(first.windows, _remove_dead_code(operations, first.logits), first.logits)


def map_nested(function: Callable[[Any], Any], value: Any, types: Any) -> Any:
    """Return nested dictionaries and lists with `function` applied to each instance of `types`."""
    if isinstance(value, types):
        return function(value)
    if isinstance(value, dict):
        return {key: map_nested(function, item, types) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_nested(function, item, types) for item in value]
    return value


def find_nested(value: Any, types: Any) -> list[Any]:
    """Return the instances of `types` in nested dictionaries and lists."""
    instances: list[Any] = []
    map_nested(instances.append, value, types)
    return instances


class _ViewKey(NamedTuple):
    """Identifies a tensor by its storage and layout, so that aliases are one variable."""

    storage_id: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class _Recorder(TorchDispatchMode):
    """Runs one forward pass, and records its operations."""

    def __init__(self, network: nn.Module, windows: Tensor) -> None:
        super().__init__()
        self.module_names = {id(module): name for name, module in network.named_modules()}
        self.windows = Variable(windows.detach(), depends_on_input=True, is_batched=True)
        self.operations: list[Operation] = []
        input_key = _get_view_key(windows)
        self.views_by_storage: dict[int, dict[_ViewKey, Variable]] = defaultdict(dict)
        self.views_by_storage[input_key.storage_id][input_key] = self.windows
        self.temporary_storages = {input_key.storage_id}  # all but the module's own state
        self.input_dependent_storages = {input_key.storage_id}
        self.aliased_storages: set[int] = set()
        self.overwritten_variables: set[Variable] = set()
        # Errors are raised after the pass, because the network might catch them.
        self.errors: list[UnsupportedOperationError] = []
        with self, _ExportDetector(self._check_python_access):
            logits = network(windows)
        if self.errors:
            raise max(self.errors, key=lambda error: isinstance(error, DataDependenceError))
        self.logits = self._look_up_variable(logits)

    def list_operators(self) -> list[tuple[Any, int]]:
        """Return the operator and the number of outputs of each operation."""
        return [(operation.function, len(operation.outputs)) for operation in self.operations]

    def depends_on_input(self, tensor: Tensor) -> bool:
        """Return whether values derived from the windows were written to the tensor's storage."""
        return _get_storage_id(tensor) in self.input_dependent_storages

    def is_aliased(self, operation: Operation) -> bool:
        """Return the value of `Operation.is_aliased`, which is known only after the pass."""
        variables = (*operation.inputs, *operation.outputs)
        storage_ids = {_get_storage_id(variable.example) for variable in variables}
        return not storage_ids.isdisjoint(self.aliased_storages)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise torch imports its compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        names = (parameter.name for parameter in func._schema.arguments)
        raw_arguments = dict(zip(names, args, strict=False)) | kwargs
        tensors = find_nested(raw_arguments, Tensor)
        input_keys = [_get_view_key(tensor) for tensor in tensors]
        arguments = map_nested(self._look_up_variable, raw_arguments, Tensor)
        operation = Operation(func, arguments, [], self._find_running_module())
        result = func(*args, **kwargs)
        if operation.name == "new_zeros":  # it reads only the metadata of its tensor
            arguments = {"size": list(result.shape), "dtype": result.dtype, "device": result.device}
            operation = Operation(
                torch.ops.aten.zeros.default, arguments, [], operation.module_name
            )
            tensors, input_keys = [], []

        outputs = result if isinstance(result, list | tuple) else [result]
        dependent_inputs = [tensor for tensor in tensors if self.depends_on_input(tensor)]
        if not all(isinstance(output, Tensor) for output in outputs):
            self._check_python_access(*dependent_inputs)
            return result
        if _has_dynamic_shape(operation, dependent_inputs):
            self._check_python_access(*dependent_inputs)
        if _is_random(operation):
            self.errors.append(UnsupportedOperationError("it draws random numbers"))

        is_in_place = _is_in_place(operation)
        is_identity = [_get_view_key(output) for output in outputs] == input_keys[:1]
        if is_in_place or not is_identity:
            self._append(operation, outputs, {key.storage_id for key in input_keys}, is_in_place)
        return result

    def _append(
        self,
        operation: Operation,
        outputs: Sequence[Tensor],
        input_storages: set[int],
        is_in_place: bool,
    ) -> None:
        """Create the variables of `outputs`, and update what is known about their storages."""
        for output in outputs:
            storage_id = _get_storage_id(output)
            if storage_id not in input_storages:
                self.temporary_storages.add(storage_id)
            is_temporary = storage_id in self.temporary_storages
            if is_in_place:
                self.overwritten_variables.update(self.views_by_storage[storage_id].values())
                if not is_temporary:
                    self.errors.append(UnsupportedOperationError("it modifies its own state"))
            if is_temporary and input_storages & self.input_dependent_storages:
                self.input_dependent_storages.add(storage_id)
            variable = Variable(output.detach())
            operation.outputs.append(variable)
            self.views_by_storage[storage_id][_get_view_key(output)] = variable
        self.operations.append(operation)

    def _look_up_variable(self, tensor: Tensor) -> Variable | Tensor:
        """Return the variable of `tensor`, or the tensor itself if it is a constant."""
        key = _get_view_key(tensor)
        variable = self.views_by_storage[key.storage_id].get(key)
        if variable in self.overwritten_variables:
            self.aliased_storages.add(key.storage_id)
        return tensor if variable is None else variable

    def _check_python_access(self, *tensors: Tensor) -> None:
        """Record an error if `tensors`, whose values Python code can read, depend on the input."""
        if any(self.depends_on_input(tensor) for tensor in tensors):
            self.errors.append(DataDependenceError())

    def _find_running_module(self) -> str:
        """Return the innermost module's name from the call stack; hooks would modify the module."""
        frame = inspect.currentframe()
        while frame is not None:
            if frame.f_code.co_name == "forward":
                module_id = id(frame.f_locals.get("self"))
                if module_id in self.module_names:
                    return self.module_names[module_id]
            frame = frame.f_back
        return ""


class _ExportDetector(TorchFunctionMode):
    """Passes `callback` each tensor whose values are exported without an ATen operation."""

    def __init__(self, callback: Callable[[Tensor], None]) -> None:
        super().__init__()
        self.callback = callback

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", None) in _EXPORT_METHODS:
            self.callback(args[0])
        return func(*args, **(kwargs or {}))


def _merge_argument(
    first: Any,
    second: Any,
    counterparts: dict[Variable, Variable],
    constants: dict[Variable, Tensor],
) -> Any:
    """Return an argument that is valid for any batch size, from its values in the two passes."""
    if isinstance(first, list) and len(first) == len(second):
        pairs = zip(first, second, strict=True)
        return [_merge_argument(left, right, counterparts, constants) for left, right in pairs]
    if isinstance(first, Variable):
        if counterparts[first] is second:
            return constants.get(first, first)
    elif isinstance(first, Tensor):
        if _get_view_key(first) == _get_view_key(second) or torch.equal(first, second):
            return first
    elif repr(first) == repr(second):  # unlike `==`, this treats NaN as equal to NaN
        return first
    elif type(first) is int:
        slope = second - first
        return BatchDependentInt(slope, first - slope * EXAMPLE_BATCH_SIZE)
    raise UnsupportedOperationError(_BATCH_DEPENDENCE_MESSAGE)


def _remove_dead_code(operations: list[Operation], logits: Variable) -> list[Operation]:
    live_variables, live_operations = {logits}, []
    for operation in reversed(operations):
        if operation.is_aliased or live_variables.intersection(operation.outputs):
            live_variables.update(operation.inputs)
            live_operations.append(operation)
    return live_operations[::-1]


def _get_storage_id(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata  # `data_ptr` is 0 for all empty and meta tensors


def _get_view_key(tensor: Tensor) -> _ViewKey:
    offset = int(tensor.storage_offset())
    return _ViewKey(_get_storage_id(tensor), offset, tensor.shape, tensor.stride(), tensor.dtype)


def _get_signature(function: Any) -> list[tuple[str, str]]:
    return [(parameter.name, str(parameter.type)) for parameter in function._schema.arguments]


def _is_in_place(operation: Operation) -> bool:
    """Return whether the operation writes values. Dropout in eval mode does not."""
    function = operation.function
    changes_only_metadata = Tag.inplace_view in function.tags
    is_dropout = "dropout" in operation.name
    return function._schema.is_mutable and not changes_only_metadata and not is_dropout


def _has_dynamic_shape(operation: Operation, dependent_inputs: list[Tensor]) -> bool:
    """Return whether the output shape depends on the values of `dependent_inputs`."""
    if operation.name in ("index", "repeat_interleave"):
        return any(not tensor.is_floating_point() for tensor in dependent_inputs)
    if operation.name == "where" and len(operation.arguments) == 1:
        return True
    is_tagged = Tag.dynamic_output_shape in operation.function.tags
    return is_tagged or operation.name in _UNTAGGED_DYNAMIC_SHAPES


def _is_random(operation: Operation) -> bool:
    """Return whether the operator is random, and not disabled by a flag or a rate of 0."""
    switches = [operation[name] for name in ("train", "training", "p", "dropout", "dropout_p")]
    return Tag.nondeterministic_seeded in operation.function.tags and 0 not in switches
