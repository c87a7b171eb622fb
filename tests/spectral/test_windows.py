from functools import partial

import dask.array as da
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import geohsi
from geohsi.grid.chunks import plan_tiles
from geohsi.grid.tiling import build_gather_tasks, compute_tile_tasks
from geohsi.models.training_set import WindowBank
from tests.helpers import forbid_compute, make_pixels, make_raster

NUMPY_PAD_MODES = {"reflect": "reflect", "wrap": "wrap", "zero": "constant"}


def extract_numpy_windows(values, size, edge):
    padded = np.pad(values, [(0, 0), (size // 2,) * 2, (size // 2,) * 2], NUMPY_PAD_MODES[edge])
    return np.moveaxis(sliding_window_view(padded, (size, size), (1, 2)), 0, 2)


@pytest.mark.parametrize("edge", NUMPY_PAD_MODES)
@pytest.mark.parametrize("shape", [(1, 2), (3, 40), (25, 13)])
def test_windows_equal_numpys(edge, shape):
    values = make_pixels((3, *shape), "f4")
    scene = geohsi.open_scene(make_raster(values), lidar=make_raster(values[0]), chunks=4)
    with forbid_compute():
        windows = scene.hsi.windows(9, edge=edge)
    assert windows.spectra.dims == ("y", "x", "band", "window_y", "window_x")
    np.testing.assert_array_equal(windows.spectra, extract_numpy_windows(values, 9, edge))
    np.testing.assert_array_equal(windows.lidar, extract_numpy_windows(values[:1], 9, edge))


@pytest.mark.parametrize("edge", NUMPY_PAD_MODES)
def test_training_windows_equal_numpys(edge):
    values = make_pixels((2, 300, 520), "f4")
    rows, columns = np.array([[299, 0, 150, 149, 3], [0, 519, 173, 174, 3]])
    extract_windows = partial(WindowBank.from_tile, size=5)
    array, tiles = da.from_array(values, 100), plan_tiles((300, 520), 256)
    tasks, order = build_gather_tasks(
        extract_windows, array, rows, columns, tiles=tiles, halo=2, edge=edge
    )
    bank = WindowBank.concatenate(compute_tile_tasks(tasks)).reorder(order)
    windows = bank[:].numpy()
    np.testing.assert_array_equal(windows, extract_numpy_windows(values, 5, edge)[rows, columns])
    assert len(bank.pixels) <= 5 * 25


def test_an_even_size_is_refused():
    with pytest.raises(geohsi.GeohsiError, match="odd"):
        make_raster(make_pixels()).hsi.windows(4)
