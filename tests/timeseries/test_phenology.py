import re
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import rasterio
import xarray as xr

import geohsi
from geohsi import GeohsiError
from geohsi.datasets import simulate_delivery
from geohsi.timeseries.growing_seasons import SeasonQuality
from tests.helpers import forbid_compute, make_seasonal_cube

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

SUMMER_2023, SUMMER_2024 = ("2023-05-10", "2023-10-01"), ("2024-04-25", "2024-10-10")


def make_series(*seasons, first="2023-01-01", last="2024-12-31", step="5D", base=0.2, noise=0.0):
    """Return a table of one index that is at half its amplitude on each season's two dates."""
    dates = pd.date_range(first, last, freq=step)
    values = base + np.random.default_rng(0).normal(0, noise, len(dates))
    for start, end, *amplitude in seasons:
        rise, fall = ((dates - pd.Timestamp(date)).days.to_numpy() / 14 for date in (start, end))
        values += (amplitude or [0.5])[0] * (np.tanh(rise) - np.tanh(fall)) / 2
    return xr.DataArray(values[None], {"time": dates}, ("sample", "time"))


def list_seasons(series, **options):
    result = series.sits.extract_phenology(**options).isel(sample=0).compute()
    return result.to_dataframe(["year", "season"]).dropna(subset="amplitude")


def assert_dates_near(actual, expected, tolerance_days=2):
    errors = (actual.to_numpy() - np.array(expected, "M8[D]")) / np.timedelta64(1, "D")
    assert len(actual) == len(expected)
    assert (np.abs(errors) <= tolerance_days).all(), actual


def select_dates(series, first, last):
    return (series.time >= np.datetime64(first)) & (series.time <= np.datetime64(last))


@pytest.mark.parametrize(("step", "noise"), [("1D", 0.02), ("5D", 0.01), ("16D", 0)])
def test_season_is_dated_at_half_its_amplitude(step, noise):
    seasons = list_seasons(make_series(SUMMER_2023, SUMMER_2024, step=step, noise=noise))
    assert seasons.index.tolist() == [(2023, 0), (2024, 0)]
    assert_dates_near(seasons.start, ["2023-05-10", "2024-04-25"])
    assert_dates_near(seasons.peak, ["2023-07-21", "2024-07-18"], 3)
    assert_dates_near(seasons.end, ["2023-10-01", "2024-10-10"])
    np.testing.assert_allclose(seasons.amplitude, 0.5, atol=0.04)
    assert (seasons.quality == 0).all()


def test_threshold_and_integral_follow_a_sinusoid():
    series = make_series(last="2023-12-31", step="1D")
    series += 0.25 * (1 - np.cos(2 * np.pi * np.arange(365) / 365))
    assert list_seasons(series).integral.item() == pytest.approx(365 * (1 / 8 + 0.25 / np.pi), 0.02)
    assert_dates_near(list_seasons(series, threshold=0.25).start, ["2023-03-03"])


def test_season_across_new_year_belongs_to_the_year_of_its_peak():
    seasons = list_seasons(make_series(("2023-11-10", "2024-04-15")))
    assert seasons.index.tolist() == [(2024, 0)]
    assert_dates_near(seasons.start, ["2023-11-10"])


def test_crops_of_a_year_are_numbered_by_date_and_the_largest_are_kept():
    crops = [("2023-02-01", "2023-04-10", 0.4), ("2023-06-01", "2023-08-01", 0.3)]
    series = make_series(*crops, ("2023-09-20", "2023-12-01", 0.6), first="2022-10-01")
    assert_dates_near(list_seasons(series).start, ["2023-02-01", "2023-06-01", "2023-09-20"], 3)
    seasons = list_seasons(series, max_season_count=2)
    assert seasons.index.tolist() == [(2023, 0), (2023, 1)]
    assert_dates_near(seasons.start, ["2023-02-01", "2023-09-20"], 3)


def test_weak_annual_seasons_stay_separate():
    series = make_series((*SUMMER_2023, 0.14), (*SUMMER_2024, 0.13), base=0.15)
    assert_dates_near(list_seasons(series).start, ["2023-05-10", "2024-04-25"])


def test_min_amplitude_admits_an_index_with_a_small_range():
    series = make_series((*SUMMER_2023, 0.06), base=0.34)
    assert list_seasons(series).empty
    assert_dates_near(list_seasons(series, min_amplitude=0.03).start, ["2023-05-10"])


@pytest.mark.parametrize(("base", "noise"), [(0.8, 0), (0.6, 0.04), (0.08, 0.03), (-0.2, 0.03)])
def test_evergreen_bare_and_water_pixels_have_no_season(base, noise):
    result = make_series(base=base, noise=noise).sits.extract_phenology().compute()
    assert result.start.isnull().all()
    assert (result.quality == SeasonQuality.NO_SEASON).all()


@pytest.mark.parametrize("clear_count", [0, 4])
def test_pixel_with_too_few_dates_is_told_from_one_with_no_season(clear_count):
    series = make_series(SUMMER_2023)
    series[:, clear_count:] = np.nan
    assert (series.sits.extract_phenology().quality == SeasonQuality.TOO_FEW_DATES).all()


def test_dates_beyond_the_series_are_missing_and_the_others_unchanged():
    series = make_series(SUMMER_2023, SUMMER_2024, first="2023-06-20", last="2024-08-01")
    seasons = list_seasons(series)
    assert seasons.start.isnull().tolist() == [True, False]
    assert seasons.end.isnull().tolist() == [False, True]
    assert_dates_near(seasons.end.dropna(), ["2023-10-01"])
    assert_dates_near(seasons.start.dropna(), ["2024-04-25"])
    assert seasons.quality.tolist() == [SeasonQuality.INCOMPLETE] * 2


def test_season_that_is_still_rising_is_not_reported():
    assert len(list_seasons(make_series(SUMMER_2023, SUMMER_2024, last="2024-05-05"))) == 1


def test_date_in_a_long_gap_is_flagged():
    series = make_series(SUMMER_2023, SUMMER_2024)
    mask = select_dates(series, "2023-04-15", "2023-06-01")
    mask |= select_dates(series, "2024-09-20", "2024-11-01")
    expected = [SeasonQuality.START_IN_GAP, SeasonQuality.END_IN_GAP]
    assert list_seasons(series, mask=mask).quality.tolist() == expected
    assert list_seasons(series, mask=mask, max_gap_days=60).quality.tolist() == [0, 0]


def test_dips_and_spikes_make_no_season():
    series = make_series(SUMMER_2023)
    series = series.where(~select_dates(series, "2023-07-10", "2023-07-22"), 0.1)
    series = series.where(series.time != series.time[100], 3.0)
    assert_dates_near(list_seasons(series).end, ["2023-10-01"])


def test_unmasked_snow_does_not_move_the_start():
    cover = make_series(SUMMER_2023, SUMMER_2024)
    soil, leaf = xr.DataArray([[0.06, 0.12, 0.2], [0.02, 0.02, 0.6]], dims=("end", "band"))
    table = (soil + (leaf - soil) * cover).assign_coords(band=["blue", "red", "nir"])
    snowy = table.where(~select_dates(table, "2023-12-15", "2024-03-10"), 0.7)
    assert_dates_near(list_seasons(snowy).start, list_seasons(table).start, 0)


def test_composites_are_dated_at_the_middle_of_their_periods():
    composites = make_series(SUMMER_2023, step="1D").sits.compute_composite("MS")
    assert_dates_near(list_seasons(composites).start, ["2023-05-10"], 5)


@pytest.fixture(scope="module")
def cube():
    return make_seasonal_cube(n_dates=80)


@pytest.fixture(scope="module")
def seasons(cube):
    return cube.sits.extract_phenology().compute()


def test_chunks_date_order_and_cropping_change_no_date(cube, seasons, monkeypatch):
    monkeypatch.setattr("geohsi.timeseries.pixelwise._MAX_TILE_SIZE", 1)
    with forbid_compute():
        chunked = cube[::-1, :, 1:].chunk(time=50, x=5).sits.extract_phenology()
    assert seasons.start.sel(year=2024, season=0).notnull().all()
    xr.testing.assert_identical(chunked.compute(), seasons.isel(y=slice(1, None)))


def test_table_gives_the_dates_of_its_cube(cube, seasons):
    table = cube.isel(y=0, drop=True).rename(x="sample")
    starts = table.sits.extract_phenology().start
    assert starts.dims == ("sample", "year", "season")
    np.testing.assert_array_equal(starts, seasons.start.isel(y=0).transpose("x", ...))


def test_result_survives_both_writers(seasons, tmp_path):
    geohsi.write_zarr(seasons.chunk(x=8), tmp_path / "seasons.zarr")
    stored = xr.open_zarr(tmp_path / "seasons.zarr", consolidated=False, decode_coords="all")
    xr.testing.assert_equal(stored.compute(), seasons)
    geohsi.write_geotiff(seasons[["start"]].transpose("x", ...), tmp_path / "seasons")
    starts = geohsi.open_scene(tmp_path / "seasons/start.tif").spectra
    np.testing.assert_array_equal(starts[3], seasons.start.sel(year=2024, season=0))
    with rasterio.open(tmp_path / "seasons/start.tif") as dataset:
        assert dataset.descriptions[3] == "year 2024, season 0"


def test_missing_lazy_day_of_year_is_never_written_as_a_number(seasons, tmp_path):
    days = seasons.start.sel(year=2024).chunk(season=1).dt.dayofyear
    geohsi.write_geotiff(days, tmp_path / "days.tif")
    with rasterio.open(tmp_path / "days.tif") as dataset:
        np.testing.assert_array_equal(dataset.read(), seasons.start.sel(year=2024).dt.dayofyear)
    with pytest.raises(GeohsiError, match=r"astype\(float\)"):
        geohsi.write_zarr(days, tmp_path / "days.zarr")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threshold": 50}, "threshold must be a fraction"),
        ({"min_amplitude": 0}, "min_amplitude must be"),
        ({"max_season_count": 99}, "at most 12"),
        ({"index": "NBR"}, "needs swir22"),
    ],
)
def test_invalid_argument_is_named(cube, options, message):
    with pytest.raises(GeohsiError, match=message):
        cube.sits.extract_phenology(**options)


def test_mato_grosso_has_two_seasons_only_under_double_cropping(data):
    arrays = np.load(data / "mato-grosso-modis.npz")
    coords = {"time": arrays["dates"][0].astype("M8[ns]"), "band": arrays["bands"]}
    table = xr.DataArray(arrays["values"], coords, ("sample", "time", "band"))
    counts = table.sits.extract_phenology().amplitude.count(("year", "season")).to_pandas()
    assert (counts == 2).groupby(arrays["label"]).mean()[["Soy_Corn", "Soy_Cotton"]].min() >= 0.95
    natural_labels = ["Forest", "Cerrado", "Pasture"]
    assert (counts >= 2).groupby(arrays["label"]).mean()[natural_labels].max() < 0.05


@pytest.mark.filterwarnings("ignore:loss.tif holds no data")  # the simulated fields never change
def test_tutorial_runs(tmp_path, monkeypatch):
    text = (Path(__file__).parents[2] / "docs/monitoring.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    simulate_delivery("planet_order", shape=(10, 16), n_days=40)
    names = {}
    for block in re.findall(r"```python\n(.*?)```", text, re.S):
        exec(block, names)
    plt.close("all")
    assert geohsi.open_scene("green_up.tif").spectra.notnull().any()
    assert Path("loss.tif").exists()
