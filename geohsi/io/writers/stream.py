"""Computing lazy arrays block by block into a directory, from which a killed job can resume."""

import re
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.array.core import slices_from_chunks
from dask.base import get_scheduler, tokenize
from dask.callbacks import Callback
from dask.highlevelgraph import HighLevelGraph
from dask.system import CPU_COUNT
from dask.task_spec import Task, TaskRef

from ...core.atomic import PathLike, get_staging_directory
from ...core.errors import GeohsiWarning
from ...core.fingerprint import is_reproducible
from ...core.progress import create_progress_bar
from ...grid.scan_order import schedule_in_scan_order

_DASK_TOKEN = re.compile("[0-9a-f]{32}")  # which a name that the user chose lacks
_SAMPLE_STRIDE = 7


@dataclass(frozen=True)
class SavedBlocks:
    """A lazy array whose computed blocks are saved in `directory`, under its `array_index`."""

    array: da.Array
    directory: Path
    array_index: int

    def list_paths(self) -> dict[tuple[int, ...], Path]:
        """Return the file of each block, by the block's index."""
        return {
            index: self.directory / f"{self.array_index}-{'.'.join(map(str, index))}.npy"
            for index in np.ndindex(self.array.numblocks)
        }

    def iterate_windows(self) -> Iterator[tuple[tuple[slice, ...], Path]]:
        """Yield each block's window in the array and its file, in C order."""
        return zip(slices_from_chunks(self.array.chunks), self.list_paths().values(), strict=True)


def compute_job_token(path: PathLike, arrays: Sequence[da.Array], *settings: object) -> str:
    """Return a token that is equal only for the same work, or "" if resuming would be unsafe.

    geohsi's Dask names cover model weights, and the sizes and modification times of source files.
    Other names may cover less, so the graph is inspected if there is a job to resume at `path`.
    """
    if get_staging_directory(path).exists():
        layers = {name: layer for array in arrays for name, layer in array.dask.layers.items()}
        if not all(_DASK_TOKEN.search(str(name)) for name in layers) or not is_reproducible(layers):
            return ""
    identities = [(array.name, array.chunks, array.dtype) for array in arrays]
    return tokenize(version("geohsi"), identities, settings)


def compute_blocks(
    arrays: Sequence[da.Array], directory: Path, description: str, progress: bool
) -> list[SavedBlocks]:
    """Compute and save, in one pass, those blocks of `arrays` that `directory` lacks.

    `description` labels the progress bar. Returns the saved blocks of each array.
    """
    results = [SavedBlocks(array, directory, index) for index, array in enumerate(arrays)]
    finished_paths = set(filter(_is_complete, directory.glob("*.npy")))
    # dask.optimize fuses each array separately, which would repeat the work that they share.
    merged_graph = HighLevelGraph.merge(*(array.dask for array in arrays))
    graph = dict(da.optimize(merged_graph, [array.__dask_keys__() for array in arrays]))
    pending_keys: dict[Path, Any] = {}
    positions: dict[Any, Any] = {}
    for blocks, array in zip(results, arrays, strict=True):
        edges = [np.cumsum(sizes) for sizes in array.chunks]
        for index, path in blocks.list_paths().items():
            if path not in finished_paths:
                key = pending_keys[path] = (array.name, *index)
                row = edges[-2][index[-2]] if array.ndim > 1 else 0
                positions[key] = (0, row, edges[-1][index[-1]])
    total_count = sum(array.npartitions for array in arrays)
    finished_count = total_count - len(pending_keys)
    with create_progress_bar(
        description, total_count, enabled=progress, done=finished_count
    ) as bar:
        if not pending_keys:
            return results
        scheduler = _get_configured_scheduler(arrays)
        client, distributed = getattr(scheduler, "__self__", None), sys.modules.get("distributed")
        if distributed and isinstance(client, distributed.Client):
            _compute_on_cluster(client, graph, pending_keys, bar.update)
        else:
            with schedule_in_scan_order(positions):
                _compute_locally(scheduler, graph, pending_keys, bar.update)
    return results


def load_block(path: Path, window: tuple[slice, ...]) -> np.ndarray:
    """Return the saved block that fills `window`. A constant one was saved as a single value."""
    shape = [axis.stop - axis.start for axis in window]
    return np.broadcast_to(np.load(path, mmap_mode="r"), shape)


def holds_data(block: np.ndarray, nodata: float | None) -> bool:
    """Return whether any value is neither NaN nor `nodata`."""
    for values in (_subsample_block(block), block):  # the sample usually decides
        is_data = ~np.isnan(values)
        if nodata is not None:
            is_data &= values != nodata
        if is_data.any():
            return True
    return False


def warn_of_no_data(path: PathLike) -> None:
    """Warn that every variable of the output at `path` is nodata throughout."""
    warnings.warn(f"{path} holds no data: every value is nodata.", GeohsiWarning, stacklevel=3)


def _get_configured_scheduler(arrays: Sequence[da.Array]) -> Any:
    # `get_scheduler` imports distributed, which takes as long as mapping a small scene.
    if "distributed" in sys.modules or dask.config.get("scheduler", None):
        return get_scheduler(collections=arrays)
    return dask.threaded.get


def _compute_locally(
    scheduler: Any, graph: dict, keys: dict[Path, Any], report_progress: Callable[[], Any]
) -> None:
    save_keys = {("save", path.name): path for path in keys}
    for save_key, path in save_keys.items():
        graph[save_key] = Task(save_key, _save_block, path, TaskRef(keys[path]))

    def count_saved_block(key: Any, *task_state: Any) -> None:
        if key in save_keys:
            report_progress()

    # A callback is a tuple (start, start_state, pretask, posttask, finish). A scheduler that is
    # given callbacks ignores the active ones.
    callbacks = [(None, None, None, count_saved_block, None), *Callback.active]
    if scheduler is not dask.threaded.get or dask.config.get("pool", None):
        scheduler(graph, list(save_keys), callbacks=callbacks)
        return
    # Leaving this pool waits for its threads, so no task still writes after an error is raised.
    with ThreadPoolExecutor(dask.config.get("num_workers", None) or CPU_COUNT) as pool:
        scheduler(graph, list(save_keys), pool=pool, callbacks=callbacks)


def _compute_on_cluster(
    client: Any, graph: dict, keys: dict[Path, Any], report_progress: Callable[[], Any]
) -> None:
    """Fetch, save and release each block as it finishes. Workers need not see the directory."""
    from dask.optimization import cull
    from distributed import as_completed

    paths_by_key: dict[Any, list[Path]] = {}
    for path, key in keys.items():
        paths_by_key.setdefault(key, []).append(path)
    culled_graph, _ = cull(graph, list(paths_by_key))
    futures = client.get(culled_graph, list(paths_by_key), sync=False)
    try:
        for future in as_completed(futures):
            block = future.result()
            for path in paths_by_key[future.key]:
                _save_block(path, block)
                report_progress()
            future.release()
    finally:
        client.cancel([future for future in futures if not future.done()])


def _save_block(path: Path, block: np.ndarray) -> None:
    first_value = block[(slice(1),) * block.ndim]
    if _is_constant(block, first_value):  # as where there is no data
        block = first_value
    temporary_path = path.with_suffix(".part")
    with temporary_path.open("wb") as file:
        # Given only `write`, NumPy reports a full disk as Python does, with its errno.
        np.save(SimpleNamespace(write=file.write), block)
    temporary_path.replace(path)


def _is_complete(path: Path) -> bool:
    """Return whether a saved block is intact. A power cut can truncate a renamed file."""
    try:
        np.load(path, mmap_mode="r")
    except (ValueError, EOFError):
        return False
    return True


def _is_constant(block: np.ndarray, value: np.ndarray) -> bool:
    for values in (_subsample_block(block), block):  # the sample usually decides
        is_equal = np.isnan(values) if np.isnan(value).all() else values == value
        if not is_equal.all():
            return False
    return True


def _subsample_block(block: np.ndarray) -> np.ndarray:
    return block[(slice(None, None, _SAMPLE_STRIDE),) * block.ndim]
