import datetime
import re
from pathlib import Path

import geopandas
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import shapely
import xarray as xr

import geohsi
from geohsi import GeohsiError
from geohsi.timeseries.harmonic_regression import invert_cholesky_factor
from tests.helpers import BANDS, forbid_compute, make_raster

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

SHAPE = (5, 8)
CHANGE_DATE = np.datetime64("2024-06-10")
DAY = np.timedelta64(1, "D")
FOREST = np.array([0.03, 0.05, 0.035, 0.3])
FOREST_AMPLITUDE = np.array([-0.005, -0.005, -0.015, 0.12])
CLEARING_SHIFT = np.array([0.04, 0.05, 0.09, -0.08])
SNOW = np.array([0.6, 0.6, 0.6, 0.62])
WATER = np.array([0.04, 0.04, 0.03, 0.02])


def simulate_forest(start="2022-01-01", end="2025-06-01", step_days=6, gap_fraction=0.3):
    """Return a cube of deciduous forest with noise, gaps and undetected clouds."""
    rng = np.random.default_rng(0)
    time = pd.date_range(start, end, freq=f"{step_days}D")
    season = np.cos(2 * np.pi * (time.day_of_year.to_numpy() - 200) / 365)
    values = (FOREST + season[:, None] * FOREST_AMPLITUDE)[..., None, None]
    values = values * rng.normal(1, 0.06, (len(time), len(BANDS), *SHAPE))
    draws = rng.random((len(time), 1, *SHAPE))
    values = np.where(draws < gap_fraction, np.nan, values + 0.25 * (draws > 0.97))
    return make_raster(values.astype("f4"), time=time, band=BANDS).rename("reflectance")


def is_within(cube, start, day_count):
    start = np.datetime64(start)
    return (cube.time >= start) & (cube.time < start + day_count * DAY)


def add_clearing(cube, start=CHANGE_DATE, day_count=10_000):
    return cube + is_within(cube, start, day_count) * xr.DataArray(CLEARING_SHIFT, dims="band")


def cover_with(cube, spectrum, start, day_count):
    covered = 0.05 * cube + xr.DataArray(spectrum, dims="band")
    return cube.where(~is_within(cube, start, day_count), covered)


def detect_changes(cube, *arguments, **options):
    return cube.sits.detect_changes(*arguments, **options).compute()


def get_first_clear_dates(cube, start):
    is_candidate = cube.notnull().all("band") & (cube.time >= start)
    return is_candidate.idxmax("time")


@pytest.fixture(scope="module")
def forest():
    return simulate_forest()


@pytest.fixture(scope="module")
def cleared(forest):
    return add_clearing(forest)


@pytest.fixture(scope="module")
def changes(cleared):
    return detect_changes(cleared)


def test_seasons_and_missed_clouds_are_no_change(forest):
    result = detect_changes(forest)
    assert result.date.isnull().all()
    assert result.magnitude.isnull().all()
    assert (result.score < 2).all()


def test_a_clearing_is_dated_to_its_first_clear_date(cleared, changes):
    errors = (changes.date - get_first_clear_dates(cleared, CHANGE_DATE)) / DAY
    assert (errors == 0).mean() > 0.8
    assert abs(errors).max(skipna=False) <= 30


def test_the_magnitude_is_the_signed_shift_of_each_band(changes):
    assert changes.magnitude.dims == ("band", "y", "x")
    np.testing.assert_allclose(changes.magnitude.mean(("y", "x")), CLEARING_SHIFT, rtol=0.15)


def test_a_change_in_a_long_gap_is_dated_inside_it_with_a_wide_interval(cleared):
    gap = is_within(cleared, CHANGE_DATE - 70 * DAY, 140)
    result = detect_changes(cleared, mask=gap)
    assert (abs(result.date - CHANGE_DATE) < 30 * DAY).all()
    assert (result.earliest_date < CHANGE_DATE - 50 * DAY).all()
    assert (result.latest_date > CHANGE_DATE + 50 * DAY).all()


def test_a_clearing_that_regrows_is_found_in_a_long_series():
    cube = simulate_forest("2000-01-01", step_days=16)
    years = (cube.time - np.datetime64("2011-06-10")) / (365 * DAY)
    remaining = (years >= 0) * (1 - years / 5).clip(0, 1)
    result = detect_changes(cube + remaining * xr.DataArray(CLEARING_SHIFT, dims="band"))
    assert (abs(result.date - np.datetime64("2011-06-10")) < 90 * DAY).mean() > 0.95


def test_annual_composites_show_a_clearing():
    cube = simulate_forest("2000-07-01", step_days=365, gap_fraction=0)
    result = detect_changes(add_clearing(cube, "2012-01-01"))
    assert (result.date.dt.year.isin([2011, 2012])).mean() > 0.8


@pytest.mark.parametrize("start", ["2022-01-01", "2023-11-15", "2024-12-20"])
@pytest.mark.parametrize("options", [{}, {"index": "NDVI"}, {"since": "2023-06-01"}])
def test_five_months_of_snow_in_one_winter_are_no_change(forest, start, options):
    assert detect_changes(cover_with(forest, SNOW, start, 150), **options).date.isnull().all()


def test_a_surface_that_stays_white_is_a_change():
    cube = cover_with(simulate_forest("2019-01-01"), SNOW, "2022-06-10", 10_000)
    assert (detect_changes(cube).date.dt.year == 2022).all()


def test_a_change_must_last_for_min_duration(forest):
    flooded = cover_with(forest, WATER, "2025-04-01", 70)
    assert detect_changes(flooded).date.isnull().all()
    assert detect_changes(flooded, min_duration=30).date.notnull().mean() > 0.9


def test_the_threshold_applies_to_the_score(cleared, changes):
    threshold = float(changes.score.min()) + 0.01
    result = detect_changes(cleared, threshold=threshold)
    assert result.date.notnull().equals(result.score >= threshold)
    assert 0 < result.date.notnull().mean() < 1


def test_an_index_is_tested_instead_of_the_bands(cleared):
    result = detect_changes(cleared, "NDVI")
    assert result.band.to_numpy().tolist() == ["NDVI"]
    assert (result.magnitude < -0.3).all()
    assert (abs(result.date - CHANGE_DATE) < 60 * DAY).all()


@pytest.mark.parametrize(
    "transform",
    [
        lambda cube: cube.chunk(time=50, band=1, y=2, x=3),
        lambda cube: cube.isel(time=slice(None, None, -1)).transpose("x", "band", "y", "time"),
        lambda cube: cube * 10_000,
        lambda cube: xr.concat([cube, cube], "band"),
    ],
    ids=["chunks", "order", "units", "repeated bands"],
)
def test_the_result_does_not_depend_on_the_form_of_the_cube(cleared, changes, transform):
    result = detect_changes(transform(cleared))
    xr.testing.assert_equal(result.date, changes.date)
    xr.testing.assert_allclose(result.score, changes.score, rtol=1e-3)


def test_a_repeated_date_uses_its_first_unmasked_observation(cleared, changes):
    repeated = xr.concat([cleared[::20] + 1, cleared, cleared[::30] + 0.3], "time")
    is_invalid = repeated.sel(band="blue", drop=True) > 1
    xr.testing.assert_equal(detect_changes(repeated, mask=is_invalid).date, changes.date)


def test_a_table_in_small_tiles_gives_the_cubes_result(cleared, changes, monkeypatch):
    monkeypatch.setattr("geohsi.timeseries.series._TILE_SIZE", 20_000)
    monkeypatch.setattr("geohsi.timeseries.change_detection._BATCH_SIZE", 10_000)
    table = cleared.stack(sample=("y", "x"), create_index=False).transpose("sample", ...)
    result = detect_changes(table)
    assert result.magnitude.dims == ("sample", "band")
    np.testing.assert_array_equal(result.date, changes.date.to_numpy().ravel())


@pytest.mark.parametrize("options", [{}, {"index": "NDVI", "since": "2024-01-01"}])
def test_the_result_is_lazy_and_georeferenced(cleared, options):
    with forbid_compute():
        result = cleared.chunk().sits.detect_changes(**options)
    assert result.rio.crs == cleared.rio.crs
    assert result.rio.transform() == cleared.rio.transform()


@pytest.mark.parametrize("options", [{}, {"since": "2024-01-01"}])
def test_a_pixel_with_too_few_dates_has_no_score(cleared, options):
    cube = cleared.copy()
    cube[:, :, 0, 0] = cube[:-8, :, 0, 1] = np.nan
    result = detect_changes(cube, **options)
    assert np.argwhere(result.score.isnull().data).tolist() == [[0, 0], [0, 1]]
    assert result.date.isnull().equals(result.score.isnull())


def test_a_band_without_data_is_ignored(cleared):
    result = detect_changes(cleared.where(cleared.band != "green"))
    assert result.date.notnull().all()
    assert result.magnitude.isnull().any(("y", "x")).data.tolist() == [False, True, False, False]


def test_an_alert_is_provisional_until_it_has_lasted(cleared):
    before, early, late = (
        detect_changes(cleared.sel(time=slice(end)), since="2024-01-01")
        for end in ("2024-06-01", "2024-08-15", "2024-11-01")
    )
    assert (before.status == 0).mean() > 0.95
    assert (early.status == 1).mean() > 0.9
    assert early.confirmation_date.notnull().equals(early.status == 2)
    assert (late.status == 2).all()
    assert (late.confirmation_date - late.date >= 90 * DAY).all()
    assert (late.date == get_first_clear_dates(cleared, CHANGE_DATE)).mean() > 0.85
    np.testing.assert_allclose(late.magnitude.mean(("y", "x")), CLEARING_SHIFT, rtol=0.2)


def test_later_dates_do_not_alter_a_confirmed_alert(cleared):
    earlier = detect_changes(cleared.sel(time=slice("2024-11-01")), since="2024-01-01")
    later = detect_changes(cover_with(cleared, WATER, "2024-11-02", 300), since="2024-01-01")
    xr.testing.assert_allclose(earlier, later, rtol=1e-3)


def test_a_provisional_alert_is_withdrawn_when_the_pixel_recovers(forest):
    flooded = cover_with(forest, WATER, CHANGE_DATE, 50)
    during = detect_changes(flooded.sel(time=slice("2024-07-28")), since="2024-01-01")
    assert (during.status == 1).mean() > 0.9
    assert (detect_changes(flooded, since="2024-01-01").status == 0).mean() > 0.95


def test_a_change_within_the_history_raises_no_alert(forest):
    result = detect_changes(add_clearing(forest, "2023-08-01"), since="2024-09-01")
    assert (result.status == 0).mean() > 0.95


def test_a_pixel_without_a_new_clear_date_has_no_status(forest):
    result = detect_changes(forest, since="2024-01-01", mask=forest.time.dt.year >= 2024)
    assert (result.status == result.status.nodata).all()


def test_a_confirmation_may_take_over_half_as_long_as_the_history(cleared):
    result = detect_changes(cleared.sel(time=slice("2023", None)), since="2024", min_duration=300)
    assert (result.confirmation_date - result.date >= 300 * DAY).mean() > 0.9


def test_monitoring_reads_only_three_years_of_history():
    cube = simulate_forest("2019-01-01", step_days=12).chunk(time=20)

    def refuse_first_block(block, block_id=None):
        assert block_id[0] > 0
        return block

    guarded = cube.copy(data=cube.data.map_blocks(refuse_first_block, meta=cube.data._meta))
    result = detect_changes(guarded, since=datetime.date(2024, 1, 1))
    assert result.score.notnull().all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threshold": 0}, "threshold must be a number above 0"),
        ({"min_duration": "90D"}, "min_duration must be a whole number"),
        ({"min_duration": 1000}, "min_duration must be at most 365 days"),
        ({"since": 2024}, "since must be a date such as"),
        ({"since": "01/02/2024"}, "since must be a date such as"),
        ({"since": "2026-01-01"}, "at most the series' last date, 2025-05-27"),
        ({"since": "2022-06-01"}, "needs a history .* starts on 2022-01-01"),
        ({"index": "NBR"}, "NBR needs swir22"),
    ],
)
def test_invalid_arguments_are_refused(forest, options, message):
    with pytest.raises(GeohsiError, match=message):
        forest.sits.detect_changes(**options)


def test_one_year_is_refused_since_it_cannot_tell_a_change_from_a_season(forest):
    with pytest.raises(GeohsiError, match="over 420 days .* has 61 over 360 days"):
        forest.sel(time="2022").sits.detect_changes()


def test_too_many_bands_are_refused(forest):
    with pytest.raises(GeohsiError, match="68 bands; the limit is 64"):
        xr.concat([forest] * 17, "band").sits.detect_changes()


def test_the_batched_inverse_cholesky_factor_equals_numpys():
    factors = np.random.default_rng(0).normal(size=(9, 5, 7))
    matrices, diagonal = factors @ factors.mT, np.arange(5.0)
    expected = np.linalg.inv(np.linalg.cholesky(matrices + np.diag(diagonal)))
    actual = invert_cholesky_factor(matrices, diagonal[:, None])
    np.testing.assert_allclose(actual, expected, atol=1e-12)


@pytest.mark.parametrize(
    ("name", "expected", "tolerance_days"),
    [("pyxccd-fire", "2024-03-23", 0), ("bfast-harvest", "2004-08-28", 60)],
)
def test_real_disturbances_are_dated(data, name, expected, tolerance_days):
    arrays = np.load(data / f"{name}.npz")
    table = xr.DataArray(arrays["values"], {"time": arrays["dates"]}, ("sample", "time", "band"))
    mask = xr.DataArray(arrays["qa"] > 1, dims=("sample", "time")) if "qa" in arrays else None
    date = detect_changes(table, mask=mask).date.to_numpy()[0]
    assert abs(date - np.datetime64(expected)) <= tolerance_days * DAY


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_manuals_page_runs(tmp_path, monkeypatch):
    page = Path(__file__).parents[2] / "docs/changes.md"
    monkeypatch.chdir(tmp_path)
    cube = add_clearing(simulate_forest("2023-01-01", "2025-01-01", step_days=12, gap_fraction=0))
    monkeypatch.setattr(geohsi, "open_series", lambda path: cube)
    parcels = [shapely.box(*cube.rio.bounds())]
    geopandas.GeoDataFrame(geometry=parcels, crs=cube.rio.crs).to_file("parcels.gpkg")

    names = {}
    for block in re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.S):
        exec(compile(block, page, "exec"), names)
    plt.close("all")
    assert names["parcels"].loc[1, "coverage"] > 0.9
    assert Path("alerts/status.tif").exists()
