"""`segment-objects`, `segment-crowns` and `zonal-stats`."""

import csv
import json
import sqlite3
from contextlib import closing
from pathlib import Path

import geopandas
import numpy as np
import pytest
import shapely

import geohsi
from tests.helpers import write_tiff

pytestmark = pytest.mark.usefixtures("scene_files")


def read_csv_rows(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def read_fields(**columns):
    return geopandas.read_file("fields.gpkg", columns=[]).assign(**columns)


def test_object_ids_are_those_of_the_api(run, scene_files):
    run("segment-objects casi.tif --lidar dsm.tif --size 50 -o ids.tif")
    expected = scene_files[0].hsi.segment_objects(size=50)
    np.testing.assert_array_equal(geohsi.open_scene("ids.tif").spectra[0], expected)


def test_polygons_without_a_model_or_lidar_cover_the_scene(run):
    run("segment-objects casi.tif -o objects.gpkg")
    assert geopandas.read_file("objects.gpkg").area.sum() == pytest.approx(21 * 30 * 4)


def test_each_crown_gets_its_class_and_height(run):
    options = "--no-surface --min-distance 8 --model model.safetensors"
    run(f"segment-crowns casi.tif --lidar dsm.tif {options} -o crowns.gpkg")
    crowns = geopandas.read_file("crowns.gpkg")
    assert set(crowns.class_name) == {"roof"}  # the only stripe above the minimum height
    np.testing.assert_allclose(crowns.lidar_mean, 10, atol=0.5)
    assert crowns.probability.between(0, 1).all()


def test_a_plot_without_trees_gives_an_empty_layer(run):
    line = "segment-crowns casi.tif --lidar dsm.tif --no-surface --min-height 50 -o crowns.gpkg"
    assert "holds no data" in run(line).stderr
    assert geopandas.read_file("crowns.gpkg").empty


def test_text_that_looks_like_a_formula_is_escaped_in_a_csv(run, scene_files):
    cover = geohsi.with_legend(scene_files[1], {10: "=1+1", 40: "road", 300: "@roof"})
    geohsi.write_geotiff(cover, "cover.tif")
    read_fields(**{"=plot": ["007", "-2+3"]}).to_file("plots.shp")
    run("zonal-stats cover.tif plots.shp -o table.csv")
    rows = read_csv_rows("table.csv")
    actual = [(row["'=plot"], row["class_name"], row["area_ha"]) for row in rows]
    assert actual == [("007", "'=1+1", "0.01"), ("'-2+3", "'@roof", "0.01")]


@pytest.mark.parametrize(("name", "key"), [("parcels.gpkg", "parcel"), ("parcels.geojson", "id")])
def test_parcels_keep_their_primary_key(run, name, key):
    parcels = read_fields(parcel=[7, 912])
    parcels.to_file("parcels.gpkg", layer_options={"FID": "parcel"})
    collection = json.loads(parcels.set_index("parcel").to_json(to_wgs84=True))
    for feature in collection["features"]:
        feature["id"] = int(feature["id"])
    Path("parcels.geojson").write_text(json.dumps(collection))

    run(f"zonal-stats truth.tif {name} -o table.csv")
    assert [row[key] for row in read_csv_rows("table.csv")] == ["7", "912"]
    run(f"zonal-stats truth.tif {name} -o table.gpkg")
    with closing(sqlite3.connect("table.gpkg")) as database:
        actual = database.execute(f'SELECT {key}, class_name FROM "table"').fetchall()
    assert actual == [(7, "water"), (912, "roof")]


def test_csv_cells_are_returned_unchanged(run, get_error):
    write_tiff(Path("heights.tif"), np.float32([[1.5, 4]]))
    text = "Plots\n\nname;x;y;slope\nNA;500001,0;4099999;-2,5\nSüd;500003,0;4099999;\n"
    Path("plots.csv").write_text(text, "cp1252")
    line = "zonal-stats heights.tif plots.csv -o table.csv"
    assert "--encoding" in get_error(line)
    assert "--crs" in get_error(f"{line} --encoding cp1252 --crs 32601")
    run(f"{line} --encoding cp1252")
    assert [[*row.values()][:5] for row in read_csv_rows("table.csv")] == [
        ["NA", "500001,0", "4099999", "-2,5", "1.5"],
        ["Süd", "500003,0", "4099999", "", "4"],
    ]


def test_each_parcel_gets_its_series(run, cube):
    geopandas.GeoSeries([shapely.box(*cube.rio.bounds())], crs=cube.rio.crs).to_file("site.gpkg")
    run("zonal-stats cube.zarr site.gpkg -o site.csv")
    (row,) = read_csv_rows("site.csv")
    actual = [float(value or "nan") for name, value in row.items() if name.startswith("mean_nir_")]
    np.testing.assert_allclose(actual, cube.sel(band="nir").mean(["y", "x"]), rtol=1e-5)


def test_a_table_must_be_a_geopackage_or_a_csv(get_error):
    assert "must end in .gpkg or .csv" in get_error("zonal-stats truth.tif fields.gpkg -o a.shp")
