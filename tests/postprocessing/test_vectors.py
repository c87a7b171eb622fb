import sqlite3
from contextlib import closing

import geopandas
import numpy as np
import pandas as pd
import pyogrio
import pytest
import rasterio.features
import shapely
from affine import Affine

from geohsi import GeohsiError, GeohsiWarning, write_vector
from geohsi.core.values import build_value_array
from geohsi.postprocessing import polygons as vectors
from tests.helpers import TRANSFORM, make_raster
from tests.postprocessing.speckle import NAMES, iterate_patches, make_speckled_map


@pytest.mark.parametrize(
    "transform", [TRANSFORM, TRANSFORM @ Affine.rotation(30), TRANSFORM @ Affine.scale(1, -1)]
)
def test_polygons_equal_the_patches_for_any_strip_height(transform, tmp_path, monkeypatch):
    cover, tables = make_speckled_map(2, transform=transform), []
    for index, (strip_height, tile_size) in enumerate(((1, 1024), (5, 9), (99, 1024))):
        monkeypatch.setattr(vectors, "_STRIP_PIXELS", strip_height * 37)
        monkeypatch.setattr(vectors, "TILE_SIZE", tile_size)
        monkeypatch.setattr(vectors, "_BATCH_VERTICES", strip_height * 100)
        write_vector(cover.chunk(7), path := tmp_path / f"{index}.gpkg")
        tables.append(geopandas.read_file(path))
    table = tables[0]
    assert all(
        sorted(other.geometry.to_wkb()) == sorted(table.geometry.to_wkb()) for other in tables
    )
    assert table.is_valid.all()
    assert shapely.coverage_is_valid(table.geometry.to_numpy())
    assert table.crs == cover.rio.crs
    assert len(table) == len(list(iterate_patches(cover.to_numpy())))
    shapes = zip(table.geometry, table.class_code, strict=True)
    assert np.array_equal(
        rasterio.features.rasterize(shapes, cover.shape, transform=transform), cover
    )
    assert np.allclose(table.area_ha, table.area / 1e4)
    assert table.area.sum() == pytest.approx(4 * int((cover > 0).sum()))
    assert dict(zip(table.class_code, table.class_name, strict=True)) == NAMES


def test_geographic_polygons_add_up_to_the_area_of_the_ellipsoid(tmp_path):
    codes = np.arange(360).reshape(1, -1).repeat(180, axis=0) // 90 + 1
    write_vector(
        make_raster(codes, Affine(1, 0, 0, 0, -1, 90), "EPSG:4326"), tmp_path / "globe.gpkg"
    )
    areas = geopandas.read_file(tmp_path / "globe.gpkg").area_ha
    assert np.allclose(areas, 510_065_621.7 * 100 / 4)


def test_a_map_without_georeferencing_or_data_is_written(tmp_path):
    write_vector(make_raster(np.ones((2, 3), int), None, None), tmp_path / "gpkg plain.gpkg")
    assert geopandas.read_file(tmp_path / "gpkg plain.gpkg").area_pixels.tolist() == [6]
    with pytest.warns(GeohsiWarning, match="holds no data"):
        write_vector(make_raster(np.full((2, 3), np.nan)), tmp_path / "empty.gpkg")
    assert geopandas.read_file(tmp_path / "empty.gpkg").empty


def test_a_geopackage_with_several_layers_is_not_replaced(tmp_path):
    write_vector(cover := make_speckled_map(3), path := tmp_path / "cover.gpkg")
    with pytest.raises(GeohsiError, match="exists"):
        write_vector(cover, path)
    write_vector(cover, path, overwrite=True)
    geopandas.read_file(path).to_file(path, layer="parcels")
    with pytest.raises(GeohsiError, match="will not replace"):
        write_vector(cover, path, overwrite=True)
    assert [file.name for file in tmp_path.iterdir()] == ["cover.gpkg"]


@pytest.mark.parametrize(
    ("array", "name", "message"),
    [
        (make_raster(np.full((2, 3), 0.5)), "a.gpkg", "continuous values"),
        (make_raster(np.ones((2, 2, 3), int)), "a.gpkg", "has 2 bands"),
        (build_value_array(np.ones((2, 3)), "yx", {}, "height"), "a.gpkg", "values of height"),
        (make_raster(np.ones((2, 2, 3))).rename(band="label"), "a.gpkg", "most_likely"),
        (make_raster(np.ones((2, 3), int)), "a.shp", "Name it .*a.gpkg"),
        (make_raster(np.ones((2, 3), int)), "a", "no suffix"),
    ],
)
def test_invalid_maps_and_paths_are_refused(array, name, message, tmp_path):
    with pytest.raises(GeohsiError, match=message):
        write_vector(array, tmp_path / name)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "statement",
    [
        "CREATE TABLE notes (note TEXT)",
        "CREATE VIEW roads AS SELECT * FROM cover",
        "ALTER TABLE cover RENAME TO survey",
    ],
)
def test_a_geopackage_with_another_table_is_not_replaced(statement, tmp_path):
    write_vector(cover := make_speckled_map(3), path := tmp_path / "cover.gpkg")
    with closing(sqlite3.connect(path)) as database:
        database.executescript(statement)
    contents = path.read_bytes()
    with pytest.raises(GeohsiError, match="will not replace"):
        write_vector(cover, path, overwrite=True)
    assert path.read_bytes() == contents


def test_overwriting_keeps_qgis_styles(tmp_path):
    write_vector(make_speckled_map(3), path := tmp_path / "cover.gpkg")
    styles = pd.DataFrame({"f_table_name": ["cover"], "styleQML": ["<qgis/>"]})
    pyogrio.write_dataframe(styles, path, layer="layer_styles")
    write_vector(make_raster(np.ones((2, 3), int)), path, overwrite=True)
    assert len(geopandas.read_file(path, layer="cover")) == 1
    pd.testing.assert_frame_equal(pyogrio.read_dataframe(path, layer="layer_styles"), styles)
