"""Sentinel-2, Landsat, HLS and Planet's other products open as reflectance, with no options."""

import shutil

import geopandas
import numpy as np
import pytest
import rasterio
import shapely
import xarray as xr
from affine import Affine

import geohsi
from geohsi.cli import main
from tests.helpers import CRS, TRANSFORM, forbid_compute, make_pixels, make_raster, write_tiff
from tests.io.products import (
    EXPECTED,
    IS_CLEAR,
    PRODUCT_TRANSFORM,
    RED,
    encode_reflectance,
    write_band,
    write_hls,
    write_landsat,
    write_sentinel2,
)
from tests.io.test_planet import IMAGE, MAY_6, SHAPE, write_metadata, write_planet_scene


def assert_red_and_nir(cube, date_count):
    np.testing.assert_allclose(cube.sel(band=["red", "nir"]), [EXPECTED] * date_count, atol=2e-5)


@pytest.mark.parametrize("chunks", [None, 7])
def test_sentinel2_is_calibrated_by_metadata_or_baseline_and_never_by_date(chunks, tmp_path):
    write_sentinel2(tmp_path, "20190603", "0500")
    write_sentinel2(tmp_path, "20210603", "0300")
    write_sentinel2(tmp_path, "20220608", "0400", offsets={3: -1000, 7: -2000, 11: 0})
    zipped = write_sentinel2(tmp_path, "20230608", "0509", offsets=dict.fromkeys(range(13), -1000))
    shutil.make_archive(zipped, "zip", tmp_path, zipped.name)
    shutil.rmtree(zipped)
    with forbid_compute():
        cube = geohsi.open_series(tmp_path, chunks=chunks)
    assert_red_and_nir(cube, 4)
    assert list(cube.band) == ["red", "nir", "swir16"]
    coarse = np.where(IS_CLEAR, RED[::2, ::2].repeat(2, 0).repeat(2, 1), np.nan)
    np.testing.assert_allclose(cube.sel(band="swir16"), [coarse] * 4, atol=1e-6)


def test_named_band_files_find_their_mask_and_metadata(tmp_path):
    write_sentinel2(tmp_path, "20220608", "0400", offsets={3: -500, 7: -500})
    assert_red_and_nir(geohsi.open_series(f"{tmp_path}/**/*_B0[48]_10m.jp2"), 1)
    assert_red_and_nir(
        geohsi.open_series(tmp_path, bands={"red": "B4", "nir": "b08"}, scale=1e-4), 1
    )
    assert geohsi.open_series(tmp_path, cloud="SCL", clear=[4, 9]).notnull().all()
    with pytest.raises(geohsi.GeohsiError, match="no band 'blue'"):
        geohsi.open_series(tmp_path, bands=["blue"])
    next(tmp_path.rglob("*SCL*.jp2")).unlink()
    with pytest.warns(geohsi.GeohsiWarning, match="lack their cloud mask"):
        geohsi.open_series(tmp_path)


def test_landsat_bands_are_matched_by_name_and_scaled_by_level2_factors(tmp_path):
    write_landsat(tmp_path, "LE07", "20100105")
    write_landsat(tmp_path / "new", "LC08", "20191201", scale=3e-5)
    shutil.make_archive(tmp_path / "delivery", "tar", tmp_path / "new", ".")
    shutil.rmtree(tmp_path / "new")
    assert_red_and_nir(geohsi.open_series(tmp_path), 2)


@pytest.mark.parametrize(
    ("name_template", "times", "dtype"),
    [
        ("HLS.{sensor}.T15STB.TIMET100031.v2.0.{layer}.tif", ["2024150", "2024153"], "i2"),
        ("HLS{sensor}.020_{layer}_doyTIME_aid0001_15N.tif", ["2024150", "2024153"], "i2"),
        ("HLS{sensor}.020_{layer}_doyTIME000000_aid0001_15N.tif", ["2024150", "2024153"], "f4"),
        ("HLS{sensor}.020_{layer}_TIMET000000_aid0001_15N.tif", ["20240529", "20240601"], "f4"),
    ],
)
def test_hls_takes_each_satellites_own_near_infrared(name_template, times, dtype, tmp_path):
    for sensor, time in zip(("L30", "S30"), times, strict=True):
        write_hls(tmp_path, sensor, name_template.replace("TIME", time), dtype)
    cube = geohsi.open_series(tmp_path)
    assert_red_and_nir(cube, 2)
    assert list(cube.band) == ["red", "nir"]
    assert list(cube.time.dt.strftime("%F")) == ["2024-05-29", "2024-06-01"]
    red = geohsi.open_series(tmp_path / "*B04*")
    np.testing.assert_allclose(red, [EXPECTED[:1]] * 2, atol=1e-6)


@pytest.mark.parametrize("name", ["MTD_MSIL2A.xml", "manifest.safe", "GRANULE/*/MTD_TL.xml"])
@pytest.mark.parametrize("is_renamed", [False, True])
def test_a_metadata_file_opens_its_sentinel2_product(name, is_renamed, tmp_path):
    safe = write_sentinel2(tmp_path, "20220608", "0400", offsets={3: -500, 7: -500})
    (safe / "manifest.safe").write_text("<XFDU/>")
    (next(safe.glob("GRANULE/*")) / "MTD_TL.xml").write_text("<Tile/>")
    if is_renamed:
        safe = safe.rename(tmp_path / "june")
    np.testing.assert_allclose(geohsi.open_scene(safe / name).spectra[:2], EXPECTED, atol=1e-6)
    assert_red_and_nir(geohsi.open_series(safe), 1)


def test_a_json_or_xml_metadata_file_opens_its_product(tmp_path):
    landsat_json = write_landsat(tmp_path / "landsat", "LC08", "20191201").with_suffix(".json")
    landsat_json.write_text("{}")
    assert_red_and_nir(geohsi.open_series(landsat_json), 1)

    write_hls(tmp_path / "hls", "L30", "HLS.{sensor}.T15STB.2024150T100031.v2.0.{layer}.tif")
    hls_xml = tmp_path / "hls/HLS.L30.T15STB.2024150T100031.v2.0.cmr.xml"
    hls_xml.write_text("<Granule/>")
    assert_red_and_nir(geohsi.open_series(hls_xml), 1)

    write_planet_scene(tmp_path, MAY_6)
    write_metadata(tmp_path, MAY_6, 2e-5)
    (tmp_path / f"{MAY_6}_metadata.json").write_text("{}")
    for name in ("*.xml", "*.json"):
        np.testing.assert_allclose(geohsi.open_series(tmp_path / name)[0], IMAGE / 10_000, 1e-6)


def test_sentinel2s_saturated_value_is_nan(tmp_path):
    safe = write_sentinel2(tmp_path, "20220608", "0400")
    stored = encode_reflectance(RED, offset=-0.1)
    stored[0, 5] = 65535
    write_band(next(safe.rglob("*B04_10m.jp2")), stored)
    assert geohsi.open_series(safe)[0, 0, 0, 4:7].isnull().values.tolist() == [False, True, False]


def test_sentinel2_images_without_metadata_need_an_offset(tmp_path):
    for day in ("20210608", "20220608"):
        write_band(tmp_path / f"T15STB_{day}T100031_B04_10m.tif", encode_reflectance(RED))
    with pytest.raises(geohsi.GeohsiError, match="offset=-0.1"):
        geohsi.open_series(tmp_path, scale=1e-4)
    np.testing.assert_allclose(geohsi.open_series(tmp_path, scale=1e-4, offset=0)[1, 0], RED, 1e-6)


def test_sensors_merge_on_their_common_bands(tmp_path):
    write_landsat(tmp_path, "LC08", "20191201")
    write_sentinel2(tmp_path, "20220608", "0400")
    with pytest.warns(geohsi.GeohsiWarning, match="Only some dates have swir16"):
        assert_red_and_nir(geohsi.open_series(tmp_path), 2)
    assert_red_and_nir(geohsi.open_series(tmp_path, bands=["red", "nir"]), 2)


def test_a_product_is_a_scene_too(tmp_path, capsys):
    metadata_path = write_landsat(tmp_path, "LC08", "20191201")
    for source in (tmp_path, metadata_path, tmp_path / "*_SR_B*.TIF", list(tmp_path.iterdir())):
        opened = geohsi.open_scene(source)
        np.testing.assert_allclose(opened.spectra, EXPECTED, atol=2e-5)
        assert (list(opened.wavelength), list(opened.band_name)) == ([655, 865], ["red", "nir"])
    assert main(["info", str(tmp_path)]) == 0
    assert "scene" in capsys.readouterr().out
    write_tiff(tmp_path / "other.tif", make_pixels())
    with pytest.warns(geohsi.GeohsiWarning, match="left out: other.tif"):
        geohsi.open_scene(tmp_path)


def test_a_product_that_was_saved_as_floats_is_not_scaled_again(tmp_path):
    write_landsat(tmp_path, "LC08", "20191201")
    write_tiff(next(tmp_path.glob("*B4.TIF")), RED, PRODUCT_TRANSFORM)
    with pytest.raises(geohsi.GeohsiError, match="holds floats"):
        geohsi.open_series(tmp_path)


def test_files_of_one_band_are_stacked_in_order_of_number_and_tiled(tmp_path):
    values = make_pixels((11, 6, 16))
    for number, band in enumerate(values, 1):
        for left in (0, 8):
            transform = TRANSFORM @ Affine.translation(left, 0)
            write_tiff(tmp_path / f"{left}_B{number}.tif", band[:, left : left + 8], transform)
    np.testing.assert_array_equal(geohsi.open_scene(tmp_path / "*.tif").spectra, values)


def test_planets_top_of_atmosphere_is_scaled_once(tmp_path):
    write_planet_scene(tmp_path, MAY_6, product="_toar")
    write_metadata(tmp_path, MAY_6, 2e-5)
    np.testing.assert_allclose(geohsi.open_series(tmp_path)[0], IMAGE / 10_000, rtol=1e-6)


@pytest.mark.parametrize(
    ("image", "mask", "date"),
    [
        (
            "4100001_3361410_2021-06-03_2233_BGRN_SR",
            "4100001_3361410_2021-06-03_2233_udm2",
            "06-03",
        ),
        ("planet_medres_normalized_analytic_2021-06_mosaic/L15-0123E-0456N", None, "06-01"),
        (
            "ps_monthly_sr_2021_07_mosaic/12-34_quad",
            "ps_monthly_sr_2021_07_mosaic/12-34_ortho_udm2",
            "07-01",
        ),
        ("ps_quarterly_2021q4_mosaic_12-34", None, "10-01"),
    ],
)
def test_ortho_tiles_and_basemaps_are_dated_scaled_and_masked(image, mask, date, tmp_path):
    values, clear = IMAGE.copy(), np.broadcast_to(np.arange(SHAPE[1]) > 2, SHAPE)
    if "mosaic" in image:
        values = np.vstack([values * (clear | bool(mask)), np.full((1, *SHAPE), 65535, "u2")])
    write_tiff(tmp_path / f"{image}.tif", values)
    if mask:
        write_tiff(tmp_path / f"{mask}.tif", np.tile(clear.astype("u1"), (8, 1, 1)))
    cube = geohsi.open_series(tmp_path)
    assert cube.time == np.datetime64(f"2021-{date}")
    np.testing.assert_allclose(cube[0], np.where(clear, IMAGE / 10_000, np.nan), rtol=1e-6)


def test_a_finer_raster_is_averaged_over_its_clear_pixels(tmp_path):
    write_landsat(tmp_path, "LC08", "20191201")
    coarse = make_raster(np.zeros((12, 14)), PRODUCT_TRANSFORM @ Affine.scale(3))
    expected = xr.DataArray(EXPECTED[..., :42]).coarsen(dim_1=3, dim_2=3).mean()
    for chunks in (None, 5):
        cube = geohsi.open_series(tmp_path, like=coarse, chunks=chunks)
        np.testing.assert_allclose(cube[0], expected, atol=2e-5)
    fine = make_raster(EXPECTED, PRODUCT_TRANSFORM)
    opened = geohsi.open_scene(fine, like=coarse, lidar=fine)
    np.testing.assert_allclose(opened.spectra, expected, atol=1e-6)
    np.testing.assert_allclose(opened.lidar, expected, atol=1e-6)


def test_tiles_meet_at_180_degrees():
    values = make_pixels((3, 10, 16))
    east, west = (
        make_raster(part, Affine(0.01, 0, x, 0, -0.01, -16), "EPSG:4326")
        for part, x in ((values[..., :6], 179.94), (values[..., 6:], -180))
    )
    for tiles in ([east, west], [west, east]):
        np.testing.assert_array_equal(geohsi.open_scene(tiles).spectra, values)


def test_polygons_clip_a_scene_and_a_series(tmp_path):
    write_landsat(tmp_path / "in", "LC08", "20191201")
    shape = shapely.Polygon(
        [PRODUCT_TRANSFORM @ xy for xy in ((6, 3), (30, 3), (30, 9), (12, 9), (12, 20), (6, 20))]
    )
    area = tmp_path / "area.gpkg"
    geopandas.GeoSeries([shape], crs=CRS).to_crs(4326).to_file(area)
    expected = EXPECTED[:, 3:20, 6:30].copy()
    expected[:, 6:, 6:] = np.nan
    assert (
        main(["ingest", str(tmp_path / "in"), "--clip", str(area), "-o", str(tmp_path / "a.zarr")])
        == 0
    )
    for clipped in (
        geohsi.open_series(tmp_path / "in", like=area, chunks=5)[0],
        geohsi.open_scene(tmp_path / "in", like=shape).spectra,
        geohsi.open_scene(tmp_path / "a.zarr").spectra,
    ):
        np.testing.assert_allclose(clipped, expected, atol=2e-5)
        assert clipped.rio.transform() == PRODUCT_TRANSFORM @ Affine.translation(6, 3)
    with pytest.raises(geohsi.GeohsiError, match="no polygon that overlaps"):
        geohsi.open_series(tmp_path / "in", like=shapely.box(0, 0, 9, 9))


def test_the_real_landsat_delivery_opens_from_its_directory_and_its_item(data):
    directory = data / "formats/landsat"
    with rasterio.open(next(directory.glob("*SR_B5.TIF"))) as file:
        expected = file.read(1) * 2.75e-5 - 0.2
    for source in (directory, next(directory.glob("*stac.json"))):
        nir = geohsi.open_series(source).sel(band="nir")[0].values
        clear = np.isfinite(nir)
        assert 0.05 < clear.mean() < 0.3
        np.testing.assert_allclose(nir[clear], expected[clear], atol=1e-6)
    assert geohsi.open_scene(directory).sizes["band"] == 7
