"""Cubes as odc-stac and stackstac return them, and whole series in single files."""

import shutil

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import geohsi
from geohsi import GeohsiError, GeohsiWarning
from tests.helpers import forbid_compute, make_pixels, make_raster, make_seasonal_cube, write_tiff
from tests.io.products import (
    EXPECTED,
    IS_CLEAR,
    NIR,
    PRODUCT_TRANSFORM,
    RED,
    SCL,
    encode_reflectance,
)

BASELINES = "time", ["03.00", "04.00"]
DATES = pd.to_datetime(["2021-06-01", "2022-06-01"])
ESA_NAMES, EARTH_SEARCH_NAMES = ["B04", "B08", "SCL"], ["red", "nir", "scl"]


def build_cube(names=ESA_NAMES, offsets=(0, -0.1), scale=1e-4, mask=SCL, dates=DATES):
    """Return digital numbers (time, band, y, x) of RED, NIR and a mask, with an offset per date."""
    steps = [
        [encode_reflectance(RED, scale, offset), encode_reflectance(NIR, scale, offset), mask]
        for offset in offsets
    ]
    return make_raster(np.array(steps), PRODUCT_TRANSFORM, time=dates, band=names)


def rescale_bands(cube, scale, offset):
    return cube.where(cube.band == cube.band[-1], cube * scale + offset)


def assert_is_expected(cube):
    np.testing.assert_allclose(cube, [EXPECTED] * 2, atol=2e-5)


@pytest.mark.parametrize("options", [{}, {"scale": 1e-4}])
def test_each_date_is_calibrated_by_its_baseline(options):
    stackstac = build_cube().astype("f8").assign_coords({"s2:processing_baseline": BASELINES})
    odc_stac = build_cube().to_dataset("band").assign(s2_processing_baseline=BASELINES)
    for source in (stackstac.chunk(time=1, band=1), odc_stac):
        cube = geohsi.open_series(source, bands=["red", "nir"], **options)
        assert_is_expected(cube)
    calibrated = cube.assign_coords({"s2:processing_baseline": BASELINES})
    xr.testing.assert_equal(geohsi.open_series(calibrated), cube)


@pytest.mark.parametrize("dtype", ["u2", "f4"])
def test_digital_numbers_without_a_baseline_need_an_offset(dtype):
    source = build_cube(offsets=(-0.1, -0.1)).astype(dtype).to_dataset("band")
    for options in ({}, {"scale": 1e-4}):
        with pytest.raises(GeohsiError, match="offset=-0.1"):
            geohsi.open_series(source, **options)
    with pytest.warns(GeohsiWarning, match="offset=-0.1"):
        geohsi.open_series(source.isel(time=[1]), scale=1e-4)
    assert_is_expected(geohsi.open_series(source, offset=-0.1))


def test_float_digital_numbers_of_an_unknown_sensor_need_a_scale():
    source = build_cube(EARTH_SEARCH_NAMES, (0, 0))[:, :2].astype("f4").where(IS_CLEAR)
    with pytest.raises(GeohsiError, match="scale="):
        geohsi.open_series(source)
    assert_is_expected(geohsi.open_series(source, scale=1e-4))
    temperatures = source.assign_coords(band=["day", "night"])
    np.testing.assert_array_equal(geohsi.open_series(temperatures), temperatures)


def test_a_baseline_does_not_settle_earth_searchs_offset():
    source = build_cube(EARTH_SEARCH_NAMES, (0, 0)).to_dataset("band")
    source["s2_processing_baseline"] = "time", np.float32([3, 4])
    with pytest.raises(GeohsiError, match="earthsearch:boa_offset_applied"):
        geohsi.open_series(source)
    source["earthsearch_boa_offset_applied"] = "time", np.float32([0, 1])
    assert_is_expected(geohsi.open_series(source))


@pytest.mark.parametrize(("flag", "offset"), [(np.nan, -0.1), (0, -0.1), (0, 0)])
def test_without_a_true_flag_the_baseline_and_the_pixels_decide(flag, offset):
    source = build_cube(EARTH_SEARCH_NAMES, (0, offset)).to_dataset("band")
    source["s2_processing_baseline"] = "time", np.float32([3, 4])
    source["earthsearch_boa_offset_applied"] = "time", np.float32([flag, flag])
    assert_is_expected(geohsi.open_series(source))


def test_an_offset_that_stackstac_subtracts_twice_is_refused():
    properties = {"s2:processing_baseline": "05.10", "earthsearch:boa_offset_applied": True}
    stored = build_cube(EARTH_SEARCH_NAMES, (0, 0)).astype("f8").assign_coords(properties)
    assert_is_expected(geohsi.open_series(stored))
    rescaled = rescale_bands(stored, 1e-4, -0.1)
    with_id_only = rescaled.drop_vars(properties).assign_coords(id="S2B_15STB_20220601_0_L2A")
    for source in (rescaled, with_id_only):
        with pytest.raises(GeohsiError, match="rescale=False.* offset=0.1"):
            geohsi.open_series(source)
    assert_is_expected(geohsi.open_series([rescaled], offset=0.1))
    with pytest.raises(GeohsiError, match="reflectance already"):
        geohsi.open_series(rescaled, scale=1e-4)


def test_stackstacs_asset_metadata_calibrates_digital_numbers_only():
    quality = np.where(IS_CLEAR, 21824, 22280).astype("u2")
    stored = build_cube(["red", "nir08", "qa_pixel"], (-0.2, -0.2), 2.75e-5, quality).astype("f8")
    fields = {"scale": 2.75e-5, "offset": -0.2}
    stored.coords["raster:bands"] = "band", np.array([fields, fields, {"nodata": 1}])
    assert_is_expected(geohsi.open_series(stored))
    assert_is_expected(geohsi.open_series(rescale_bands(stored, **fields)))


@pytest.mark.parametrize("mask_name", ["oa_fmask", "fmask"])
def test_digital_earth_australias_fmask_holds_classes(mask_name):
    fmask = np.where(IS_CLEAR, 1, 2).astype("u1")
    source = build_cube(["nbart_red", "nbart_nir", mask_name], (0, 0), mask=fmask)
    assert_is_expected(geohsi.open_series(source.to_dataset("band"), bands=["red", "nir"]))


def test_auxiliary_layers_and_coarser_copies_are_not_bands():
    source = build_cube(["B04_10m", "B08_10m", "SCL_20m"], (-0.1, -0.1)).to_dataset("band")
    others = dict.fromkeys(["B04_20m", "AOT_10m", "WVP_10m", "SCL_60m"], source.B08_10m)
    source = xr.Dataset(others | dict(source), {"processing:version": "05.11"})
    assert_is_expected(geohsi.open_series(source))
    assert_is_expected(geohsi.open_series(source, bands=["red", "nir"]))


def test_sentinel2_nodata_and_saturated_values_are_nan():
    source = build_cube()
    source[:, 0, 0, 5:7] = [0, 65535]
    cube = geohsi.open_series(source, offset=0)
    assert cube[1, 0, 0, 4:8].isnull().values.tolist() == [False, True, True, False]


def test_a_cloud_mask_with_unknown_codes_is_refused():
    source = rescale_bands(build_cube(["red", "nir", "cloud_mask"], (0, 0)), 1e-4, 0)
    with pytest.raises(GeohsiError, match="cloud='cloud_mask'"):
        geohsi.open_series(source)
    assert_is_expected(geohsi.open_series(source, cloud="cloud_mask", clear=4))


def test_a_layer_that_is_two_different_hls_bands_is_refused():
    source = build_cube(["B04", "B05", "Fmask"], (0, 0), mask=np.where(IS_CLEAR, 64, 66))
    source.coords["id"] = "time", ["HLS.L30.T15STB", "HLS.S30.T15STB"]
    with pytest.raises(GeohsiError, match="mixes HLS L30, HLS S30, whose layers B05"):
        geohsi.open_series(source)
    np.testing.assert_allclose(geohsi.open_series(source, bands=["red"]), [EXPECTED[:1]] * 2, 1e-6)


@pytest.mark.parametrize(
    "convert", [lambda cube: cube.rename("archive"), lambda cube: cube.to_dataset("band")]
)
def test_reflectance_in_a_list_is_never_scaled_again(convert):
    cube = make_seasonal_cube(5)
    stored = (cube * 10_000).rename("raw").assign_coords(time=cube.time + np.timedelta64(400, "D"))
    merged = geohsi.open_series([convert(cube), stored], scale=1e-4)
    np.testing.assert_allclose(merged, np.vstack([cube] * 2), rtol=1e-5)
    np.testing.assert_array_equal(geohsi.open_series([convert(cube)], scale=1e-4), cube)


@pytest.mark.parametrize("engine", ["h5netcdf", "scipy"])
def test_a_series_opens_from_one_netcdf_on_disk_or_in_an_archive(engine, tmp_path):
    cube = make_seasonal_cube(5)
    packing = {"dtype": "i2", "scale_factor": 1e-4, "_FillValue": -9999}
    dataset = cube.to_dataset("band").rio.write_grid_mapping().rename(time="date")
    dataset.to_netcdf(tmp_path / "a.nc", engine=engine, encoding=dict.fromkeys(dataset, packing))
    for source in (tmp_path / "a.nc", shutil.make_archive(tmp_path / "a", "zip", tmp_path, "a.nc")):
        opened = geohsi.open_series(source)
        xr.testing.assert_allclose(opened, cube, atol=1e-4)
        assert opened.rio.crs == cube.rio.crs


def test_a_saved_odc_stac_cube_keeps_its_baselines(tmp_path):
    dataset = build_cube().to_dataset("band").assign(s2_processing_baseline=("time", [3.0, 4.0]))
    dataset.rio.write_grid_mapping().to_netcdf(tmp_path / "a.nc")
    with forbid_compute():
        cube = geohsi.open_series(tmp_path / "a.nc")
    assert_is_expected(cube)


@pytest.mark.parametrize("date_format", ["%Y%m%d", "X%Y.%m.%d", "ndvi_%Y-%m-%d"])
def test_a_series_opens_from_files_with_a_band_for_each_date(date_format, tmp_path):
    dates, values = (
        pd.to_datetime(["2021-07-01", "2021-06-01", "2021-07-31"]),
        make_pixels((3, 6, 9)),
    )

    def name_bands(file):
        file.descriptions = list(dates.strftime(date_format))

    for name, shift in (("red", 0), ("nir", 7)):
        write_tiff(tmp_path / f"{name}.tif", values + shift, edit=name_bands)
    cube = geohsi.open_series(tmp_path, scale=1e-4).sel(time=dates, band=["red", "nir"])
    np.testing.assert_allclose(cube, np.stack([values, values + 7], 1) / 10_000, rtol=1e-6)
    assert geohsi.open_series(tmp_path / "red.tif", scale=1e-4).shape == (3, 1, 6, 9)
    with pytest.raises(GeohsiError, match="integers and no scale"):
        geohsi.open_series(tmp_path / "red.tif")
