"""GeoPackages of points to label."""

from xml.etree import ElementTree

import geopandas
import numpy as np
import pyogrio
import pytest
import shapely
import xarray as xr

import geohsi
from geohsi.labels.points import build_points
from tests.helpers import make_pixels
from tests.labels.helpers import SCENE, make_features

ROWS, COLUMNS = np.array([1, 2, 9]), np.array([3, 16, 0])
PLAIN_SCENE = geohsi.open_scene(xr.DataArray(make_pixels(), dims=("band", "y", "x")))


@pytest.mark.filterwarnings("ignore:'crs' was not provided")
@pytest.mark.parametrize("scene", [SCENE, PLAIN_SCENE], ids=["georeferenced", "plain"])
def test_a_partly_filled_file_opens_beside_an_unfilled_one(tmp_path, scene):
    points = build_points(ROWS, COLUMNS, scene).assign(prediction="pine", suggested=True)
    paths = [tmp_path / "first.gpkg", tmp_path / "second.gpkg"]
    for path in paths:
        geohsi.write_points(points, path)
    edited = geopandas.read_file(paths[0], layer="first").assign(label=["oak", " ", "Elm"])
    edited.to_file(paths[0], layer="first")
    labels = geohsi.open_labels(paths, like=scene)
    assert labels.attrs["class_names"] == ["Elm", "oak"]
    assert labels.values[ROWS, COLUMNS].tolist() == [2, 0, 1]
    assert np.count_nonzero(labels) == labels.suggested.sum() == 2


def test_points_without_georeferencing_lie_where_qgis_draws_the_image(tmp_path):
    geohsi.write_points(build_points(ROWS, COLUMNS, PLAIN_SCENE), tmp_path / "a.gpkg")
    written = geopandas.read_file(tmp_path / "a.gpkg", layer="a")
    assert written.geometry.y.tolist() == [-1.5, -2.5, -9.5]


def test_the_label_column_is_text_and_the_layer_has_a_default_style(tmp_path):
    points = build_points(ROWS, COLUMNS, SCENE).assign(label=[10, np.nan, 300])
    geohsi.write_points(points, tmp_path / "round 1.gpkg")
    written = geopandas.read_file(tmp_path / "round 1.gpkg", layer="round 1")
    assert written.label.dropna().tolist() == ["10", "300"]
    style = pyogrio.read_dataframe(tmp_path / "round 1.gpkg", layer="layer_styles").iloc[0]
    assert (style.f_table_name, style.f_geometry_column) == ("round 1", "geom")
    assert style.useAsDefault
    assert len(ElementTree.fromstring(style.styleQML).findall("renderer-v2/symbols/symbol")) == 2


def test_an_existing_file_is_replaced_only_with_overwrite(tmp_path):
    points, path = build_points(ROWS, COLUMNS, SCENE), tmp_path / "a.gpkg"
    geohsi.write_points(points, path)
    with pytest.raises(geohsi.GeohsiError, match="overwrite=True"):
        geohsi.write_points(points, path)
    geohsi.write_points(points[:1], path, overwrite=True)
    assert pyogrio.read_info(path, layer="a")["features"] == 1


def test_other_geometries_are_rejected(tmp_path):
    with pytest.raises(geohsi.GeohsiError, match="Point geometries, not Polygon"):
        geohsi.write_points(make_features([shapely.box(0, 0, 1, 1)]), tmp_path / "a.gpkg")
