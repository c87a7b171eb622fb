import json
import re

import matplotlib.pyplot as plt
import numpy as np
import pytest
from affine import Affine
from sklearn import metrics

import geohsi
from tests.helpers import make_raster


def test_estimates_reproduce_the_example_of_olofsson_et_al_2014():
    counts = np.array([[66, 0, 5, 4], [0, 55, 8, 12], [1, 0, 153, 11], [2, 1, 9, 313]])
    sizes = np.array([200_000, 150_000, 3_200_000, 6_450_000])
    mapped = np.repeat(np.arange(1, 5, dtype="u1"), sizes)
    true = np.zeros_like(mapped)
    for start, row in zip(sizes.cumsum() - sizes, counts, strict=True):
        true[start : start + row.sum()] = np.repeat([1, 2, 3, 4], row)
    transform = Affine(30, 0, 470_000, 0, -30, 100_000)
    report = geohsi.assess(
        *(make_raster(a.reshape(4000, -1), transform) for a in (mapped, true)), areas=True
    )

    table = report.to_dataframe()
    np.testing.assert_allclose(table.area, [21_158, 11_686, 285_770, 581_386], atol=1)
    np.testing.assert_allclose(table.area_margin, [6158, 3756, 15_510, 16_282], atol=1)
    np.testing.assert_allclose(table.users_accuracy, [0.88, 0.73, 0.93, 0.96], atol=0.005)
    np.testing.assert_allclose(table.users_margin, [0.07, 0.10, 0.04, 0.02], atol=0.005)
    np.testing.assert_allclose(table.producers_accuracy, [0.75, 0.85, 0.93, 0.96], atol=0.005)
    adjusted = json.loads(report.to_json())["adjusted"]
    assert (round(adjusted["overall_accuracy"], 2), round(adjusted["margin"], 2)) == (0.95, 0.02)
    assert "21,158 ± 6,158" in str(report)


def test_every_figure_of_a_stratified_sample_is_weighted_by_area(tmp_path):
    mapped = np.ones((50, 100), "u1")
    mapped[0] = 2
    reference = np.zeros_like(mapped)
    reference[0], reference[1] = np.repeat([1, 2], [40, 60]), np.repeat([1, 2], [75, 25])
    report = geohsi.assess(make_raster(mapped), make_raster(reference), areas=True)

    pair = reference[:2].ravel(), mapped[:2].ravel()
    weights = {"sample_weight": np.repeat([1, 49], 100)}
    precision, recall, f1, _ = metrics.precision_recall_fscore_support(
        *pair, average=None, **weights
    )
    figures = json.loads(report.to_json())
    assert figures["overall_accuracy"] == pytest.approx(metrics.accuracy_score(*pair, **weights))
    assert figures["average_accuracy"] == pytest.approx(recall.mean())
    assert figures["kappa"] == pytest.approx(metrics.cohen_kappa_score(*pair, **weights))
    for name, expected in {"recall": recall, "precision": precision, "f1": f1}.items():
        assert [row[name] for row in figures["classes"]] == pytest.approx(expected)
    proportions = metrics.confusion_matrix(*pair, normalize="all", **weights)
    np.testing.assert_allclose(figures["confusion"], proportions)
    assert figures["counts"] == metrics.confusion_matrix(*pair).tolist()

    ax = geohsi.plot_confusion(report)
    np.testing.assert_allclose(ax.images[0].get_array().diagonal(), recall)
    assert ax.texts[-1].get_text() == "5%"
    plt.close(ax.figure)
    geohsi.write_report(report, tmp_path / "report.html")
    for text in (str(report), (tmp_path / "report.html").read_text(encoding="utf-8")):
        assert "74.70% ±" in text
        assert "4.7% ±" in text
        assert not re.search(r"67\.5|70\.6", text)  # the unweighted accuracy and recall


def test_an_unsampled_class_widens_the_interval_and_is_not_an_error():
    mapped = np.repeat([[1] * 7 + [2] * 3], 4, axis=0)
    report = geohsi.assess(make_raster(mapped), make_raster(mapped % 2), areas=True)
    expected_margin = 0.3 + 1.96 / 29  # the unsampled area, and one more than 28 test pixels
    assert (report.overall_accuracy, report.adjusted.margin) == pytest.approx((1, expected_margin))
    assert "30.00% of the map in unsampled strata. No test pixel is mapped as 2." in str(report)
