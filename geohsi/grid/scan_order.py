"""A scan order for Dask's local schedulers, which bounds the memory of tiles with halos.

Neighbouring tiles share input blocks. Dask's own order grows a region in two dimensions and keeps
every block on its boundary in memory. Dask has no public way to set the order of a local scheduler,
so this module sorts the scheduler's list of ready tasks.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from dask.callbacks import Callback

TilePosition = tuple[int, float, float]  # scene index, row and column


def schedule_in_scan_order(positions: Mapping[Hashable, TilePosition]) -> Callback:
    """Return a callback that runs tasks by rows or by columns, whichever retains fewer inputs."""

    def sort_ready_tasks(graph: Any, state: dict[str, Any]) -> None:
        dependencies = state["dependencies"]
        keys = [key for key in positions if key in dependencies]
        row_major = sorted(keys, key=positions.__getitem__)
        column_major = sorted(keys, key=lambda key: _transpose_position(positions[key]))
        candidates = [_simulate_order(order, dependencies) for order in (row_major, column_major)]
        first_uses, _ = min(candidates, key=lambda candidate: candidate[1])
        # The scheduler pops from the end of the list.
        state["ready"].sort(key=lambda key: first_uses.get(key, 0), reverse=True)

    return Callback(start_state=sort_ready_tasks)


def _transpose_position(position: TilePosition) -> TilePosition:
    scene_index, row, column = position
    return scene_index, column, row


def _simulate_order(
    order: Sequence[Hashable], dependencies: Mapping[Any, Any]
) -> tuple[dict[Any, int], int]:
    """Return the step at which each task is first needed, and the total steps of retention."""
    first_uses: dict[Any, int] = {}
    retention = 0
    for step, target in enumerate(order):
        stack = [target]
        while stack:
            key = stack.pop()
            if key in first_uses:
                retention += step - first_uses[key]
            else:
                first_uses[key] = step
                stack.extend(dependencies[key])
    return first_uses, retention
