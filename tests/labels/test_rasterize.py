"""The class or value that a pixel gets from small, nested and overlapping geometries."""

import tracemalloc

import numpy as np
import pytest
import rasterio.features
import shapely
from affine import Affine
from shapely import Point, box

import geohsi
from geohsi.grid.coverage import extract_valid_polygons, iterate_coverage
from tests.helpers import TRANSFORM, make_pixels, make_raster
from tests.labels.helpers import SCENE, SHAPE, make_features

WHOLE_SCENE = box(0, 0, 17, 12)
ROWS, COLUMNS = np.indices(SHAPE)
PIXEL_BOXES = shapely.box(COLUMNS, ROWS, COLUMNS + 1, ROWS + 1)


def open_codes(geometries, codes, **options):
    return geohsi.open_labels(make_features(geometries, code=codes), like=SCENE, **options)


def compute_fractions(geometry):
    return shapely.area(shapely.intersection(PIXEL_BOXES, geometry))


def make_discs(count, seed=0):
    rng = np.random.default_rng(seed)
    centres = shapely.points(rng.uniform(-2, 18, (count, 2)))
    return shapely.buffer(centres, rng.uniform(1, 6, count))


@pytest.mark.parametrize("transform", [TRANSFORM, TRANSFORM @ Affine.rotation(25)])
def test_a_single_class_labels_the_same_pixels_as_gdal(transform):
    rng = np.random.default_rng(0)
    scene = make_raster(make_pixels((40, 55)), transform)
    for _ in range(5):
        discs = shapely.buffer(shapely.points(rng.uniform(-5, 55, (8, 2))), rng.uniform(3, 14, 8))
        polygon = shapely.union_all(discs[:5]) - shapely.union_all(shapely.buffer(discs[5:], -2))
        features = make_features([polygon], transform, code=[1])
        expected = rasterio.features.rasterize(features.geometry, (40, 55), transform=transform)
        np.testing.assert_array_equal(geohsi.open_labels(features, like=scene), expected)


@pytest.mark.parametrize("pieces_per_strip", [20, 10**6])
def test_coverage_equals_the_area_of_intersection(pieces_per_strip, monkeypatch):
    monkeypatch.setattr("geohsi.grid.coverage._PIECES_PER_STRIP", pieces_per_strip)
    discs = make_discs(4)
    bow_tie = shapely.Polygon([(1, 1), (9.5, 7), (9.5, 1), (1, 7)])
    boxes = [box(-9, 2.2, 30, 2.4), box(3, 4, 8, 9), box(-5, -5, 30, 30) - discs[0]]
    geometries = np.array([*discs, *shapely.reverse(discs), *boxes, bow_tie])
    actual = np.zeros((len(geometries), *SHAPE))
    for coverage in iterate_coverage(*extract_valid_polygons(geometries), SHAPE):
        sample = coverage.sample_pixels(np.arange(ROWS.size))
        actual[sample.runs.owners, *np.divmod(sample.runs.starts, SHAPE[1])] = sample.fractions
    expected = [compute_fractions(geometry) for geometry in shapely.make_valid(geometries)]
    np.testing.assert_allclose(actual, expected, atol=1e-9)


@pytest.mark.parametrize("cell_count", [30, 1500])
@pytest.mark.parametrize("duplicate_count", [0, 10])
def test_a_pixel_takes_the_class_with_the_largest_area(cell_count, duplicate_count):
    rng = np.random.default_rng(0)
    seeds = shapely.multipoints(rng.uniform(0, (17, 12), (cell_count, 2)))
    cells = shapely.intersection(shapely.get_parts(shapely.voronoi_polygons(seeds)), WHOLE_SCENE)
    codes = rng.integers(1, 5, cell_count)
    areas = [compute_fractions(shapely.union_all(cells[codes == code])) for code in range(1, 5)]
    expected = np.argmax(areas, axis=0) + 1
    order = np.append(np.arange(cell_count), np.arange(duplicate_count))
    np.testing.assert_array_equal(open_codes(cells[order], codes[order]), expected)
    selection = open_codes(cells[order], codes[order], classes=[2, 3])
    np.testing.assert_array_equal(selection, expected * np.isin(expected, [2, 3]))


@pytest.mark.parametrize("tree", [box(5.8, 5.8, 5.9, 5.9), box(5.45, 5.45, 5.55, 5.55)])
@pytest.mark.parametrize("has_hole", [False, True])
def test_a_tiny_polygon_does_not_take_a_pixel_and_its_class_is_reported(tree, has_hole):
    lawn = WHOLE_SCENE - tree if has_hole else WHOLE_SCENE
    with pytest.warns(geohsi.GeohsiWarning, match="no pixel gets the class 2"):
        assert (open_codes([lawn, tree], [1, 2]) == 1).all()


def test_a_small_polygon_labels_a_mostly_empty_pixel():
    labels = open_codes([box(0, 0, 5.3, 12), box(5.8, 5.8, 5.9, 5.9)], [1, 2])
    assert labels[4:7, 5].values.tolist() == [0, 2, 0]


def test_a_thin_strip_across_a_polygon_does_not_erase_its_pixels():
    labels = open_codes([box(0, 0, 9, 12), box(-1, 3.4, 17, 3.6)], [1, 2])
    assert labels[3].values.tolist() == [1] * 9 + [2] * 8


@pytest.mark.parametrize("order", [[0, 1, 2], [2, 0, 1]])
@pytest.mark.parametrize("island_code", [1, 3])
def test_the_innermost_polygon_wins_in_any_order(order, island_code):
    polygons = np.array([WHOLE_SCENE, box(2, 2, 12, 10), box(5, 4, 8, 6)])
    expected = np.ones(SHAPE)
    expected[2:10, 2:12] = 2
    expected[4:6, 5:8] = island_code
    labels = open_codes(polygons[order], np.array([1, 2, island_code])[order])
    np.testing.assert_array_equal(labels, expected)
    assert labels.disputed_pixels == 0


@pytest.mark.parametrize(
    "forests",
    [[box(0, 0, 6, 12), box(6, 0, 17, 12)], [box(2.2, 0, 17, 12)], [box(2, 2, 12, 11)]],
    ids=["two stands", "protruding", "shared border"],
)
def test_a_pond_wins_inside_forests(forests):
    labels = open_codes([*forests, box(2, 2, 12, 10)], [1] * len(forests) + [2])
    assert (labels == 2).sum() == 80


def test_an_unselected_inner_polygon_leaves_its_pixels_unlabelled():
    labels = open_codes([WHOLE_SCENE, box(2, 2, 5, 4)], [1, 2], classes=[1])
    assert (labels == 0).sum() == 6


def test_a_point_wins_its_pixel_inside_a_polygon():
    labels = open_codes([WHOLE_SCENE, Point(3.5, 4.2)], [1, 2])
    assert np.argwhere(labels.values != 1).tolist() == [[4, 3]]
    assert labels[4, 3] == 2


def test_a_partial_overlap_is_unlabelled_unless_one_class_is_unselected():
    polygons = [box(0, 0, 9, 12), box(8, 0, 17, 12)]
    labels = open_codes(polygons, [1, 2])
    assert labels[0].values.tolist() == [1] * 8 + [0] + [2] * 8
    assert labels.disputed_pixels == 12
    assert open_codes(polygons, [1, 2], classes=[1])[0, 8] == 1


@pytest.mark.parametrize(
    ("geometries", "count"),
    [
        ([box(0, 0, 5, 5), box(0, 0, 5, 5)], 25),
        ([box(0, 0, 5, 5), box(0.1, 0, 5.05, 5)], 25),
        ([box(1.1, 1.1, 1.2, 1.2), box(1.7, 1.7, 1.8, 1.8)], 1),
        ([Point(1.2, 1.2), Point(1.7, 1.7)], 1),
    ],
)
def test_equal_geometries_of_two_classes_conflict(geometries, count):
    with pytest.warns(geohsi.GeohsiWarning, match=f": {count} pixels lie in two classes"):
        assert not open_codes(geometries, [1, 2]).any()


def test_adjacent_polygons_do_not_conflict_over_centres_on_their_border():
    polygons = [box(0, 0, 2.5, 2.5), box(2.5, 0, 17, 2.5), box(0, 2.5, 17, 12)]
    assert open_codes(polygons, [1, 2, 3]).all()


def test_lines_and_points_in_a_collection_label_the_pixels_they_touch():
    line = shapely.LineString([(-9, 1.5), (3.5, 1.5)])
    collection = shapely.GeometryCollection([line, shapely.MultiPoint([(5, 5), (7, 9)])])
    actual = np.argwhere(open_codes([collection], [1]).values).tolist()
    assert actual == [[1, 0], [1, 1], [1, 2], [1, 3], [5, 5], [9, 7]]


def test_overlapping_values_are_averaged():
    features = make_features(make_discs(40), value=np.random.default_rng(0).normal(size=40))
    masks = np.array(
        [
            rasterio.features.rasterize([disc], SHAPE, transform=TRANSFORM)
            for disc in features.geometry
        ]
    )
    expected = np.tensordot(features["value"], masks, 1) / masks.sum(axis=0)
    np.testing.assert_allclose(geohsi.open_values(features, like=SCENE), expected, atol=1e-6)


def test_a_large_value_leaves_no_rounding_error_and_a_line_counts_once():
    line = shapely.LineString([(4.05, 0.5), (4.95, 0.5)])
    features = make_features([box(0, 0, 3, 2), box(2, 0, 5, 2), line], value=[1e9, 0, 3])
    values = geohsi.open_values(features, like=SCENE)
    np.testing.assert_array_equal(values[:2, :5], [[1e9, 1e9, 5e8, 0, 1.5], [1e9, 1e9, 5e8, 0, 0]])
    assert values.count() == 10


@pytest.mark.parametrize("tree", [box(5.8, 5.8, 5.9, 5.9), box(5.45, 5.45, 5.55, 5.55)])
def test_the_value_of_a_tiny_polygon_is_weighted_by_its_area(tree):
    features = make_features([WHOLE_SCENE - tree, tree], value=[0, 20])
    values = geohsi.open_values(features, like=SCENE)
    assert values[5, 5] == pytest.approx(0.2)
    assert values.sum() == pytest.approx(0.2)


def test_memory_is_linear_in_the_number_of_overlapping_values():
    rng, scene, peaks = np.random.default_rng(0), make_raster(np.zeros((300, 400), "u1")), []
    for count in (20, 200):
        discs = shapely.buffer(shapely.points(rng.uniform(100, 200, (count, 2))), 100)
        features = make_features(discs, value=rng.random(count))
        tracemalloc.start()
        geohsi.open_values(features, like=scene)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 12 * peaks[0]


def test_real_polygons_finer_than_the_grid_give_the_majority_class(data):
    with rasterio.open(data / "enmap-potsdam/landcover.tif") as file:
        cover = file.read(1)[:198]
    shapes = rasterio.features.shapes(cover, cover > 0, transform=Affine.scale(1 / 3))
    outlines, codes = zip(*shapes, strict=True)
    features = make_features(map(shapely.geometry.shape, outlines), code=codes)
    counts = np.array([(cover == code).reshape(66, 3, 110, 3).sum((1, 3)) for code in range(7)])
    labels = geohsi.open_labels(features, like=make_raster(counts[0])).values
    label_counts = np.take_along_axis(counts, labels[None], axis=0)[0]
    is_covered = counts[0] == 0
    np.testing.assert_array_equal(label_counts[is_covered], counts.max(axis=0)[is_covered])
