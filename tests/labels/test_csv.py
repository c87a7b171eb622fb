"""CSV files as spreadsheets, databases and Earth Engine save them."""

import json

import geopandas
import numpy as np
import pandas as pd
import pytest
import shapely
from rasterio.warp import transform

import geohsi
from geohsi.io.formats.csv_table import read_csv_cells
from geohsi.io.formats.numbers import parse_numbers
from tests.helpers import CRS
from tests.labels.helpers import SCENE, SHAPE, write_csv

CLEAN = "x,y,class\n500033.5,4099999.5,Forêt\n500003.25,4099977,water\n499999.5,4099990,water\n"
XS, YS = [500_033, 500_003], [4_099_999, 4_099_977]
LONS, LATS = transform(CRS, "EPSG:4326", XS, YS)
DEGREES = f"Lat,Long,label\n{LATS[0]},{LONS[0]},Forêt\n{LATS[1]},{LONS[1]},water\n"
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
EXPECTED = np.zeros(SHAPE)
EXPECTED[0, 16], EXPECTED[11, 1] = 1, 2  # the point just west of the scene does not wrap around
PLOTS = (
    "id,x,y,height\n"
    "a,500001,4099999,0.5\nb,500009,4099995,1.5\nc,500017,4099979,4.5\nd,500030,4099981,9.5\n"
)


def open_labels(directory, text, **options):
    return geohsi.open_labels(write_csv(directory, text), like=SCENE, **options)


def open_heights(directory, text):
    return geohsi.open_values(write_csv(directory, text), like=SCENE, column="height")


def make_earth_engine_csv(xs, ys, **members):
    cells = [
        json.dumps({"geodesic": False, **members, "type": "Point", "coordinates": point})
        for point in zip(xs, ys, strict=True)
    ]
    table = pd.DataFrame({"system:index": [0, 1], "cover": ["Forêt", "water"], ".geo": cells})
    return table.to_csv(index=False)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (CLEAN, {}),
        (CLEAN, {"crs": 32615}),
        (DEGREES, {}),
        (DEGREES.replace("Lat,Long", "y,x"), {"crs": "EPSG:4326"}),
        (DEGREES.replace(",", "\t").replace(".", ","), {}),
        ("sep=;\n" + EUROPEAN, {}),
        (EUROPEAN.replace("5000", "500.0").replace("4099", "4.099."), {}),
        (CLEAN.replace("4099999.5", '"4,099,999.5"'), {}),
        ('\ufeffSurvey "May, 2024,,\r\n,,\r\n' + CLEAN.replace("\n", ",,\r\n,,\r\n\r\n"), {}),
        (CLEAN.replace("x,y,class", " Easting (m), NORTHING (m) ,Class") + "Checked by Ana", {}),
        (CLEAN + CLEAN + "500009,4099990,\nTotal,,7", {}),
        (CLEAN.replace("x,y", "rechts,hoch"), {"coordinates": ("rechts", "hoch")}),
        (make_earth_engine_csv(LONS, LATS), {}),
        (make_earth_engine_csv(XS, YS, crs={"type": "name", "properties": {"name": CRS}}), {}),
        (
            DEGREES.replace("\n", ',"{""type"":""MultiPoint"",""coordinates"":[]}"\n').replace(
                'label,"{""type"":""MultiPoint"",""coordinates"":[]}"', "label,.geo"
            ),
            {},
        ),
    ],
    ids=range(15),
)
def test_a_variant_equals_the_clean_table(text, options, tmp_path):
    labels = open_labels(tmp_path, text, **options)
    np.testing.assert_array_equal(labels, EXPECTED)
    assert labels.class_names == ["Forêt", "water"]


def test_numeric_classes_are_codes_and_na_is_missing(tmp_path):
    text = CLEAN.replace("Forêt", "0").replace("water", "40.0") + "500009,4099990,NA"
    labels = open_labels(tmp_path, text)
    assert (labels[0, 16], labels[11, 1], labels.class_codes) == (0, 40, [0, 40])
    assert labels.features_without_class == 1


def test_na_among_short_codes_is_a_class(tmp_path):
    with pytest.warns(geohsi.GeohsiWarning, match="'NA' is read as a class"):
        labels = open_labels(tmp_path, CLEAN.replace("Forêt", "NA").replace("water", "PI"))
    np.testing.assert_array_equal(labels, EXPECTED)


@pytest.mark.parametrize("marker", ["NA", "null", "-"])
def test_a_missing_value_marker_among_names_is_reported_unless_selected(marker, tmp_path):
    text = CLEAN.replace("Forêt", marker)
    with pytest.warns(geohsi.GeohsiWarning, match=f"'{marker}' is read as no class.* classes="):
        assert open_labels(tmp_path, text).class_names == ["water"]
    np.testing.assert_array_equal(open_labels(tmp_path, text, classes=[marker, "water"]), EXPECTED)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN + ",,water",
        CLEAN + "NA,NA,water",
        CLEAN + "500009,,water",
        CLEAN + "0,0,water",
        CLEAN + "-9999,-9999,water",
        "class,x,y\nForêt,500033,4099999\nwater,500003,4099977\n\nwillow,,",
        "class,x,y\nForêt,500033,4099999\nwater,500003,4099977\n\nwater",
        "wkt,class\nPOINT (500033 4099999),Forêt\nPOINT (500003 4099977),water\n\n,water",
    ],
    ids=range(8),
)
def test_a_row_without_coordinates_is_reported(text, tmp_path):
    with pytest.warns(geohsi.GeohsiWarning, match=r"1 of . rows have no coordinates .*\(line 5\)"):
        np.testing.assert_array_equal(open_labels(tmp_path, text), EXPECTED)


@pytest.mark.parametrize("rows", ["Total,,,16", ",Mean:,,4", "Std. dev. (n = 4),,,4.04"])
def test_a_summary_row_without_coordinates_is_skipped(rows, tmp_path):
    assert open_heights(tmp_path, PLOTS + rows).identical(open_heights(tmp_path, PLOTS))


@pytest.mark.parametrize(
    "text",
    [
        PLOTS + "Mean,500014.25,4099988.5,4",
        PLOTS + ",500014.25,4099988.5,4",
        PLOTS + "MITTELWERT,500014,4099989,4",
        PLOTS + "average,500014.3,4099988.5,4\nSD,12.37,9.98,4\nMax,500030,4099999,9.5",
        PLOTS.replace("c,", "West mean,500005,4099997,1\nc,") + "East mean,500023.5,4099980,7",
    ],
    ids=range(5),
)
def test_a_summary_row_with_coordinates_is_skipped_and_reported(text, tmp_path):
    with pytest.warns(geohsi.GeohsiWarning, match="summary rows are skipped .line [46]"):
        heights = open_heights(tmp_path, text)
    assert heights.equals(open_heights(tmp_path, PLOTS))


def test_a_summary_row_in_a_geodataframe_is_skipped(tmp_path):
    table = pd.read_csv(write_csv(tmp_path, PLOTS + "Mean,500014.25,4099988.5,4"))
    points = geopandas.GeoDataFrame(table, geometry=shapely.points(table.x, table.y), crs=CRS)
    with pytest.warns(geohsi.GeohsiWarning, match="summary rows are skipped .row 5"):
        assert geohsi.open_values(points, like=SCENE, column="height").count() == 4


def test_a_doubtful_summary_row_is_refused(tmp_path):
    with pytest.raises(geohsi.GeohsiError, match="Line 6 .* 'Mean' looks like a summary row"):
        open_heights(tmp_path, PLOTS + "Mean,500020,4099990,4")


def test_a_class_called_average_is_kept(tmp_path):
    text = PLOTS.replace("\na,", "\ngood,").replace("\nb,", "\ngood,").replace("\nd,", "\naverage,")
    assert open_labels(tmp_path, text, column="id")[9, 15] == 1


def test_another_encoding_must_be_named(tmp_path):
    path = write_csv(tmp_path, CLEAN, "cp1252")
    with pytest.raises(geohsi.GeohsiError, match="a.csv is not utf-8 text.*encoding="):
        geohsi.open_labels(path, like=SCENE)
    assert geohsi.open_labels(path, like=SCENE, encoding="cp1252").class_names[0] == "Forêt"


def test_an_ambiguous_separator_needs_the_decimal_argument(tmp_path):
    text = "x;y;class\n500.033;4099999;a"
    with pytest.raises(geohsi.GeohsiError, match="Line 2 .* '500.033' .* decimal="):
        open_labels(tmp_path, text)
    assert open_labels(tmp_path, text, decimal=",")[0, 16] == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("x,y", "a,b"), "coordinates="),
        (CLEAN.replace("class", "easting"), "x, easting, y. Name two"),
        (CLEAN.replace("x,y", "lon,lat"), "Line 2 .* not a longitude"),
        (DEGREES.replace("Lat,Long", "y,x"), "states no CRS.* crs="),
        (CLEAN.replace("500003.25", "500003,25"), "Line 3 .* 4 cells"),
        (CLEAN.replace("4099977", "unknown"), "Line 3 .* 'unknown' in the column 'y' is not a"),
        (CLEAN.replace("Forêt", '"Forêt'), "a.csv cannot be read"),
        (make_earth_engine_csv(LONS, LATS).replace("Point", "Dot"), "Line 2 of .*a.csv cannot"),
    ],
    ids=range(8),
)
def test_an_invalid_table_raises_an_error_that_names_the_cause(text, message, tmp_path):
    with pytest.raises(geohsi.GeohsiError, match=message):
        open_labels(tmp_path, text)


@pytest.mark.parametrize(
    "text",
    [
        "name,400,410.5\nNA,0.125,1.5\nroof,0.25,\n",
        "Library, May 2024\n\nname;400;410.5;\nNA;0,125;1,5;\n;;;\nroof;0,25;;\nMeasured by Ana",
        "name\t400\t410.5\nNA\t0,125\t1,5\nroof\t0,25\tn/a\n",
    ],
    ids=range(3),
)
def test_a_table_without_coordinates_is_read_as_text_and_numbers(text):
    cells = read_csv_cells(text, "library.csv")
    assert cells["name"].tolist() == ["NA", "roof"]
    numbers = [parse_numbers(cells[column], "library.csv") for column in ("400", "410.5")]
    np.testing.assert_array_equal(numbers, [[0.125, 0.25], [1.5, np.nan]])
