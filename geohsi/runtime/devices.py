"""Choosing a device, and the torch settings that a task runs under."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch
from dask.system import CPU_COUNT

from ..core.errors import GeohsiError
from ..core.threads import get_active_client, share_between_threads
from ..networks.dense.evaluator import get_gpu_memory

Device = str | torch.device | None

PRECISIONS = {name: name for name in ("float32", "tf32", "float16", "bfloat16")}
TILES_IN_FLIGHT = 3  # on a GPU: one uploading, one computing and one downloading

_TILE_MEMORY_FRACTION = 1 / 32  # of a GPU; the network's activations need the rest
_MAX_GPU_TILE_FACTOR = 4  # relative to the side of a CPU tile


def resolve_device(device: Device = None) -> torch.device:
    """Return the requested device, or else the first available of CUDA, MPS and CPU."""
    available = _list_devices()
    kind, _, index = str(device or available[0]).lower().partition(":")
    if f"{kind}:{index or 0}" not in available:
        names = ", ".join(name.removesuffix(":0") for name in available)
        raise GeohsiError(f"There is no device {str(device)!r}. This machine has: {names}.")
    return torch.device(f"cuda:{index or 0}" if kind == "cuda" else kind)


def choose_tile_size(
    device: Device, values_per_pixel: int, pixel_count: int, cpu_side: int
) -> tuple[int, int]:
    """Return the side of the tiles for the workers that will compute, and their concurrency.

    A GPU gets larger tiles than `cpu_side` if it has the memory, and if enough tiles remain to
    overlap reading, computing and writing.
    """
    workers = [(_get_device_memory(device), CPU_COUNT)]
    if client := get_active_client():
        memories = client.run(_get_device_memory, device, on_error="ignore")
        thread_counts = client.nthreads()
        workers = [(size, thread_counts.get(name, 1)) for name, size in memories.items()]
    concurrency = sum(TILES_IN_FLIGHT if memory else threads for memory, threads in workers) or 1
    memory = min((memory for memory, _ in workers), default=0)
    side = min(
        math.isqrt(int(memory * _TILE_MEMORY_FRACTION / 4 / values_per_pixel)),
        math.isqrt(pixel_count // (2 * concurrency)),
        _MAX_GPU_TILE_FACTOR * cpu_side,
    )
    return max(side, cpu_side), concurrency


def is_out_of_memory(error: RuntimeError) -> bool:
    """Return whether a device ran out of memory. MPS has no exception class for that."""
    phrases = "out of memory", "Invalid buffer size"
    return isinstance(error, torch.OutOfMemoryError) or any(text in str(error) for text in phrases)


@contextmanager
def use_precision(device: torch.device, precision: str) -> Iterator[None]:
    """Compute in one of `PRECISIONS`. CUDA's default, TF32, moves probabilities by over 1e-4."""
    half_dtype = getattr(torch, precision) if precision.endswith("16") else None
    with (
        allow_tf32(precision == "tf32") if device.type == "cuda" else nullcontext(),
        torch.autocast(device.type, half_dtype, enabled=half_dtype is not None),
    ):
        yield


@contextmanager
def allow_tf32(allowed: bool) -> Iterator[None]:
    """Set both of torch's TF32 interfaces, because it raises an error when they disagree."""
    backends: Any = torch.backends
    cudnn, matmul = backends.cudnn, backends.cuda.matmul
    operators = cudnn.conv, cudnn.rnn, matmul, backends.mkldnn.matmul
    saved_precisions = [operator.fp32_precision for operator in operators]
    # Resetting the per-operator settings makes the global flags readable, except an enabled cuDNN.
    for operator in operators:
        operator.fp32_precision = "ieee"
    saved_matmul_precision, saved_cudnn_flag = torch.get_float32_matmul_precision(), True
    with suppress(RuntimeError):
        saved_cudnn_flag = cudnn.allow_tf32
    try:
        cudnn.allow_tf32 = matmul.allow_tf32 = allowed
        cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = "tf32" if allowed else "ieee"
        yield
    finally:
        cudnn.allow_tf32 = saved_cudnn_flag
        torch.set_float32_matmul_precision(saved_matmul_precision)
        for operator, precision in zip(operators, saved_precisions, strict=True):
            operator.fp32_precision = "none"  # inherits the global setting, as it may have before
            if operator.fp32_precision != precision:
                operator.fp32_precision = precision


@contextmanager
def limit_torch_threads() -> Iterator[None]:
    """Limit torch to one thread in this task, because Dask already runs a task on each core."""
    with _save_thread_count() as thread_count:
        # OpenMP keeps a count for each thread. Reading it initialises this thread's count now,
        # instead of later from the shared default.
        torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            yield
        finally:
            torch.set_num_threads(thread_count)


@share_between_threads
def _save_thread_count() -> nullcontext[int]:
    return nullcontext(torch.get_num_threads())


def _list_devices() -> list[str]:
    gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    names = [f"cuda:{index}" for index in range(gpu_count)]
    if torch.backends.mps.is_available():
        names.append("mps:0")
    return [*names, "cpu:0"]


def _get_device_memory(device: Device) -> int:
    try:
        return get_gpu_memory(resolve_device(device))
    except GeohsiError:  # a task raises it again if it runs on this worker
        return 0
