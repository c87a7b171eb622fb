"""Merging a list of sources into a series. Every entry is read, or else reported."""

import shutil

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from affine import Affine

import geohsi
from tests.helpers import BANDS, CRS, TRANSFORM, make_raster, make_seasonal_cube, write_tiff
from tests.io.test_planet import IMAGE, LATER, MAY_6, MAY_8, write_planet_scene

JUNE = "20230601_101500_12_24aa"


@pytest.fixture
def merged_orders(tmp_path, monkeypatch):
    """Write an old order, its store, and a new order that shares a date and extends east."""
    monkeypatch.chdir(tmp_path)
    write_planet_scene(tmp_path / "old", MAY_6, clear=np.arange(17) < 9)
    write_planet_scene(tmp_path / "old", JUNE, IMAGE + 3)
    write_planet_scene(tmp_path / "new", LATER, IMAGE + 1)
    write_planet_scene(
        tmp_path / "new", MAY_8, IMAGE + 2, grid=(TRANSFORM @ Affine.translation(5, 0), CRS)
    )
    geohsi.write_zarr(geohsi.open_series("old"), "cube.zarr")
    return geohsi.open_series(["old", "new"]).compute()


def test_stores_directories_files_and_cubes_merge_by_date(merged_orders, tmp_path):
    geohsi.write_zarr(geohsi.open_series("new").isel(band=[3, 2, 1, 0]), "later.zarr")
    geohsi.write_geotiff(geohsi.open_series("new"), "dated")
    shutil.make_archive("new", "zip", "new")
    old = geohsi.open_series("old")
    for source in (
        ["cube.zarr", "new"],
        [tmp_path / "cube.zarr", "new.zip"],
        ["cube.zarr", *(tmp_path / "new").iterdir()],
        ["cube.zarr", "later.zarr"],
        "*.zarr",
        [old, "new"],
        ["old", "dated"],
    ):
        merged = geohsi.open_series(source)
        assert merged.chunks is not None
        xr.testing.assert_identical(merged, merged_orders)
    assert merged_orders.shape == (3, 4, 12, 22)


def test_store_is_overwritten_by_its_merge_with_a_delivery(merged_orders):
    geohsi.write_zarr(geohsi.open_series(["cube.zarr", "new"]), "cube.zarr", overwrite=True)
    xr.testing.assert_equal(geohsi.open_series("cube.zarr"), merged_orders)


@pytest.mark.parametrize("chunk", [1, 4, -1])
def test_shared_dates_merge_alike_under_any_chunking(chunk):
    cube = make_seasonal_cube(12)
    first, second = cube[:8].where(cube.x < cube.x[6]), cube[5:] + 1
    merged = geohsi.open_series([first.chunk(time=chunk), second.chunk(time=chunk)])
    np.testing.assert_array_equal(merged, first.combine_first(second))


def test_stored_reflectance_is_not_scaled_again(tmp_path):
    for directory, day in (("old", "2024-01-02"), ("new", "2024-02-02")):
        write_tiff(tmp_path / directory / f"{day}_B15.tif", IMAGE[0])
        write_tiff(tmp_path / directory / f"{day}_CMASK.tif", IMAGE[0] % 2)
    options = {"bands": {"red": "B15"}, "scale": 1e-4, "cloud": "CMASK", "clear": 0}
    geohsi.write_zarr(old := geohsi.open_series(tmp_path / "old", **options), tmp_path / "a.zarr")
    merged = geohsi.open_series([tmp_path / "a.zarr", tmp_path / "new"], **options)
    np.testing.assert_array_equal(merged, [old[0], old[0]])
    assert list(merged.time.values) == list(pd.to_datetime(["2024-01-02", "2024-02-02"]))


def test_no_band_of_a_store_is_dropped(merged_orders, tmp_path):
    write_planet_scene(tmp_path / "eight", JUNE, np.vstack([IMAGE, IMAGE]))
    with pytest.raises(geohsi.GeohsiError, match="cube.zarr has the bands .* bands="):
        geohsi.open_series(["cube.zarr", "eight"])
    assert geohsi.open_series(["cube.zarr", "eight"], bands=["red", "nir"]).shape[:2] == (2, 2)


@pytest.mark.parametrize("name", ["empty", "notes.txt", "dem.tif", "2023-05-09.img"])
@pytest.mark.parametrize("valid_source", ["old", "cube.zarr"])
def test_listed_source_that_is_not_read_is_an_error(merged_orders, name, valid_source, tmp_path):
    if name == "empty":
        (tmp_path / name).mkdir()
    else:
        write_tiff(tmp_path / name, IMAGE)
    with pytest.raises(geohsi.GeohsiError, match=f"{name} holds no imagery"):
        geohsi.open_series([valid_source, name])


@pytest.mark.parametrize(
    "name", [f"farm_{MAY_8}_3B_AnalyticMS_SR.tif", "2023-05-09.tif", "B04.jp2", "deep/er.nc"]
)
def test_unread_image_in_a_directory_is_named_in_a_warning(merged_orders, name, tmp_path):
    write_tiff(tmp_path / "old" / name, IMAGE)
    with pytest.warns(geohsi.GeohsiWarning, match=f"left out: {name.rpartition('/')[2]}"):
        assert len(geohsi.open_series("old")) == 2


def test_symlinked_directories_are_read_once(merged_orders, tmp_path):
    (tmp_path / "old/more").symlink_to(tmp_path / "new")
    (tmp_path / "new/back").symlink_to(tmp_path / "old")
    xr.testing.assert_identical(geohsi.open_series("old"), merged_orders)


def test_missing_band_is_never_silently_replaced_by_another(tmp_path):
    for name in ("2024-01-02_red", "2024-01-02_green", "2024-01-09_green"):
        write_tiff(tmp_path / "apart" / f"{name}.tif", IMAGE[0])
    with pytest.warns(geohsi.GeohsiWarning, match="left out: 2024-01-09_green.tif"):
        geohsi.open_series(tmp_path / "apart", bands=["red"], scale=1)
    with pytest.raises(geohsi.GeohsiError, match="no band nir. It has: green"):
        geohsi.open_series(tmp_path / "apart/*green.tif", bands=["nir"], scale=1)

    def name_bands(file):
        file.descriptions = "blue", "green", "red", "nir"

    write_tiff(tmp_path / "whole/2024-01-02.tif", IMAGE, edit=name_bands)
    with pytest.raises(geohsi.GeohsiError, match="no band swir"):
        geohsi.open_series(tmp_path / "whole", bands=["red", "green", "blue", "swir"], scale=1)


def write_source(kind, directory, value, date):
    """Return a source of that kind, with one date of four bands that hold `value`."""
    values = np.full((4, 6, 9), value, "f4")
    cube = make_raster(values[None], time=pd.to_datetime([date]), band=BANDS)
    if kind == "array":
        return cube
    if kind == "store":
        geohsi.write_zarr(cube, directory / "cube.zarr")
        return directory / "cube.zarr"
    if kind == "netcdf":
        directory.mkdir()
        cube.rio.write_grid_mapping().rename("values").to_netcdf(directory / "cube.nc")
        return directory / "cube.nc"
    path = write_tiff(directory / f"{date}.tif", values)
    return path if kind == "file" else directory


SOURCE_PAIRS = [
    ("directory", "store"),
    ("store", "directory"),
    ("store", "store"),
    ("file", "array"),
    ("netcdf", "store"),
    ("directory", "directory"),
    ("file", "file"),
]


@pytest.mark.parametrize(("first_kind", "second_kind"), SOURCE_PAIRS)
def test_first_listed_source_wins_a_shared_date(first_kind, second_kind, tmp_path):
    first = write_source(first_kind, tmp_path / "z", 0.75, "2024-05-01")
    second = write_source(second_kind, tmp_path / "a", 0.25, "2024-05-01")
    assert (geohsi.open_series([first, second], bands=BANDS) == 0.75).all()
    assert (geohsi.open_series([second, first], bands=BANDS) == 0.25).all()


def test_scene_without_mask_follows_the_other_files_of_its_delivery(tmp_path):
    write_planet_scene(tmp_path, MAY_6)
    write_planet_scene(tmp_path, LATER, IMAGE + 1)
    next(tmp_path.glob(f"{MAY_6}*udm2*")).unlink()
    with pytest.warns(geohsi.GeohsiWarning):
        merged = geohsi.open_series(sorted(tmp_path.iterdir()))
    np.testing.assert_allclose(merged[0], (IMAGE + 1) / 10_000, rtol=1e-6)


@pytest.mark.parametrize("factor", [100, 10_000, 1e-4])
@pytest.mark.parametrize(("first_kind", "second_kind"), SOURCE_PAIRS)
def test_sources_on_different_scales_are_refused(first_kind, second_kind, factor, tmp_path):
    first = write_source(first_kind, tmp_path / "a", 0.3, "2024-05-01")
    second = write_source(second_kind, tmp_path / "b", 0.2 * factor, "2024-06-01")
    with pytest.raises(geohsi.GeohsiError, match="scale"):
        geohsi.open_series([first, second], bands=BANDS)


def test_dark_water_and_snow_are_on_one_scale(tmp_path):
    water = write_source("store", tmp_path / "a", 0.005, "2024-05-01")
    snow = write_source("store", tmp_path / "b", 1.1, "2024-12-01")
    assert len(geohsi.open_series([water, snow])) == 2
