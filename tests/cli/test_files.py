"""`info` and `ingest`, and the options that open imagery."""

from pathlib import Path

import numpy as np
import pytest

import geohsi
from geohsi.datasets import simulate_delivery
from tests.helpers import BANDS, CRS, make_pixels, make_seasonal_cube, write_tiff


def test_info_describes_a_scene_and_its_store(run, scene_files):
    properties = run("info casi.tif --lidar dsm.tif --json").json
    assert properties == {
        "kind": "scene",
        "bands": 24,
        "bad_bands": 0,
        "wavelength_range": [400, 900],
        "lidar_layers": 1,
        "rows": 21,
        "columns": 30,
        "crs": CRS,
        "pixel_size": [2, 2],
        "bounds": [500_000, 4_099_958, 500_060, 4_100_000],
    }
    assert run("ingest casi.tif --lidar dsm.tif -o scene.zarr").stdout == "Wrote scene.zarr\n"
    assert run("info scene.zarr --json").json == properties
    assert CRS in run("info scene.zarr").stdout


def test_info_recognises_a_model_without_a_suffix(run, scene_files):
    Path("model.safetensors").rename("weights")
    assert run("info weights --json").json == scene_files[2].summary()


def test_info_lists_the_classes_of_a_map(run, scene_files):
    assert "10 = water, 40 = road, 300 = roof" in run("info truth.tif").stdout


def test_scale_and_offset_apply_to_a_scene(run, scene_files):
    run("ingest casi.tif --scale 1e-4 --offset -0.1 -o scene.zarr")
    expected = scene_files[0].spectra * 1e-4 - 0.1
    np.testing.assert_allclose(geohsi.open_scene("scene.zarr").spectra, expected, atol=1e-6)


@pytest.mark.parametrize("source", ["order", "order/**/*.tif"])
def test_a_planet_delivery_is_a_series(run, source):
    simulate_delivery(Path("order"), shape=(6, 8), n_days=3)
    properties = run(f"info {source} --json").json
    assert (properties["kind"], properties["bands"]) == ("series", BANDS)


def test_a_netcdf_of_several_dates_is_a_series(run):
    make_seasonal_cube(shape=(3, 4)).to_dataset("band").to_netcdf("cube.nc")
    assert run("info cube.nc --json").json["kind"] == "series"


def test_dated_files_are_a_series_only_if_an_option_says_so(run, get_error):
    for date in ("2024-03-01", "2024-03-09"):
        for band in ("B3", "B4"):
            write_tiff(Path(f"{band}_{date}.tif"), make_pixels((4, 5)))
    assert "Pass --kind scene or --kind series" in get_error("info B*.tif")
    properties = run("info B*.tif --bands red=B3,nir=B4 --scale 1e-4 --json").json
    assert (properties["bands"], properties["dates"]) == (["red", "nir"], 2)
    assert properties["last_date"] == "2024-03-09"


def test_an_ingested_index_is_a_series_of_one_band(run, cube):
    run("ingest cube.zarr --index NDVI -o ndvi.zarr")
    assert run("info ndvi.zarr --json").json["bands"] == ["NDVI"]
    expected = cube.sits.compute_index(["NDVI"])
    np.testing.assert_array_equal(geohsi.open_series("ndvi.zarr"), expected)


def test_an_option_for_scenes_is_rejected_for_a_series(get_error, cube):
    assert "scene (--lidar) and a series (cube.zarr)" in get_error("info cube.zarr --lidar x")
