import dask.array as da
import numpy as np
import pandas as pd
import pytest
import shapely
import xarray as xr

import geohsi
from geohsi import GeohsiError, zonal_stats
from tests.helpers import make_raster
from tests.postprocessing.test_zonal import make_features

SHAPE = (4, 6)
FIRST_DATE = np.datetime64("2023-05-01", "ns")
DAY = np.timedelta64(1, "D")


@pytest.fixture
def parcels():
    """One parcel with dates in three of its four columns, and one without any date."""
    return make_features([shapely.box(0, 0, 4, 4), shapely.box(4, 0, 6, 4)])


@pytest.fixture
def dates():
    offsets = np.array([0, 10, 21, "NaT", "NaT", "NaT"], "timedelta64[D]")
    return make_raster(np.zeros(SHAPE)).copy(data=np.tile(FIRST_DATE + offsets, (SHAPE[0], 1)))


@pytest.fixture
def phenology(dates):
    offsets = xr.DataArray([[0, 100], [365, 465]], {"year": [2023, 2024], "season": [0, 1]})
    starts = (dates + offsets * DAY).transpose("year", "season", ...)
    amplitudes = starts.notnull() * np.float32(0.5)
    return xr.Dataset(
        {"start": starts, "amplitude": amplitudes, "quality": amplitudes.astype("u1")}
    )


def save(raster, form, directory):
    if form == "memory":
        return raster
    if form == "zarr":
        geohsi.write_zarr(raster, directory / "result.zarr")
        return directory / "result.zarr"
    path = directory / ("result" if isinstance(raster, xr.Dataset) else "result.tif")
    geohsi.write_geotiff(raster, path)
    return path


@pytest.mark.parametrize("form", ["memory", "geotiff", "zarr"])
def test_dates_are_summarised_as_dates(dates, parcels, form, tmp_path):
    table = zonal_stats(save(dates.rename("date"), form, tmp_path), parcels)

    expected = pd.to_datetime(["2023-05-01", "2023-05-11", "2023-05-22"]).tolist()
    assert table.loc[0, ["min", "mean", "max"]].tolist() == expected
    assert table.loc[0, "std"] == pytest.approx(np.std([0, 10, 21]))
    assert table["coverage"].tolist() == [0.75, 0]
    assert table.loc[1, ["min", "mean", "max", "std"]].isna().all()


@pytest.mark.parametrize("form", ["memory", "geotiff", "zarr"])
def test_phenology_gets_columns_for_each_variable_and_season(phenology, parcels, form, tmp_path):
    source = save(phenology, form, tmp_path)
    table = zonal_stats(source, parcels)

    assert table.loc[0, "start_mean_2023_1"] == pd.Timestamp("2023-08-19")
    assert table.loc[0, "start_mean_2024_0"] == pd.Timestamp("2024-05-10")
    assert table["start_coverage_2024_1"].tolist() == [0.75, 0]
    assert table["amplitude_mean_2023_0"].tolist() == pytest.approx([0.375, 0])
    assert not table.columns.str.startswith("quality").any()
    starts = zonal_stats(source, parcels, variable="start")
    assert starts["mean_2023_1"].equals(table["start_mean_2023_1"])


def test_the_variables_of_a_lazy_dataset_are_computed_once(dates, parcels):
    calls = []

    def record_call(block):
        calls.append(block.shape)
        return block

    shared = da.from_array(dates.data).map_blocks(record_call, meta=dates.data[:0, :0])
    lazy = dates.copy(data=shared)
    table = zonal_stats(xr.Dataset({"date": lazy, "is_changed": lazy.notnull()}), parcels)

    assert calls == [SHAPE]
    assert table["is_changed_class_code"].tolist() == [1, 0]


def test_durations_are_summarised_in_days(dates, parcels):
    assert zonal_stats(dates - FIRST_DATE, parcels).loc[0, "max"] == 21


def test_a_lazy_day_of_year_leaves_out_missing_dates(dates, parcels):
    lazy, computed = (zonal_stats(one.dt.dayofyear, parcels) for one in (dates.chunk(), dates))
    pd.testing.assert_frame_equal(lazy, computed)
    assert lazy.loc[0, "min"] == 121


def test_an_unknown_variable_is_refused_with_the_known_ones(phenology, parcels):
    with pytest.raises(GeohsiError, match="amplitude, quality, start, not 'begin'"):
        zonal_stats(phenology, parcels, variable="begin")


@pytest.mark.parametrize("form", ["memory", "geotiff"])
def test_dates_are_not_class_codes(dates, form, tmp_path):
    with pytest.raises(GeohsiError, match="holds dates, not classes"):
        geohsi.sieve(save(dates, form, tmp_path), 2)
