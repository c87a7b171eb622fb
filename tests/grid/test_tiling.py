import dask
import dask.array as da
import numpy as np
import pytest

from geohsi.grid.chunks import plan_tiles
from geohsi.grid.tiling import build_gather_tasks, compute_tile_tasks, gather_pixels


def test_gather_computes_only_the_tiles_that_hold_pixels():
    computed_blocks = []

    def compute_block(block_id=None):
        computed_blocks.append(block_id)
        return np.full((1, 10, 10), block_id[1] * 10 + block_id[2])

    array = da.map_blocks(
        compute_block, chunks=((1,), (10,) * 3, (10,) * 4), meta=np.empty((0, 0, 0))
    )
    rows, columns = np.array([25, 3, 29]), np.array([31, 12, 39])
    parts, order = gather_pixels(
        lambda tile, y, x: tile[0, y, x], array, rows, columns, tiles=array.chunks[1:]
    )
    assert list(np.concatenate(parts)[order]) == [23, 1, 23]
    assert sorted(computed_blocks) == [(0, 0, 1), (0, 2, 3)]


@pytest.mark.parametrize("shape", [(1, 1), (349, 1905), (100_000, 1), (3, 70_000), (257, 257)])
def test_tiles_cover_the_array_and_are_bounded(shape):
    heights, widths = plan_tiles(shape, 256)
    assert (sum(heights), sum(widths)) == shape
    assert max(heights) * max(widths) <= 256**2


@pytest.mark.parametrize(
    ("shape", "worker_count"), [((145, 145), 2), ((256, 700), 2), ((349, 1905), 24)]
)
def test_the_last_tiles_leave_no_core_idle(shape, worker_count):
    heights, widths = plan_tiles(shape, 256, worker_count=worker_count)
    assert len(heights) * len(widths) % worker_count == 0


@pytest.mark.parametrize("shape", [(4, 30), (30, 4)])
def test_the_scan_order_advances_along_the_longer_side(shape):
    computed_blocks = []

    def compute_block(block_id=None):
        computed_blocks.append(block_id[1 + np.argmax(shape)])
        return np.zeros((1, 10, 10))

    array = da.map_blocks(
        compute_block, chunks=((1,), *((10,) * n for n in shape)), meta=np.empty((0,) * 3)
    )
    rows, columns = np.indices(shape).reshape(2, -1) * 10 + 5
    tasks, _ = build_gather_tasks(
        lambda *_: 0, array, rows, columns, tiles=array.chunks[1:], halo=6
    )
    with dask.config.set(scheduler="sync"):
        compute_tile_tasks(tasks)
    assert len(computed_blocks) == 120
    assert np.abs(np.array(computed_blocks) - np.arange(120) // 4).max() <= 1
