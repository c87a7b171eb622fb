"""Points from `suggest_labels` and `sample_validation_points`, opened as labels."""

import numpy as np
import pandas as pd
import pytest
import shapely
import xarray as xr

import geohsi
from geohsi.labels.points import build_points, get_stratum_area_fractions
from geohsi.labels.samples import LabelledPixels
from tests.helpers import make_pixels, make_raster
from tests.labels.helpers import SCENE, SHAPE, make_features

ROWS, COLUMNS = np.array([1, 2, 5, 9]), np.array([3, 16, 8, 0])
NAMES = ["oak", None, "pine", "oak"]


def make_suggestions(like=SCENE):
    return build_points(ROWS, COLUMNS, like).assign(label=NAMES, suggested=True)


def make_validation_points():
    design = {"stratum": [0, 7, 300, 0], "stratum_area_fraction": [0.5, 0.2, 0.3, 0.5]}
    return build_points(ROWS, COLUMNS, SCENE).assign(label=NAMES, **design)


def list_suggested_pixels(labels, like=SCENE):
    samples = LabelledPixels.from_scene(labels, like)
    samples = samples[samples.is_suggested]
    return list(zip(samples.rows.tolist(), samples.columns.tolist(), strict=True))


@pytest.mark.filterwarnings("ignore:Column names longer", "ignore:Normalized/laundered")
@pytest.mark.parametrize("suffix", [".gpkg", ".shp", ".geojson", ".csv"])
def test_every_format_keeps_the_suggested_flag_and_the_design(tmp_path, suffix):
    points, path = make_validation_points().assign(suggested=True), tmp_path / f"a{suffix}"
    if suffix == ".csv":
        points.to_csv(path, index=False)
    else:
        points.to_file(path)
    labels = geohsi.open_labels(path, like=SCENE)
    assert list_suggested_pixels(labels) == [(1, 3), (5, 8), (9, 0)]
    assert LabelledPixels.from_scene(labels, SCENE).design_strata.tolist() == [0, 300, 0]
    assert get_stratum_area_fractions(labels) == {0: 0.5, 7: 0.2, 300: 0.3}


def test_only_the_suggested_labels_of_a_list_are_flagged():
    stand = make_features([shapely.box(14, 1, 17, 4)], species=["Pine"], height=[20])
    labels = geohsi.open_labels([stand, make_suggestions()], like=SCENE, column="species")
    assert labels.attrs["class_names"] == ["Pine", "oak"]
    assert int((labels > 0).sum()) == 12
    assert list_suggested_pixels(labels) == [(1, 3), (5, 8), (9, 0)]
    assert get_stratum_area_fractions(labels) == {}


def test_a_misspelt_column_is_not_replaced_by_label():
    with pytest.raises(geohsi.GeohsiError, match="which was 'specis'"):
        geohsi.open_labels(make_suggestions(), like=SCENE, column="specis")


def test_the_flag_follows_cropping_masking_resampling_and_splitting():
    labels = geohsi.open_labels(make_suggestions(), like=SCENE)
    crop = {"y": slice(4, None), "x": slice(2, None)}
    assert list_suggested_pixels(labels.isel(crop)) == [(5, 8)]
    assert list_suggested_pixels(labels, SCENE.isel(crop)) == [(1, 6)]
    assert list_suggested_pixels(labels.where(labels == 2).T) == [(5, 8)]
    with pytest.warns(geohsi.GeohsiWarning, match="No test pixel"):
        _, test = geohsi.split_labels(labels, train=1, method="random")
    assert len(list_suggested_pixels(test)) == 1


def test_labels_opened_like_suggested_labels_do_not_inherit_the_flag():
    suggested = geohsi.open_labels(make_suggestions(), like=SCENE)
    assert not list_suggested_pixels(
        geohsi.open_labels(make_raster(np.ones(SHAPE)), like=suggested)
    )


def test_points_of_different_designs_are_not_a_stratified_sample():
    first = make_validation_points()
    with pytest.warns(geohsi.GeohsiWarning, match="different maps"):
        labels = geohsi.open_labels([first, first.assign(stratum_area_fraction=0.1)], like=SCENE)
    assert get_stratum_area_fractions(labels) == {}


def test_points_return_to_a_scene_without_georeferencing_from_a_crop_of_it():
    scene = geohsi.open_scene(xr.DataArray(make_pixels((3, 14, 20)), dims=("band", "y", "x")))
    points = make_suggestions(scene.isel(y=slice(2, None), x=slice(1, None)))
    labels = geohsi.open_labels(points, like=scene)
    assert list_suggested_pixels(labels, scene) == [(3, 4), (7, 9), (11, 1)]


def test_points_return_to_the_samples_of_a_reordered_table():
    coords = {"sample": list("abcde"), "time": pd.date_range("2024", periods=2)}
    table = xr.DataArray(np.ones((5, 2)), coords, ("sample", "time"))
    points = build_points(np.array([0, 3]), np.zeros(2, int), table)
    points = points.assign(label=["oak", "pine"], suggested=[True, False])
    samples = LabelledPixels.from_scene(geohsi.open_labels(points, like=table[::-1]), table)
    assert (samples.rows.tolist(), samples.codes.tolist()) == ([0, 3], [1, 2])
    assert samples.is_suggested.tolist() == [True, False]


def test_suggested_values_are_read_from_the_label_column():
    points = make_suggestions().assign(label=["1.5", None, "20", "3"])
    values = geohsi.open_values(points, like=SCENE)
    assert values[1, 3] == 1.5
    assert list_suggested_pixels(values) == [(1, 3), (5, 8), (9, 0)]
