import numpy as np
import pytest
import xarray as xr
from affine import Affine
from rasterio.crs import CRS

from geohsi import GeohsiError
from geohsi.grid import Grid
from geohsi.grid.resample import find_source_window, resample_window
from tests.helpers import TRANSFORM

SOURCE = Grid((30, 44), TRANSFORM, CRS.from_epsg(32615))


def build_array(grid):
    return xr.DataArray(np.zeros(grid.shape), grid.build_coords(), ("y", "x"))


@pytest.mark.parametrize(
    "distortion", [Affine.identity(), Affine.scale(1, -1), Affine.rotation(20)]
)
def test_a_cropped_array_has_the_grid_of_the_crop(distortion):
    grid = Grid(SOURCE.shape, TRANSFORM @ distortion, SOURCE.crs)
    cropped = Grid.from_xarray(build_array(grid)[5:6, 7:20])
    assert cropped.shape == (1, 13)
    assert cropped.find_offset(grid) == (5, 7)


def test_unevenly_spaced_coordinates_are_refused():
    with pytest.raises(GeohsiError, match="x coordinates are not evenly spaced.* from 2 to 56"):
        Grid.from_xarray(build_array(SOURCE)[:, [0, 1, 2, 30]])


@pytest.mark.parametrize("value_kind", ["spectra", "heights", "classes"])
@pytest.mark.parametrize("distortion", [Affine.identity(), Affine.scale(0.4), Affine.scale(2.5)])
def test_a_resampled_window_equals_that_part_of_the_whole(distortion, value_kind):
    values = np.random.default_rng(0).integers(1, 9, (2, *SOURCE.shape)).astype("f4")
    target = Grid((20, 26), TRANSFORM @ Affine.translation(-3, -2) @ distortion, SOURCE.crs)
    rows, columns = window = slice(1, 9), slice(2, 17)
    # Only the pixels that `find_source_window` reports are available for the window.
    available = np.full_like(values, np.nan)
    source_rows, source_columns = find_source_window(SOURCE, target, window, value_kind)
    available[:, source_rows, source_columns] = values[:, source_rows, source_columns]

    full_window = slice(0, 20), slice(0, 26)
    expected = resample_window(
        lambda y, x: values[:, y, x], SOURCE, target, full_window, value_kind
    )
    actual = resample_window(lambda y, x: available[:, y, x], SOURCE, target, window, value_kind)
    assert np.isfinite(actual).any()
    np.testing.assert_array_equal(actual, expected[:, rows, columns])
