import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import geohsi
from geohsi.core.values import build_value_array, get_quantity
from tests.helpers import forbid_compute, make_raster


def make_probabilities(first_class):
    return make_raster(np.float32([first_class, 1 - first_class]), band=[10, 40]).rename(
        band="label"
    )


def test_an_isolated_pixel_is_removed_and_a_line_and_an_edge_are_kept():
    first_class = np.full((15, 30), 0.95)
    first_class[:, 20:] = first_class[:, 12] = first_class[7, 4] = 0.05
    expected = np.where(first_class > 0.5, 10, 40)
    expected[7, 4] = 10
    np.testing.assert_array_equal(
        geohsi.most_likely(geohsi.smooth(make_probabilities(first_class))), expected
    )


def test_nodata_is_kept_and_acts_like_the_edge_of_the_scene():
    first_class = np.random.default_rng(0).random((12, 20))
    first_class[:, 14:] = np.nan
    smoothed = geohsi.smooth(make_probabilities(first_class))
    assert smoothed[..., 14:].isnull().all()
    np.testing.assert_allclose(
        smoothed[..., :14], geohsi.smooth(make_probabilities(first_class[:, :14])), atol=1e-6
    )


@pytest.mark.parametrize(("method", "expected"), [("entropy", 0.8113), ("margin", 0.5)])
def test_uncertainty_runs_from_zero_to_one(method, expected):
    with forbid_compute():
        lazy = geohsi.uncertainty(
            make_probabilities(np.array([[0, 0.25, 0.5, np.nan]] * 2)).chunk(), method
        )
    np.testing.assert_allclose(lazy[0], [0, expected, 1, np.nan], atol=1e-4)


def test_smooth_refuses_values():
    heights = build_value_array(np.ones((4, 7), "f4"), "yx", {}, "height")
    with pytest.raises(geohsi.GeohsiError, match="probabilities must .* label dimension"):
        geohsi.smooth(heights)


def test_values_keep_their_quantity_in_files(tmp_path):
    expected = make_raster(np.random.default_rng(0).random((40, 70), "f4"))
    expected[3:9, 5:30] = np.nan
    values = build_value_array(expected.data, expected.dims, expected.coords, "Höhe <m>").chunk(35)
    geohsi.write_geotiff(values, tmp_path / "a.tif")
    geohsi.write_zarr(values, tmp_path / "a.zarr")
    for name in ("a.tif", "a.zarr"):
        actual = geohsi.open_values(tmp_path / name, like=expected)
        assert get_quantity(actual) == "Höhe <m>"
        np.testing.assert_allclose(actual, expected, rtol=1e-6)


@settings(max_examples=6, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(0, 999), min_size=3, max_size=3, unique=True))
def test_renumbering_the_classes_renumbers_the_smoothed_map(new_codes):
    values = np.random.default_rng(0).dirichlet([0.3] * 3, (9, 14)).transpose(2, 0, 1)
    original, renumbered = (
        geohsi.most_likely(geohsi.smooth(make_raster(values, band=codes).rename(band="label")))
        for codes in ([0, 1, 2], new_codes)
    )
    np.testing.assert_array_equal(renumbered, np.take(new_codes, original))
