"""The parts of the default fill, on simulated cubes that need each of them."""

import subprocess
import sys

import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import geohsi
from geohsi.timeseries.gap_simulation import MAX_DEPTH, compute_depth_indexes
from geohsi.timeseries.regional_regression import RegionGrid
from tests.helpers import make_seasonal_cube


def make_textured_cube(date_count=30, shape=(16, 20)):
    template = make_seasonal_cube(date_count, shape, step=12, cloud=0)
    rng = np.random.default_rng(0)
    season = 1 + 0.4 * np.sin(2 * np.pi * template.time.dt.dayofyear.values / 365)
    ground = np.array([0.03, 0.06, 0.04, 0.3])[:, None, None] * rng.uniform(0.5, 1.5, shape)
    values = season[:, None, None, None] * ground + rng.normal(0, 0.002, template.shape)
    return template.copy(data=values.astype("f4"))


def measure_coverage(cube, mask, **options):
    result = cube.sits.reconstruct(mask=mask, quality=True, **options).compute()
    return float((abs(result.reflectance - cube) <= result.error).where(mask).mean())


@settings(max_examples=10, derandomize=True, deadline=None, database=None)
@given(
    date_count=st.integers(3, 24),
    width=st.integers(1, 30),
    cloud_fraction=st.floats(0, 0.7),
    chunks=st.fixed_dictionaries(
        {
            "time": st.integers(2, 24),
            "band": st.integers(2, 4),
            "y": st.integers(3, 11),
            "x": st.integers(4, 30),
        }
    ),
    tile_width=st.integers(3, 30),
)
def test_the_default_fill_is_the_same_under_any_chunking(
    date_count, width, cloud_fraction, chunks, tile_width
):
    cube = make_seasonal_cube(date_count, (11, width), cloud=cloud_fraction)
    cube[1, :, :5, :9] += 0.4  # a missed cloud
    expected = cube.sits.reconstruct(quality=True).compute()
    # A large cube's tiles follow its chunks, so the tiles are varied too.
    tiles = (4, 7), tuple(np.diff([*range(0, width, tile_width), width]).tolist())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("geohsi.timeseries.series.plan_halo_tiles", lambda *_: tiles)
        actual = cube.chunk(chunks).sits.reconstruct(quality=True)
    assert actual.reflectance.chunks[2:] == tiles
    xr.testing.assert_allclose(actual, expected, atol=1e-4)


def test_the_default_fill_without_a_model_does_not_import_torch():
    code = (
        "import sys, numpy, pandas, xarray, geohsi\n"
        "values = numpy.random.default_rng(0).random((30, 4, 5))\n"
        "dates = {'time': pandas.date_range('2023', periods=30, freq='9D')}\n"
        "xarray.DataArray(values, dates, ('time', 'y', 'x')).sits.reconstruct().compute()\n"
        "print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_default_fill_uses_dates_on_which_only_other_pixels_are_clear():
    expected = make_textured_cube(60)
    # Unlike a season, an episode of a few dates does not recur in the other year.
    expected[28:33] *= 1.3
    cube = expected.copy()
    cube[28:33, :, :4] = cube[30] = np.nan
    errors = {
        method: abs(cube.sits.reconstruct(method=method) - expected)[30, :, :4].mean()
        for method in ("auto", "whittaker")
    }
    assert errors["auto"] < 0.8 * errors["whittaker"]


def test_the_default_is_no_worse_than_whittaker_on_planet_days(data):
    cube = geohsi.open_series(data / "planet-harv")[..., 40:60, 40:64].compute()
    errors = {"auto": 0, "whittaker": 0}
    for fold in range(4):
        mask = xr.DataArray(np.arange(len(cube)) % 4 == fold, dims="time")
        for method in errors:
            filled = cube.sits.reconstruct(mask=mask, method=method, same_day=False)
            errors[method] += float(abs(filled - cube).sum())
    assert errors["auto"] < 1.02 * errors["whittaker"]


@pytest.mark.parametrize("date_count", [70, 130])
def test_extrapolation_outperforms_monthly_medians(date_count):
    cube = make_seasonal_cube(date_count, step=8)
    is_future = cube.time > cube.time[-1] - np.timedelta64(150, "D")
    filled = cube[~is_future].sits.reconstruct(times=cube.time[is_future].values)
    medians = cube[~is_future].groupby("time.month").median().sel(month=filled.time.dt.month)
    assert abs(filled - cube).mean() < abs(medians - cube).mean()


def test_undetected_cloud_is_returned_unchanged_and_affects_no_filled_value():
    expected = make_seasonal_cube(shape=(12, 14), cloud=0)
    cube = expected.copy()
    cube[20, :, :7] += 0.4
    cube[20, :, 7:] = cube[21] = np.nan
    filled = cube.sits.reconstruct().compute()
    np.testing.assert_array_equal(filled[20, :, :7], cube[20, :, :7])
    assert abs(filled - expected)[20, :, 7:].mean() < 0.012
    assert abs(filled - expected)[21].mean() < 0.012
    assert abs(cube.sits.reconstruct(mask=cube.sits.screen()) - expected)[20].mean() < 0.012


def test_regional_haze_is_reproduced_under_any_tiling(monkeypatch):
    cube = make_seasonal_cube(12, (24, 256), step=4, cloud=0)
    cube[6] += np.linspace(-0.02, 0.03, 256, dtype="f4")
    mask = (cube.time == cube.time[6]) & cube.y.isin(cube.y[5:20])
    filled = cube.sits.reconstruct(mask=mask, method="whittaker", same_day=True)
    bias = (filled - cube).where(mask)[6].mean(["band", "y"]).coarsen(x=8).mean()
    assert abs(bias).max() < 0.008

    monkeypatch.setattr(
        "geohsi.timeseries.series.plan_halo_tiles", lambda *_: ((9, 15), (50, 7, 199))
    )
    tiled = cube.sits.reconstruct(mask=mask, method="whittaker", same_day=True)
    assert tiled.chunks != filled.chunks
    xr.testing.assert_allclose(tiled, filled, atol=1e-5)


def test_each_pixels_region_weights_sum_to_one():
    grid = RegionGrid.from_sample_size((300, 1000), 4096)
    regions, weights = grid.compute_weights(np.indices((300, 1000))[:, ::13, ::7].reshape(2, -1))
    assert list(regions) == list(range(len(grid)))
    np.testing.assert_allclose(weights.sum(axis=0), 1, atol=1e-5)


def test_depth_is_measured_inside_a_gap_and_beyond_the_ends():
    values = np.array([np.nan, 1, np.nan, np.nan, 1, np.nan, np.nan])[:, None, None]
    indexes = compute_depth_indexes(values, np.array([0, 7, 17, 27, 47, 50, 900])).ravel()
    offset = MAX_DEPTH + 1
    assert list(indexes) == [offset + 7, 0, 8, 10, 0, offset + 3, offset + MAX_DEPTH]


@pytest.mark.parametrize("method", ["auto", "whittaker", "linear"])
def test_quality_marks_the_observed_values_and_covers_90_percent_of_the_rest(method):
    cube = make_seasonal_cube(80, (12, 14))
    cube[:, :, 2, 3] = np.nan
    step = xr.DataArray(np.arange(80) % 5, dims="time")
    mask = (step == 0) | (step == 2) & (cube.y > cube.y[6])
    result = cube.sits.reconstruct(mask=mask, method=method, quality=True).compute()
    assert result.reflectance.equals(cube.sits.reconstruct(mask=mask, method=method))
    assert result.observed.equals(cube.notnull() & ~mask)
    assert (result.error == 0).equals(result.observed)
    assert result.error.isnull().equals(result.reflectance.isnull())
    is_covered = abs(result.reflectance - cube) <= result.error
    assert 0.85 < is_covered.where(mask & cube.notnull()).mean() < 0.95


def test_intervals_widen_in_a_long_gap():
    cube = make_seasonal_cube(80, step=4)
    is_in_gap = cube.time.dt.month.isin([6, 7, 8])
    error = cube.sits.reconstruct(mask=is_in_gap, method="whittaker", quality=True).error.compute()
    assert error[is_in_gap].mean() > 1.3 * error[~is_in_gap].where(error > 0).mean()


def test_a_cube_without_a_band_dimension_is_accepted():
    index = make_seasonal_cube().isel(band=[3]).rename("ndvi")
    flat = index.squeeze("band", drop=True)
    filled = flat.sits.reconstruct(times="30D")
    assert (filled.dims, filled.name) == (("time", "y", "x"), "ndvi")
    np.testing.assert_array_equal(filled, index.sits.reconstruct(times="30D")[:, 0])
    assert flat.sits.validate(methods=["whittaker"]).notna().all(axis=None)
    assert flat.sits.reconstruct(method="linear", quality=True).error.dims == flat.dims


def test_unscreened_thin_cloud_is_not_copied_into_gaps(monkeypatch):
    monkeypatch.setattr("geohsi.timeseries.cloud_detection._THRESHOLD_BOUNDS", (9, 9))
    monkeypatch.setattr("geohsi.timeseries.cloud_detection._HAZE_THRESHOLD_BOUNDS", (9, 9))
    expected = make_textured_cube()
    cube = expected.copy()
    cube[15] = 0.85 * cube[15] + 0.08
    cube[15, :, 8:] = np.nan
    assert not cube.sits.screen().any()
    filled = cube.sits.reconstruct(method="whittaker", same_day=True)
    assert abs(filled - expected)[15, :, 8:].mean() < 0.01


def test_thin_cloud_on_several_dates_is_not_copied_into_gaps():
    expected = make_textured_cube()
    cube = expected.copy()
    dates = [0, 9, 20]
    cube[dates] = 0.8 * cube[dates] + 0.12
    cube[dates, :, 8:] = np.nan
    assert abs(cube.sits.reconstruct() - expected)[dates, :3, 8:].mean() < 0.012


def test_harvest_on_a_partly_cloudy_date_is_reproduced_under_the_cloud():
    expected = make_textured_cube()
    soil = np.array([0.09, 0.13, 0.19, 0.22], "f4")[:, None, None]
    expected[15:] = soil * np.random.default_rng(2).uniform(0.9, 1.1, expected.shape[2:])
    cube = expected.copy()
    cube[15, :, 8:] = np.nan
    filled = cube.sits.reconstruct(method="whittaker", same_day=True)
    assert abs(filled - expected)[15, :, 8:].mean() < 0.01


@pytest.mark.parametrize("clear_count", [1, 3])
@pytest.mark.parametrize("method", ["auto", "whittaker", "linear"])
def test_intervals_cover_pixels_with_few_clear_dates(method, clear_count):
    cube = make_textured_cube()
    ranks = np.random.default_rng(1).random(cube[:, 0].shape).argsort(axis=0)
    mask = cube[:, 0].drop_vars("band").copy(data=ranks >= clear_count) & (cube.y > cube.y[3])
    assert 0.8 < measure_coverage(cube, mask, method=method) < 0.99


@pytest.mark.parametrize("shape", [(7, 10), (16, 20)])
def test_intervals_cover_a_land_cover_that_the_clear_pixels_lack(shape):
    cube = make_textured_cube(shape=shape)
    is_west = cube.x < cube.x.mean()
    gains = xr.DataArray(np.random.default_rng(1).uniform(0.85, 1.15, 30), dims="time")
    cube = cube.where(~is_west, cube * gains.astype("f4"))
    mask = xr.DataArray(np.arange(30) % 4 == 2, dims="time") & is_west
    assert measure_coverage(cube, mask, method="whittaker", same_day=True) > 0.8
