"""Series from dated images of any sensor, and from xarray objects."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from affine import Affine

import geohsi
from tests.helpers import (
    CRS,
    TRANSFORM,
    forbid_compute,
    make_pixels,
    make_raster,
    make_seasonal_cube,
    write_tiff,
)

IMAGE = make_pixels((2, 12, 18))


@pytest.mark.parametrize(
    "name",
    [
        "site_2024-12-31.tif",
        "S2B_20241231T101500_N0510.TIF",
        "2024_12_31.tiff",
        "x.2024.12.31.tif",
        "MOD09.A2024366.h12v04.tif",
        "tile_999999_20241231101500.tif",
        "2024-12-31/image.tif",
    ],
)
def test_a_date_is_found_in_any_year_first_format(name, tmp_path):
    write_tiff(tmp_path / name, IMAGE)
    cube = geohsi.open_series(tmp_path, bands=["red", "nir"], scale=1e-4, offset=-0.1)
    assert cube.time == np.datetime64("2024-12-31")
    np.testing.assert_allclose(cube.sel(band="nir")[0], IMAGE[1] / 10_000 - 0.1, atol=1e-6)


def test_band_files_are_masked_by_a_coarser_mask(tmp_path):
    classes = np.random.default_rng(0).choice([4, 5, 9], (6, 9)).astype("u1")
    for date in ("2024-1-9", "2023-05-06"):
        write_tiff(tmp_path / f"{date}_B8_10m.tif", IMAGE[0])
        write_tiff(tmp_path / f"{date}_b8a_10m.tif", IMAGE[1])
        write_tiff(tmp_path / f"{date}_SCL_20m.tif", classes, TRANSFORM @ Affine.scale(2))
    options = {"scale": 1e-4, "cloud": "scl", "clear": [4, 5]}
    cube = geohsi.open_series(tmp_path, bands={"narrow": "B8A", "nir": "B8"}, **options)
    expected = np.where(classes.repeat(2, 0).repeat(2, 1) == 9, np.nan, IMAGE[::-1] / 10_000)
    np.testing.assert_allclose(cube, [expected] * 2, rtol=1e-6)
    assert list(cube.time.dt.strftime("%F")) == ["2023-05-06", "2024-01-09"]
    assert geohsi.open_series(tmp_path, **options).sizes["band"] == 2


@pytest.mark.parametrize(
    ("names", "options", "message"),
    [
        (["2024-01-02"], {}, "integers and no scale"),
        (["2024-01-02", "2024-01-02_qa"], {"cloud": "qa", "scale": 1}, "go together"),
        (["01-02-2024"], {}, "day or the month"),
        (["2024-01-02_B1", "2024-01-02_cmask"], {"scale": 1}, "looks like a cloud mask"),
        (["2024-01-02_B1", "2024-01-02_B2", "2024-01-03_B1"], {"scale": 1}, "03_B1.tif .* band B2"),
        (
            ["2024-01-02", "2024-01-03", "2024-01-02_qa"],
            {"cloud": "qa", "clear": 0, "scale": 1},
            "03.tif has no cloud",
        ),
        (["2024-01-02"], {"bands": ["a", "b"], "scale": 1}, "1 bands, but bands= names 2"),
    ],
)
def test_ambiguous_or_missing_files_raise_a_specific_error(names, options, message, tmp_path):
    for name in names:
        write_tiff(tmp_path / f"{name}.tif", IMAGE[0])
    with pytest.raises(geohsi.GeohsiError, match=message):
        geohsi.open_series(tmp_path, **options)


@pytest.mark.parametrize("layout", ["{band}/2024-01-02_{tile}.tif", "{tile}_2024-01-02/{band}.tif"])
def test_directory_names_distinguish_bands_and_tiles(layout, tmp_path):
    for index, band in enumerate(("red", "nir")):
        for tile, shift in (("west", 0), ("east", 18)):
            path = tmp_path / "red farm" / layout.format(band=band, tile=tile)
            write_tiff(path, IMAGE[index], TRANSFORM @ Affine.translation(shift, 0))
    cube = geohsi.open_series(tmp_path, bands=["red", "nir"], scale=1)
    np.testing.assert_array_equal(cube[0], np.tile(IMAGE, 2))
    with pytest.raises(geohsi.GeohsiError, match="Say which is which"):
        geohsi.open_series(tmp_path, scale=1)


def test_an_internal_mask_is_not_clear(tmp_path):
    valid = IMAGE[0] > 1000
    write_tiff(tmp_path / "2024-01-02.tif", IMAGE, edit=lambda file: file.write_mask(valid))
    np.testing.assert_array_equal(geohsi.open_series(tmp_path, scale=1)[0, 0].notnull(), valid)


def test_an_unread_image_warns(tmp_path):
    for name in ("2024-01-02_B1", "2024-01-02_cmask", "dem"):
        write_tiff(tmp_path / f"{name}.tif", IMAGE[0])
    with pytest.warns(geohsi.GeohsiWarning, match="left out: dem.tif"):
        assert geohsi.open_series(tmp_path, scale=1, bands=["B1"]).shape == (1, 1, 12, 18)


def test_an_odc_stac_dataset_is_masked_and_merged_by_date():
    times = pd.to_datetime(["2024-03-02 11:00", "2024-01-01 09:00", "2024-03-02 10:00"])
    red, scl = make_pixels((3, 12, 17), "u2"), np.full((3, 12, 17), 4, "u1")
    red[2, 0, 0], scl[2, 5] = 0, 9
    dims = ("time", "y", "x")
    coords = dict(make_raster(red[0]).coords) | {"time": times}
    source = xr.Dataset({"B04": (dims, red, {"nodata": 0}), "SCL": (dims, scl)}, coords).chunk(
        time=1
    )
    with forbid_compute():
        cube = geohsi.open_series(
            source, bands={"red": "b04"}, scale=1e-4, offset=0, cloud="SCL", clear=4
        )
    merged = np.where((red[2] > 0) & (scl[2] == 4), red[2], red[0])
    np.testing.assert_allclose(cube.sel(band="red"), np.stack([red[1], merged]) / 10_000, rtol=1e-6)
    assert (cube.rio.crs, cube.dtype) == (CRS, np.float32)


def test_stackstacs_corner_coordinates_give_the_right_grid():
    cube = make_seasonal_cube(n_dates=6)
    corners = {"x": cube.x.values - 1, "y": cube.y.values + 1, "epsg": 32615}
    source = cube.astype("f8").drop_vars("spatial_ref").assign_coords(corners)
    source = source.assign_attrs(transform=TRANSFORM, crs="epsg:32615").chunk(time=1, band=1)
    opened = geohsi.open_series(source)
    xr.testing.assert_equal(opened, cube)
    assert opened.rio.crs == CRS
    assert geohsi.open_scene(source[0]).rio.transform() == TRANSFORM
    xr.testing.assert_equal(geohsi.open_series(source, like=cube[..., 2:, :5]), cube[..., 2:, :5])


def test_the_real_cbers_files_open_with_few_clouds(data):
    bands = {"blue": "B13", "green": "B14", "red": "B15", "nir": "B16"}
    cube = geohsi.open_series(
        data / "cbers-cerrado", bands=bands, scale=1e-4, cloud="CMASK", clear=0
    )
    assert cube.shape == (24, 4, 50, 50)
    assert 0.99 < cube.notnull().mean() < 1


def test_a_filled_cube_opens_without_its_quality():
    filled = (
        make_seasonal_cube(shape=(3, 4)).sits.reconstruct(method="linear", quality=True).compute()
    )
    np.testing.assert_array_equal(geohsi.open_series(filled), filled.reflectance)
    with pytest.raises(geohsi.GeohsiError, match="band blue twice"):
        geohsi.open_series(filled[["reflectance", "error"]])
