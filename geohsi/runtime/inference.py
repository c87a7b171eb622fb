"""Running a network inside Dask tasks."""

import copy
import hashlib
import queue
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from dask.base import tokenize
from torch import Tensor, nn

from ..core.errors import get_option
from ..core.fingerprint import is_reproducible
from .devices import (
    PRECISIONS,
    TILES_IN_FLIGHT,
    Device,
    is_out_of_memory,
    limit_torch_threads,
    resolve_device,
    use_precision,
)

_ACCELERATOR_LOCK, _BUILD_LOCK = threading.Lock(), threading.Lock()
_BASE_MODULE_ATTRIBUTES = set(vars(nn.Module()))
_SESSIONS: WeakValueDictionary[str, "InferenceSession"] = WeakValueDictionary()
_STREAM_POOLS: dict[torch.device, queue.SimpleQueue[Any]] = {}


@dataclass(eq=False)
class InferenceSession:
    """A frozen copy of a network, which is built once for each worker and device.

    Attributes
    ----------
    network
        The module, on the CPU.
    device, precision
        As the user gave them. Each worker resolves the device itself.
    build
        Converts the network, on its device, to the object that tasks use.
    token
        The deterministic name in a Dask graph.
    """

    network: nn.Module
    device: Device
    precision: str
    build: Callable[[Any], Any] | None
    token: str
    _built: dict[torch.device, Any] = field(default_factory=dict)

    @classmethod
    def from_network(
        cls,
        network: nn.Module,
        device: Device = None,
        precision: str = "float32",
        build: Callable[[Any], Any] | None = None,
    ) -> "InferenceSession":
        """Return a session. Networks that are provably equal share one."""
        precision = get_option("precision", precision, PRECISIONS)
        structure = _describe_layers(network) if is_reproducible(network) else uuid.uuid4().hex
        token = tokenize(_hash_weights(network), structure, str(device), precision, build)
        if (session := _SESSIONS.get(token)) is None:
            frozen = copy.deepcopy(network).cpu().eval()
            session = _SESSIONS[token] = cls(frozen, device, precision, build, token)
        return session

    def __dask_tokenize__(self) -> str:
        return self.token

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_built": {}}

    @contextmanager
    def acquire(self) -> Iterator[Any]:
        """Yield the built network in inference mode, on one core or with exclusive use of a GPU."""
        device = resolve_device(self.device)
        with nullcontext() if device.type == "cpu" else _ACCELERATOR_LOCK, limit_torch_threads():
            network = self._get_built_network(device)
            with use_precision(device, self.precision), torch.inference_mode():
                yield network
            if _has_streams(device):
                # The next task uses another stream, and may reuse the network's buffers.
                torch.cuda.current_stream(device).synchronize()

    def run(self, function: Callable[..., Tensor], *inputs: np.ndarray) -> np.ndarray:
        """Upload `inputs`, call ``function(built network, *tensors)`` and download the result.

        On CUDA, the transfers overlap the computation of other tasks.
        """
        device = resolve_device(self.device)
        if not _has_streams(device):
            with self.acquire() as network:  # MPS aborts if two threads use it, even to copy
                tensors = [_to_tensor(array).to(device) for array in inputs]
                return function(network, *tensors).cpu().numpy()
        with _borrow_stream(device):
            pinned = [_to_tensor(array).pin_memory() for array in inputs]
            tensors = [tensor.to(device, non_blocking=True) for tensor in pinned]
            with self.acquire() as network:
                result = function(network, *tensors)
            return result.cpu().numpy()

    def _get_built_network(self, device: torch.device) -> Any:
        with _BUILD_LOCK:
            if device not in self._built:
                with use_precision(device, "float32"):
                    network = copy.deepcopy(self.network).to(device)
                    self._built[device] = self.build(network) if self.build else network
            return self._built[device]


def run_with_oom_split(
    function: Callable[..., np.ndarray], *tiles: np.ndarray, axis_count: int, halo: int = 0
) -> np.ndarray:
    """Return ``function(*tiles)``, computed in halves if the device runs out of memory.

    The tiles are split along the longest of their last `axis_count` axes.
    """
    axis = max(range(-axis_count, 0), key=tiles[0].shape.__getitem__)
    size = tiles[0].shape[axis] - 2 * halo
    try:
        return function(*tiles)
    except RuntimeError as error:
        if size == 1 or not is_out_of_memory(error):
            raise
    # Outside the handler, the traceback no longer references the tensors of the failed attempt.
    results = []
    for indexes in (range(size // 2 + 2 * halo), range(size // 2, size + 2 * halo)):
        halves = [tile.take(indexes, axis) for tile in tiles]
        results.append(run_with_oom_split(function, *halves, axis_count=axis_count, halo=halo))
    return np.concatenate(results, axis)


def _has_streams(device: torch.device) -> bool:
    return device.type not in ("cpu", "mps")


@contextmanager
def _borrow_stream(device: torch.device) -> Iterator[None]:
    """Use one of a fixed pool of CUDA streams, which also bounds the tiles on the device."""
    with _BUILD_LOCK:
        if device not in _STREAM_POOLS:
            _STREAM_POOLS[device] = queue.SimpleQueue()
            for _ in range(TILES_IN_FLIGHT):
                _STREAM_POOLS[device].put(torch.cuda.Stream(device))
    stream = _STREAM_POOLS[device].get()
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        _STREAM_POOLS[device].put(stream)


def _to_tensor(array: np.ndarray) -> Tensor:
    """Wrap an array, copying it only if torch does not support its flags, strides or byte order."""
    if not (array.flags.writeable and array.dtype.isnative) or min(array.strides, default=0) < 0:
        array = array.astype(array.dtype.newbyteorder("="))
    return torch.from_numpy(array)


def _hash_weights(network: nn.Module) -> str:
    digest = hashlib.sha256()
    for name, tensor in network.state_dict().items():
        digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
        digest.update(tensor.cpu().numpy().tobytes())
    return digest.hexdigest()


def _describe_layers(network: nn.Module) -> list[str]:
    """Return all that determines the output of known layer types, except the weights."""
    descriptions = []
    for name, module in network.named_modules():
        attributes = {
            key: value.tolist() if isinstance(value, Tensor | np.ndarray) else value
            for key, value in vars(module).items()
            if key not in _BASE_MODULE_ATTRIBUTES
        }
        descriptions.append(repr((name, type(module), attributes)))
    return descriptions
