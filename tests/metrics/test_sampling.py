import json

import geopandas
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from affine import Affine
from sklearn import metrics
from sklearn.linear_model import LogisticRegression

import geohsi
from geohsi.metrics.area_estimation import AreaAdjusted, StratifiedSample
from tests.helpers import TRANSFORM, make_raster, make_striped_scene, write_tiff

SHAPE = (60, 100)
FRACTIONS = {1: 0.9, 2: 0.08, 7: 0.02}


def corrupt_codes(codes, fraction, seed):
    rng = np.random.default_rng(seed)
    return np.where(rng.random(codes.shape) < fraction, rng.choice([1, 2, 7], codes.shape), codes)


# The rare classes lie in the east, so that a crop changes the areas of the strata.
CODES = np.tile(np.repeat([1, 2, 7], [90, 8, 2]), (SHAPE[0], 1))
TRUTH = corrupt_codes(CODES, 0.3, seed=0)
MAP, OTHER_MAP = make_raster(CODES), make_raster(corrupt_codes(TRUTH, 0.2, seed=1))


def label_points(points):
    return points.assign(label=TRUTH[points["row"], points["column"]])


def get_point_weights(points):
    return points.stratum_area_fraction / points.groupby("stratum").stratum.transform("size")


@pytest.fixture(scope="module")
def points():
    return label_points(geohsi.sample_validation_points(MAP, 300))


def test_points_are_distinct_pixel_centres_with_their_strata():
    points = geohsi.sample_validation_points(MAP, 400)
    assert len(points.drop_duplicates(["row", "column"])) == 400
    assert points.label.isna().all()
    assert points.crs == MAP.rio.crs
    np.testing.assert_array_equal(points.geometry.x, MAP.x[points["column"].to_numpy()])
    np.testing.assert_array_equal(points.geometry.y, MAP.y[points["row"].to_numpy()])
    np.testing.assert_array_equal(points.stratum, CODES[points["row"], points["column"]])
    np.testing.assert_allclose(points.stratum_area_fraction, points.stratum.map(FRACTIONS))
    assert points.stratum.value_counts().to_dict() == {1: 300, 2: 50, 7: 50}
    assert points.stratum[:40].value_counts().to_dict() == {1: 30, 2: 5, 7: 5}


def test_the_sample_size_reproduces_the_example_of_olofsson_et_al_2014():
    codes = make_raster(np.repeat([1, 2, 3, 4], [400, 300, 6400, 12_900]).reshape(100, 200))
    accuracies = {1: 0.7, 2: 0.6, 3: 0.9, 4: 0.95}
    points = geohsi.sample_validation_points(
        codes, standard_error=0.01, expected_accuracy=accuracies, min_per_class=2
    )
    assert len(points) == 641 + 4  # the paper's formula omits each stratum's degree of freedom


def test_the_points_do_not_depend_on_chunks_and_cover_all_tiles(monkeypatch, points):
    monkeypatch.setattr("geohsi.metrics.sampling.TILE_SIZE", 32)
    whole, chunked, reseeded = (
        geohsi.sample_validation_points(codes, 900, seed=seed)
        for codes, seed in [(MAP, 0), (MAP.chunk(y=25, x=45).T, 0), (MAP, 1)]
    )
    pd.testing.assert_frame_equal(whole, chunked)
    assert not whole["row"].equals(reseeded["row"])
    large = whole[whole.stratum == 1]
    counts = np.histogram2d(large["row"], large["column"], (2, 3), [(0, 60), (0, 90)])[0]
    np.testing.assert_allclose(counts, len(large) / 6, rtol=0.25)


def test_a_geographic_grid_is_sampled_by_ground_area():
    codes = make_raster(np.ones((90, 300), "u1"), Affine(1, 0, -150, 0, -1, 90), "EPSG:4326")
    latitudes = geohsi.sample_validation_points(codes, 1000).geometry.y
    assert (latitudes < 30).mean() == pytest.approx(0.5, abs=0.05)


def test_nodata_is_not_sampled_and_a_tiny_class_is_taken_whole(tmp_path):
    codes = np.where(CODES == 2, 255, CODES - 1).astype("u1")
    codes[0, :3] = 9
    points = geohsi.sample_validation_points(write_tiff(tmp_path / "m.tif", codes, nodata=255), 120)
    assert points.stratum.value_counts().to_dict() == {0: 97, 6: 20, 9: 3}
    assert points.groupby("stratum").stratum_area_fraction.first().sum() == pytest.approx(1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "either count=500 or standard_error"),
        ({"count": 5}, "at least 6, to give each of the map's 3 classes 2 points"),
        ({"count": 7000}, "at most the map's 6,000 classified pixels"),
        ({"count": 10**9}, "at most 100,000"),
        ({"standard_error": 2}, "standard_error must be a fraction"),
        ({"count": 50, "expected_accuracy": 80}, "between 0 and 1, not 80"),
        ({"count": 50, "expected_accuracy": {"oak": 0.8}}, "'oak', but the classes are 1, 2, 7"),
    ],
)
def test_impossible_designs_are_refused(arguments, message):
    with pytest.raises(geohsi.GeohsiError, match=message):
        geohsi.sample_validation_points(MAP, **arguments)


@pytest.mark.parametrize("cover", [MAP, OTHER_MAP], ids=["stratified map", "other map"])
def test_a_partly_filled_geopackage_is_weighted_by_its_strata(cover, tmp_path):
    geohsi.sample_validation_points(MAP, 300).to_file(tmp_path / "points.gpkg")
    edited = geopandas.read_file(tmp_path / "points.gpkg")
    filled = label_points(edited[:200])
    edited["label"] = filled.label.astype(str)
    edited.to_file(tmp_path / "points.gpkg")
    report = geohsi.assess(cover, geohsi.open_labels(tmp_path / "points.gpkg", like=cover))

    mapped = cover.values[filled["row"], filled["column"]]
    expected = metrics.confusion_matrix(
        filled.label, mapped, sample_weight=get_point_weights(filled)
    )
    np.testing.assert_allclose(report.confusion, expected)
    assert report.overall_accuracy == pytest.approx(expected.trace())
    np.testing.assert_allclose(report.to_dataframe().area, expected.sum(axis=1) * 2.4)
    assert "Some points have no label" in str(report)


def test_another_map_with_the_same_strata_gets_the_same_margins(points):
    labels = geohsi.open_labels(points, like=MAP)
    renumbered = geohsi.open_labels(points.assign(stratum=points.stratum + 1), like=MAP)
    expected, actual = (geohsi.assess(MAP, test).to_dataframe() for test in (labels, renumbered))
    pd.testing.assert_frame_equal(actual, expected)


def test_estimates_reproduce_the_example_of_stehman_2014():
    mapped = "AAAAAAABBB" + "ABBBBBBBBB" + "BBCCCCCCBB" + "DDDDDDDDDD"
    true = "AAAAACBABC" + "ABBBBBAABB" + "CCCCCDDBBA" + "DDDDDDDCCB"
    indexes = [np.array(["ABCD".index(name) for name in names]) for names in (true, mapped)]
    areas = np.array([4e4, 3e4, 2e4, 1e4])
    sample = StratifiedSample(*indexes, np.arange(4).repeat(10), areas, np.full(4, 10))
    adjusted = AreaAdjusted.from_sample(sample, list("ABCD"), areas, "pixels")
    table = adjusted.per_class
    assert adjusted.overall_accuracy == pytest.approx(0.63)
    assert adjusted.margin / 1.96 == pytest.approx(0.085, abs=1e-3)
    assert pytest.approx((35_000, 8200), rel=0.01) == (table.area.A, table.area_margin.A / 1.96)
    assert pytest.approx((0.574, 0.125), abs=1e-3) == (
        table.users_accuracy.B,
        table.users_margin.B / 1.96,
    )


@pytest.mark.parametrize("cover", [MAP, OTHER_MAP], ids=["stratified map", "other map"])
@pytest.mark.parametrize("is_masked", [False, True])
def test_part_of_a_map_is_estimated_for_that_part(cover, is_masked):
    points = label_points(geohsi.sample_validation_points(MAP, 6000))  # a census has no error
    part = cover.where(cover.x >= cover.x[80]) if is_masked else cover[:, 80:]
    report = geohsi.assess(part, geohsi.open_labels(points, like=MAP))
    assert report.overall_accuracy == pytest.approx((cover.values == TRUTH)[:, 80:].mean())
    expected_areas = np.unique_counts(TRUTH[:, 80:]).counts * 4e-4
    np.testing.assert_allclose(report.to_dataframe().area, expected_areas)
    assert report.adjusted.margin == pytest.approx(1.96 / 1201)


def test_cropped_labels_keep_the_weights_of_the_whole_sample(points):
    labels, crop = geohsi.open_labels(points, like=MAP), OTHER_MAP[:, 80:]
    expected, actual = (geohsi.assess(crop, test) for test in (labels, labels[:, 80:]))
    pd.testing.assert_frame_equal(actual.to_dataframe(), expected.to_dataframe())


def test_a_point_counts_once_on_a_finer_map(points):
    labels, codes = geohsi.open_labels(points, like=MAP), OTHER_MAP.values.repeat(3, 0).repeat(3, 1)
    report = geohsi.assess(make_raster(codes, TRANSFORM @ Affine.scale(1 / 3)), labels)
    pd.testing.assert_frame_equal(report.counts, geohsi.assess(OTHER_MAP, labels).counts)


def test_labels_that_were_opened_on_a_crop_keep_their_weights(points):
    crop = OTHER_MAP[:, 80:]
    expected, actual = (
        geohsi.assess(crop, geohsi.open_labels(points, like=like)) for like in (MAP, crop)
    )
    pd.testing.assert_frame_equal(actual.to_dataframe(), expected.to_dataframe())


@pytest.mark.parametrize("cover", [MAP, OTHER_MAP], ids=["stratified map", "other map"])
def test_the_tiles_of_a_map_give_the_estimates_of_the_whole(cover, points):
    tiles = [cover[:, :70], cover[:, 70:]]
    pooled = geohsi.assess(tiles, [geohsi.open_labels(points, like=tile) for tile in tiles])
    whole = geohsi.assess(cover, geohsi.open_labels(points, like=cover))
    pd.testing.assert_frame_equal(pooled.to_dataframe(), whole.to_dataframe())


def test_separately_sampled_maps_are_pooled_by_area(points):
    crop = OTHER_MAP[:20]
    crop_points = label_points(geohsi.sample_validation_points(crop, 300))
    labels = [geohsi.open_labels(points, like=MAP), geohsi.open_labels(crop_points, like=crop)]
    accuracies = [
        geohsi.assess(*pair).overall_accuracy for pair in zip([MAP, crop], labels, strict=True)
    ]
    pooled = geohsi.assess([MAP, crop], labels)
    assert pooled.overall_accuracy == pytest.approx(np.average(accuracies, weights=[3, 1]))


def test_classes_that_share_a_name_keep_their_strata(points):
    names = {1: "land", 2: "land", 7: "water"}
    labels = geohsi.open_labels(points.assign(label=points.label.map(names)), like=MAP)
    report = geohsi.assess(geohsi.with_legend(MAP, names), labels)
    is_correct = (points.label == 7) == (points.stratum == 7)
    assert report.overall_accuracy == pytest.approx(get_point_weights(points) @ is_correct)


@pytest.mark.parametrize("cover", [MAP, OTHER_MAP], ids=["stratified map", "other map"])
def test_a_stratum_without_labels_is_reported_as_unsampled(cover, points):
    report = geohsi.assess(cover, geohsi.open_labels(points[points.stratum != 2], like=MAP))
    assert report.adjusted.unsampled == pytest.approx(0.08)


def test_the_interval_of_a_rare_class_allows_for_omission_that_the_sample_missed(points):
    report = geohsi.assess(MAP, geohsi.open_labels(points.assign(label=points.stratum), like=MAP))
    point_area = get_point_weights(points).max() * 2.4
    np.testing.assert_allclose(report.to_dataframe().area_margin, 1.96 * point_area, rtol=0.01)


def test_labels_beside_a_validation_sample_are_left_out(points):
    others = label_points(geohsi.sample_validation_points(MAP, 30, seed=1))[["label", "geometry"]]
    others = others[~others.geometry.isin(points.geometry)]
    mixed = geohsi.assess(MAP, geohsi.open_labels(pd.concat([points, others]), like=MAP))
    expected = geohsi.assess(MAP, geohsi.open_labels(points, like=MAP))
    pd.testing.assert_frame_equal(mixed.to_dataframe(), expected.to_dataframe())
    assert f"{len(others)} labelled pixels are not in the validation sample" in str(mixed)


def test_suggested_points_are_not_assessed(points):
    suggested = points[["label", "geometry"]].assign(suggested=points.index < 100)
    report = geohsi.assess(MAP, geohsi.open_labels(suggested, like=MAP, column="label"))
    assert report.counts.to_numpy().sum() == 200
    assert "100 labelled pixels are suggested points" in json.loads(report.to_json())["caveats"][0]
    with pytest.raises(geohsi.GeohsiError, match="All labels are suggested points"):
        geohsi.assess(MAP, geohsi.open_labels(suggested[:100], like=MAP, column="label"))


def test_cross_validation_trains_on_suggested_points_without_scoring_them():
    scene, labels = make_striped_scene()
    options = {"folds": 2, "block": 4, "network": LogisticRegression()}
    labels = labels.where(labels.y.isin(labels.y[::4]), 0)
    is_suggested = (labels.y == labels.y[0]).broadcast_like(labels).variable
    result = geohsi.cross_validate(scene, labels.assign_coords(suggested=is_suggested), **options)
    assert result.folds.train.sum() == len(result.predictions) == 180
    assert result.folds.test.sum() == result.network.counts.to_numpy().sum() == 150
    assert "30 suggested points were trained on, but not scored" in str(result)

    labels = labels.assign_coords(suggested=xr.ones_like(is_suggested))
    with pytest.warns(geohsi.GeohsiWarning, match="do not estimate the accuracy of a map"):
        assert "not a random sample" in geohsi.cross_validate(scene, labels, **options).to_json()
