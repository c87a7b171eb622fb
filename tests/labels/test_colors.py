"""The default colours of classes, and those that users and files give."""

import colorsys
from contextlib import nullcontext
from itertools import combinations

import numpy as np
import pytest
from matplotlib.colors import to_rgb
from shapely import Point

import geohsi
from geohsi.core.legend import Legend
from geohsi.datasets.houston import CLASSES
from tests.helpers import make_raster, write_tiff
from tests.labels.helpers import make_features

CODES = make_raster(np.arange(1, 7, dtype="u1").repeat(4).reshape(6, 4).T)
COVER = dict(enumerate(["roof", "pavement", "low vegetation", "tree", "soil", "water"], 1))


def get_default_colors(names):
    legend = Legend.from_codes(range(len(names)), dict(enumerate(names)))
    return dict(zip(names, legend.colors, strict=True))


def get_default_rgb(name):
    return to_rgb(get_default_colors([name])[name])


def get_colors_by_name(labels):
    return dict(zip(labels.class_names, labels.class_colors, strict=True))


@pytest.mark.parametrize(
    ("names", "min_hue", "max_hue"),
    [
        (["Water", "deep_water", "SeaLake", "Rivers", "Permanent water bodies"], 185, 240),
        (["forest", "Trees", "Evergreen Forest", "Forêt", "Healthy grass", "Meadows"], 70, 170),
        (["soil", "Bare Soil", "BareSoil2"], 15, 45),
        (["roof", "Residential buildings", "green roof"], -15, 20),
    ],
)
def test_a_common_name_gets_the_conventional_hue(names, min_hue, max_hue):
    for name in names:
        hue, _, _ = colorsys.rgb_to_hsv(*get_default_rgb(name))
        assert (360 * hue - min_hue) % 360 < max_hue - min_hue, name


@pytest.mark.parametrize("name", ["road", "forest road", "Asphalt"])
def test_roads_are_grey(name):
    assert np.ptp(get_default_rgb(name)) < 0.05


def test_a_substring_or_a_negated_name_does_not_match():
    assert get_default_rgb("watermelon") != get_default_rgb("water")
    red, green, _ = get_default_rgb("non-forest")
    assert red > green


@pytest.mark.parametrize(
    "names", [CLASSES, ["water", "lake", "river", "pond"], [f"crop {n}" for n in range(30)]]
)
def test_colors_are_distinct_and_independent_of_order(names):
    colors = get_default_colors(names)
    assert colors == get_default_colors(names[::-1])
    pairs = combinations(map(to_rgb, colors.values()), 2)
    assert min(np.linalg.norm(np.subtract(*pair)) for pair in pairs) > 0.1


@pytest.mark.parametrize("names", [CLASSES, list(COVER.values())])
def test_a_color_does_not_depend_on_the_other_classes(names):
    assert get_default_colors(names) == {name: get_default_colors([name])[name] for name in names}


@pytest.mark.parametrize("classes", [None, COVER, COVER | {1: "lake", 2: "river"}])
def test_a_crop_keeps_its_colors(classes):
    full = geohsi.open_labels(CODES, like=CODES, classes=classes)
    with pytest.warns(geohsi.GeohsiWarning) if classes else nullcontext():
        crop = geohsi.open_labels(CODES, like=CODES[:, 1:3], classes=classes)
    assert crop.class_colors == full.class_colors[1:3]


def test_a_selection_of_features_keeps_its_colors():
    points = make_features([Point(0.5, 0.5), Point(1.5, 0.5)], label=["lake", "river"])
    for name, color in get_colors_by_name(geohsi.open_labels(points, like=CODES)).items():
        assert geohsi.open_labels(points, like=CODES, classes=[name]).class_colors == [color]


def test_user_colors_override_the_color_table_which_overrides_defaults(tmp_path):
    table = {code: (code, 0, 0, 255) for code in range(7)}
    path = write_tiff(tmp_path / "a.tif", CODES.values, edit=lambda f: f.write_colormap(1, table))
    colors = {"Water": "navy", 1: (0, 1, 0), 99: "red"}
    labels = geohsi.open_labels(path, like=CODES, classes=COVER, colors=colors)
    assert labels.class_colors == ["#00ff00", *(f"#0{n}0000" for n in range(2, 6)), "#000080"]
    _, test = geohsi.split_labels(labels, train=2, method="random")
    assert get_colors_by_name(test) == get_colors_by_name(labels)


def test_naming_the_codes_replaces_their_default_colors(tmp_path):
    geohsi.write_geotiff(geohsi.open_labels(CODES, like=CODES), tmp_path / "a.tif")
    named = geohsi.open_labels(tmp_path / "a.tif", like=CODES, classes=COVER)
    assert get_colors_by_name(named) == get_default_colors(list(COVER.values()))


@pytest.mark.parametrize(
    ("colors", "message"),
    [
        ({"water": "bleu"}, "'bleu'"),
        ({"watr": "b"}, "watr, but .* water"),
        ("red", "list of 6"),
    ],
)
def test_invalid_colors_raise_an_error_that_names_the_cause(colors, message):
    with pytest.raises(geohsi.GeohsiError, match=message):
        geohsi.plot_map(geohsi.open_labels(CODES, like=CODES, classes=COVER), colors=colors)
