"""Gap filling by each method, and its input validation."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import geohsi
from geohsi.timeseries.series import Series
from tests.helpers import BANDS, forbid_compute, make_seasonal_cube


@pytest.fixture(params=["auto", "bert", "whittaker", "linear"])
def fill(request, pretrained, monkeypatch):
    monkeypatch.setattr("geohsi.timeseries.temporal_ensemble._NETWORK_VALIDATION_PIXEL_COUNT", 8)
    model = pretrained[1] if request.param in ("auto", "bert") else None
    return lambda cube, **options: cube.sits.reconstruct(model, method=request.param, **options)


def select_summer(cube):
    return cube.time.dt.month.isin([7, 8])


def test_gaps_are_filled_and_other_values_are_unchanged(fill):
    cube = make_seasonal_cube()
    cube[:, :, 2, 3] = np.nan
    mask = select_summer(cube) | (
        (cube.band == "red") & (cube.x > cube.x[9]) & (cube.time.dt.month == 3)
    )
    filled = fill(cube, mask=mask)
    assert filled.chunks
    filled = filled.compute()
    xr.testing.assert_identical(filled.where(cube.notnull() & ~mask), cube.where(~mask))
    np.testing.assert_array_equal(filled.isnull(), cube.isnull().all("time").broadcast_like(cube))
    assert 0 < abs(filled - cube).where(mask).mean() < 0.02


def test_result_is_independent_of_chunks_order_and_masked_values(fill):
    cube = make_seasonal_cube(shape=(5, 9))
    expected = fill(cube, mask=select_summer(cube)).compute()
    other = (
        cube.where(~select_summer(cube), 99).chunk(time=7, band=1, x=4).transpose("x", "time", ...)
    )
    shuffled = other.isel(time=np.random.default_rng(0).permutation(40))
    filled = fill(shuffled, mask=select_summer(cube))
    assert filled.equals(fill(shuffled, mask=select_summer(shuffled).drop_vars("time")))
    assert filled.dims == other.dims
    xr.testing.assert_identical(filled.time, shuffled.time)
    xr.testing.assert_identical(filled.sortby("time").transpose(*cube.dims).compute(), expected)


@pytest.mark.parametrize("method", ["auto", "bert"])
def test_masked_values_affect_neither_fitting_nor_pretraining(method, monkeypatch):
    monkeypatch.setattr("geohsi.networks.recipes.Schedule.count_steps", lambda *_: 4)
    cube = make_seasonal_cube(n_dates=12, step=30)
    mask = select_summer(cube)
    first = cube.sits.reconstruct(mask=mask, method=method)
    second = cube.where(~mask, 5).chunk(3).sits.reconstruct(mask=mask, method=method)
    xr.testing.assert_identical(first.compute(), second.compute())
    assert first.notnull().all()


def test_a_dates_value_does_not_depend_on_which_other_times_are_requested(fill):
    cube = make_seasonal_cube(shape=(5, 8))
    weekly = fill(cube, times="7D")
    assert (weekly.time.diff("time") == np.timedelta64(7, "D")).all()
    times = [
        cube.time.values[30],
        weekly.time.values[9],
        *pd.to_datetime(["2024-02-29", "2026-01-01"]),
    ]
    listed = fill(cube, times=times).compute()
    assert listed.notnull().all()
    xr.testing.assert_allclose(listed[0], fill(cube)[30], atol=1e-5)
    xr.testing.assert_allclose(listed[1], weekly[9], atol=1e-5)


@pytest.mark.parametrize(("date_count", "step"), [(6, 50), (6, 400), (2000, 1), (1, 1)])
def test_short_sparse_and_long_series_are_filled(fill, date_count, step):
    cube = make_seasonal_cube(date_count, (2, 3), step, cloud=0.3)
    np.testing.assert_array_equal(fill(cube).notnull().all("time"), cube.notnull().any("time"))


def test_denoising_changes_clear_values_too(pretrained):
    cube, model = pretrained
    denoised = cube.sits.reconstruct(model, denoise=True).compute()
    assert denoised.std("y").mean() < 0.8 * cube.std("y").mean()
    assert 0 < abs(denoised - cube).mean() < 0.015


def test_same_day_regression_reproduces_light_haze():
    cube = make_seasonal_cube(shape=(20, 14))
    cube[15] = cube[15] * 1.1 + 0.025
    mask = (cube.time == cube.time[15]) & (cube.y > cube.y[10])
    uncorrected, corrected = (
        abs(cube.sits.reconstruct(mask=mask, method="whittaker", same_day=same_day) - cube)
        .where(mask)
        .mean()
        for same_day in (False, True)
    )
    assert corrected < 0.013 < 0.035 < uncorrected


def test_undetected_cloud_is_not_propagated_on_an_overcast_day():
    cube = make_seasonal_cube(shape=(30, 14))
    cube[15, :, :4] = 0.6
    cube[15, :, 4:] = np.nan
    filled = cube.sits.reconstruct(method="whittaker", same_day=True)
    assert filled[15, :, 4:].max() < 0.4


def test_result_is_independent_of_band_order_and_table_layout(pretrained):
    cube, model = pretrained
    expected = cube.sits.reconstruct(model, same_day=False).compute()
    reordered = cube.sel(band=BANDS[::-1]).sits.reconstruct(model, same_day=False)
    xr.testing.assert_allclose(reordered.sel(band=BANDS), expected, atol=1e-5)
    table = cube.stack(sample=("y", "x"), create_index=False).transpose("sample", ...)
    filled = table.sits.reconstruct(model)
    assert filled.dims == table.dims
    assert abs(filled.values - expected.values.reshape(40, 4, -1).transpose(2, 0, 1)).mean() < 0.003


def test_bounded_pixel_sample_includes_a_small_clear_area():
    cube = make_seasonal_cube(n_dates=2, shape=(1200, 1300), cloud=0)
    assert Series.from_xarray(cube).draw_sample(0).require_clear_pixels().values.shape == (
        2,
        4,
        4096,
    )
    cube[..., :-2, :] = cube[..., :-3] = np.nan
    assert set(Series.from_xarray(cube).draw_sample(0).require_clear_pixels().rows) == {1198, 1199}


def test_linear_filling_is_fully_lazy():
    cube = make_seasonal_cube().chunk()
    with forbid_compute():
        assert cube.sits.reconstruct(method="linear").shape == cube.shape


def test_validation_errors_equal_the_errors_of_reconstruct(pretrained):
    cube = make_seasonal_cube()
    report = cube.sits.validate(methods=["linear", "whittaker"])
    assert list(report.columns) == [*BANDS, "mean", "relative", "covered"]
    assert list(report.index.unique("hidden")) == ["gap", "days", "cloud"]
    model = pretrained[1]
    report = cube.sits.validate(model, mask=select_summer(cube)).loc["mask"]
    for method, method_model in {"linear": None, "whittaker": None, "auto": model}.items():
        filled = cube.sits.reconstruct(method_model, mask=select_summer(cube), method=method)
        expected = abs(filled - cube).where(select_summer(cube)).mean(("time", "y", "x"))
        np.testing.assert_allclose(report.loc[method, BANDS], expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda cube, model: cube.sits.reconstruct(model, mask=select_summer(cube)[1:]),
            "39 steps along time, and the series 40",
        ),
        (
            lambda cube, model: cube.sits.reconstruct(
                model, mask=cube.x.assign_coords(x=cube.x + 2) > 0
            ),
            "along x it has",
        ),
        (
            lambda cube, model: cube.sits.reconstruct(model, mask=xr.DataArray([True], dims="lat")),
            "along lat",
        ),
        (
            lambda cube, model: cube.sits.reconstruct(model, mask=np.ones(40, bool)),
            "boolean DataArray",
        ),
        (
            lambda cube, model: cube.sits.reconstruct(model, mask=cube.time.notnull()),
            "no clear value",
        ),
        (lambda cube, model: cube.sel(band=BANDS[:3]).sits.reconstruct(model), "lacks nir"),
        (lambda cube, model: (cube * 10_000).sits.reconstruct(model), "another scale"),
        (lambda cube, model: cube.sits.reconstruct(model, times=["01/02/2024"]), "YYYY-MM-DD"),
        (lambda cube, model: cube.sits.reconstruct(model, times="weekly"), "'7D'"),
        (lambda cube, model: cube.sits.reconstruct(model, method="linear"), "takes no model"),
        (lambda cube, model: cube.sits.validate(model, methods=["linear"]), "takes a model"),
        (lambda cube, model: cube.sits.validate(model, mask={}), "hides no clear value"),
        (
            lambda cube, model: cube.sits.reconstruct(method="linear", denoise=True),
            "denoise does not",
        ),
        (lambda cube, model: cube.sits.reconstruct(method="spline"), "'whittaker'"),
        (lambda cube, model: cube.isel(time=[0, 0, 1]).sits.reconstruct(model), "occurs twice"),
        (lambda cube, model: cube.isel(x=0).sits.reconstruct(model), "Expected a cube"),
        (lambda cube, model: cube.isel(time=[0, 1]).sits.pretrain(), "3 clear dates"),
    ],
)
def test_invalid_input_raises_an_error_that_names_the_cause(pretrained, call, message):
    with pytest.raises(geohsi.GeohsiError, match=message):
        call(*pretrained)
