"""`cluster`, `suggest` and `label-errors`."""

from pathlib import Path

import geopandas
import numpy as np
import pytest

import geohsi

pytestmark = pytest.mark.usefixtures("scene_files")

SCENE = "casi.tif --lidar dsm.tif"


def test_cluster_writes_the_map_of_the_api(run, scene_files):
    scene = scene_files[0]
    run(f"cluster {SCENE} --cluster-count 3 --mask fields.gpkg --seed 1 -o clusters.tif")
    expected = scene.hsi.cluster_pixels(3, mask="fields.gpkg", seed=1)
    np.testing.assert_array_equal(geohsi.open_labels("clusters.tif", like=scene), expected)


def test_suggested_points_are_candidates_with_an_empty_label(run):
    options = "--count 2 --candidates fields.gpkg --html sheet.html"
    assert run(f"suggest {SCENE} {options} -o points.gpkg --json").json["points"] == 2
    points = geopandas.read_file("points.gpkg", layer="points")
    assert points.within(geopandas.read_file("fields.gpkg").union_all()).all()
    assert points.label.isna().all()
    assert "Points to label" in Path("sheet.html").read_text(encoding="utf-8")


def test_suggestions_with_a_model_have_its_predictions(run, scene_files):
    shifted = scene_files[0].assign_coords(x=scene_files[0].x + 1000)
    geohsi.write_zarr(shifted.drop_attrs(deep=False), "other.zarr")
    run("suggest other.zarr --count 3 --model model.safetensors -o points.gpkg")
    points = geopandas.read_file("points.gpkg", layer="points")
    assert points.prediction.isin(["water", "road", "roof"]).tolist() == [True] * 3


def test_the_wrong_label_is_ranked_first(run, scene_files):
    labels = scene_files[1].copy(data=np.zeros((21, 30), scene_files[1].dtype))
    labels[::4, 2::5] = scene_files[1][::4, 2::5]
    labels[8, 2] = 40
    geohsi.write_geotiff(labels, "noisy.tif")
    result = run(f"label-errors {SCENE} --labels noisy.tif -o suspects.gpkg --json").json
    first = result["most_suspect"][0]
    assert (first["row"], first["column"], first["prediction"]) == (8, 2, "water")
    assert len(geopandas.read_file("suspects.gpkg", layer="suspects")) == result["points"] == 36
