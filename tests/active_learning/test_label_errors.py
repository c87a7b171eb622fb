"""Finding wrong labels."""

import numpy as np
import pytest

import geohsi
from tests.helpers import make_raster, make_seasonal_cube, make_striped_scene

NAMES = {10: "water", 40: "road", 300: "roof", 7: "pool"}


def test_wrong_pixels_come_first_and_untestable_labels_last():
    scene, truth = make_striped_scene(8, lidar=False)
    spectra, codes = scene.spectra.compute(), np.zeros(truth.shape, int)
    codes[::3, ::3] = truth[::3, ::3]
    codes[6, 3], codes[12, 27], spectra[:, 3, 15] = 300, 40, np.nan
    codes[18, 6] = 7
    labels = geohsi.open_labels(make_raster(codes), like=scene, classes=NAMES)
    table = geohsi.find_label_errors(spectra, labels)
    assert len(table) == 70
    suspects = table[table.score > 0.5][["row", "column", "label", "prediction"]]
    assert sorted(suspects.values.tolist()) == [[6, 3, "roof", "water"], [12, 27, "road", "roof"]]
    assert table.score[:-2].is_monotonic_decreasing
    assert table[-2:][["row", "column"]].values.tolist() == [[3, 15], [18, 6]]
    assert table[-2:][["prediction", "score"]].isna().all(axis=None)


def test_a_wrong_polygon_is_found_and_a_sole_polygon_is_not_suspected(monkeypatch):
    monkeypatch.setattr("geohsi.active_learning.label_errors._MAX_BATCH_LABELS", 50)
    scene, _ = make_striped_scene(8, lidar=False)
    codes = np.zeros((21, 30), int)
    for top in (1, 6, 11, 16):
        codes[top : top + 3, 3:6], codes[top : top + 3, 13:16] = 10, 40
    codes[6:9, 3:6], codes[5:9, 23:27] = 40, 300
    table = geohsi.find_label_errors(scene, make_raster(codes), by="polygon")
    assert sorted(table.pixel_count) == [9] * 8 + [16]
    suspects = table[table.score > 0.5][["row", "column", "label", "prediction"]]
    assert suspects.values.tolist() == [[7, 4, 40, 10]]


def test_a_wrong_sample_of_a_table_comes_first():
    table = make_seasonal_cube(12, (4, 10), 30).stack(sample=("y", "x")).reset_index("sample")
    names = np.tile(["spring"] * 5 + ["summer"] * 5, 4)
    names[13] = "summer"
    first = geohsi.find_label_errors(table, names).iloc[0]
    assert (first.row, first.label, first.prediction) == (13, "summer", "spring")
    with pytest.raises(geohsi.GeohsiError, match="A table has no polygons"):
        geohsi.find_label_errors(table, names, by="polygon")


def test_values_are_rejected():
    scene, labels = make_striped_scene(8, lidar=False)
    values = geohsi.open_values(make_raster(labels.values / 7), like=scene)
    with pytest.raises(geohsi.GeohsiError, match="must be classes"):
        geohsi.find_label_errors(scene, values)
