"""The classes, the CRS and the reports of labels that are opened from features."""

import geopandas
import numpy as np
import pandas as pd
import pytest
from affine import Affine
from shapely import Point, box

import geohsi
from tests.helpers import CRS, TRANSFORM, make_pixels, make_raster
from tests.labels.helpers import SCENE, SHAPE, make_features

FIELDS = make_features(
    [box(1, 2, 5, 4), Point(16.5, 0.5), box(8, 6, 30, 9), box(40, 0, 45, 5)],
    cover=["water", "grass", "Water ", "apples"],
    code=[0, 300, 0, 7],
)
WATER = np.zeros(SHAPE, bool)
WATER[2:4, 1:5] = WATER[6:9, 8:] = True
GRASS = np.zeros(SHAPE, bool)
GRASS[0, 16] = True


@pytest.mark.parametrize("name", ["a.gpkg", "a.shp", "a.geojson", "样地 [1].gpkg", None])
@pytest.mark.parametrize("crs", ["EPSG:4326", "EPSG:32614"])
def test_every_format_and_crs_gives_the_same_labels(name, crs, tmp_path):
    source = FIELDS.to_crs(crs).set_geometry(FIELDS.buffer(0.6).to_crs(crs))
    if name:
        source.to_file(tmp_path / name)
        source = tmp_path / name
    labels = geohsi.open_labels(source, like=SCENE, column="COVER")
    np.testing.assert_array_equal(labels, WATER + 3 * GRASS)
    assert labels.class_names == ["Water", "apples", "grass"]
    assert (labels.features_outside, labels.rio.nodata, labels.rio.crs) == (1, 0, CRS)


def test_integer_codes_are_kept_including_zero():
    labels = geohsi.open_labels(FIELDS, like=SCENE, column="code")
    np.testing.assert_array_equal(labels, np.select([WATER, GRASS], [0, 300], 65535))
    assert (labels.class_codes, labels.rio.nodata) == ([0, 7, 300], 65535)
    labels = geohsi.open_labels(FIELDS, like=SCENE, column="code", unlabelled=300)
    np.testing.assert_array_equal(labels, np.where(WATER, 0, 255))


def test_na_is_a_class_in_a_format_that_has_nulls():
    features = FIELDS.replace({"cover": {"grass": "NA", "apples": None}})
    assert geohsi.open_labels(features, like=SCENE, column="cover").class_names == ["NA", "Water"]


@pytest.mark.parametrize(
    ("column", "classes", "water_code", "grass_code"),
    [
        ("cover", ["grass", "WATER"], 2, 1),
        ("cover", np.array(["grass"]), 0, 1),
        ("cover", {40: "water"}, 40, 0),
        ("code", {300: "grass"}, 0, 300),
    ],
)
def test_the_classes_argument_selects_and_numbers(column, classes, water_code, grass_code):
    labels = geohsi.open_labels(FIELDS, like=SCENE, column=column, classes=classes)
    np.testing.assert_array_equal(labels, water_code * WATER + grass_code * GRASS)


def test_a_selected_class_that_the_file_lacks_keeps_its_code():
    with pytest.warns(geohsi.GeohsiWarning, match="no class road. It has: Water, apples"):
        labels = geohsi.open_labels(FIELDS, like=SCENE, column="cover", classes=["road", "grass"])
    np.testing.assert_array_equal(labels, 2 * GRASS)


def test_attrs_count_small_polygons_conflicts_and_omitted_features():
    inside = [box(0, 0, 4, 2), box(3, 0, 7, 2), box(0, 0, 2, 2), box(9.1, 5.1, 9.3, 5.3)]
    outside = [None, Point(-0.5, 3), Point(3, 12.01), box(16.8, 0, 20, 5)]
    features = make_features([*inside, box(0, 0, 9, 9), *outside], label=[*"abac", None, *"aaaa"])
    with pytest.warns(geohsi.GeohsiWarning, match=r"1 of 9 rows have no coordinates .*\(row 6\)"):
        labels = geohsi.open_labels(features, like=SCENE)
    expected = np.zeros(SHAPE)
    expected[:2, :3], expected[:2, 4:7], expected[5, 9] = 1, 2, 3
    np.testing.assert_array_equal(labels, expected)
    assert (labels.small_polygons, labels.disputed_pixels) == (1, 2)
    assert (labels.features_outside, labels.features_without_class) == (4, 1)


def test_a_plot_without_features_shares_the_legend_and_records_the_reason():
    plot = make_raster(make_pixels(), Affine.translation(0, 1024) @ TRANSFORM)
    empty = geohsi.open_labels(FIELDS, like=plot, column="cover")
    full = geohsi.open_labels(FIELDS, like=SCENE, column="cover")
    assert not empty.any()
    assert (empty.class_names, empty.class_colors) == (full.class_names, full.class_colors)
    assert "nearest feature lies 1.00 km away" in empty.why_empty
    assert not geohsi.open_labels(FIELDS[:0], like=SCENE, column="cover").any()


@pytest.mark.parametrize("crs", ["EPSG:32614", "EPSG:4326"])
def test_a_wrong_crs_is_reported_and_can_be_overridden(crs):
    features = FIELDS.set_crs(crs, allow_override=True)
    with pytest.warns(geohsi.GeohsiWarning, match=f"does not overlap .* not {crs}, pass .*crs="):
        geohsi.open_labels(features, like=SCENE, column="cover")
    assert geohsi.open_labels(features, like=SCENE, column="cover", crs=CRS)[0, 16] == 3


@pytest.mark.parametrize(
    ("geometries", "message"),
    [
        ([box(0, 0, 5, 5), box(3, 0, 8, 5)], "10 pixels lie in two classes"),
        ([Point(column, 3) for column in range(18)], "1 of 18 features lie outside"),
    ],
)
def test_likely_mistakes_give_a_warning(geometries, message):
    with pytest.warns(geohsi.GeohsiWarning, match=message):
        geohsi.open_labels(make_features(geometries, code=range(len(geometries))), like=SCENE)


def test_one_of_several_layers_must_be_named(tmp_path):
    FIELDS[:1].to_file(tmp_path / "a.gpkg", layer="lakes")
    FIELDS[1:2].to_file(tmp_path / "a.gpkg", layer="lawns")
    with pytest.raises(geohsi.GeohsiError, match="lakes, lawns. Name one with layer="):
        geohsi.open_labels(tmp_path / "a.gpkg", like=SCENE, column="cover")
    labels = geohsi.open_labels(tmp_path / "a.gpkg", like=SCENE, column="cover", layer="lawns")
    np.testing.assert_array_equal(labels, GRASS)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (FIELDS, {}, "columns: cover, code. Name .* column="),
        (FIELDS, {"column": "kind"}, "which was 'kind'"),
        (FIELDS, {"column": "cover", "classes": ["road"]}, "no class road"),
        (FIELDS, {"column": "cover", "crs": "UTM"}, "CRS 'UTM' cannot be read"),
        (FIELDS.assign(code=0.5), {"column": "code"}, "continuous"),
        (FIELDS.to_crs(4326).set_crs(None, allow_override=True), {"column": "code"}, "no CRS"),
        (pd.DataFrame({"x": [1]}), {}, "holds no geometry"),
        ("absent.shp", {}, "absent.shp cannot be read"),
        ([FIELDS, FIELDS.drop(columns="cover")], {"column": "cover"}, "which was 'cover'"),
        ([FIELDS, make_raster(make_pixels()[0])], {}, "holds features, but .* holds pixels"),
        (
            make_raster(make_pixels()[0]),
            {"column": "cover"},
            "holds pixels, so column= does not apply",
        ),
    ],
    ids=range(11),
)
def test_an_invalid_source_raises_an_error_that_names_the_cause(source, options, message):
    with pytest.raises(geohsi.GeohsiError, match=message):
        geohsi.open_labels(source, like=SCENE, **options)


def test_real_crowns_label_the_expected_number_of_pixels(data):
    directory = data / "idtrees"
    crowns = pd.concat(map(geopandas.read_file, sorted(directory.glob("ITC/*.shp"))))
    trees = pd.read_csv(directory / "Field/train_data.csv").drop_duplicates("indvdID")
    crowns = crowns.merge(trees, on="indvdID")
    species = list(crowns.taxonID.value_counts().index[:8])
    pixel_count = 0
    for path in directory.glob("HSI/*.tif"):
        if int(path.stem.partition("_")[2]) % 4 == 0:
            plot = geohsi.open_scene(path)
            labels = geohsi.open_labels(crowns, like=plot, column="taxonID", classes=species)
            pixel_count += np.count_nonzero(labels)
    # GDAL finds 4,077 pixel centres in one species only. Crowns inside other crowns add a few.
    assert pixel_count == pytest.approx(4077, rel=0.01)
