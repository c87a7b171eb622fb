"""`validation-sample`, `assess` and `band-importance`."""

from pathlib import Path

import geopandas
import numpy as np
import pytest

import geohsi
from tests.helpers import write_tiff


def test_a_labelled_validation_sample_is_weighted_by_assess(run, scene_files):
    run("validation-sample truth.tif --count 12 -o sample.gpkg")
    points = geopandas.read_file("sample.gpkg", layer="sample")
    points["label"] = points.stratum.map({10: "water", 40: "road", 300: "roof"})
    geohsi.write_points(points, "sample.gpkg", overwrite=True)
    report = run("assess truth.tif --labels sample.gpkg --json").json
    assert (len(points), report["overall_accuracy"]) == (12, 1)
    assert report["adjusted"]


def test_band_importance_finds_that_only_height_separates_two_classes(run, scene_files):
    line = "band-importance casi.tif --lidar dsm.tif --model model.safetensors --group-count 3"
    options = "--labels fields.gpkg --column cover --plot importance.svg --json"
    inputs = run(f"{line} {options}").json["inputs"]
    assert [row["kind"] for row in inputs.values()] == ["bands", "bands", "bands", "lidar"]
    assert inputs["LiDAR"]["importance"] > 0
    assert "<svg" in Path("importance.svg").read_text(encoding="utf-8")


def test_the_report_has_overlap_areas_and_plots(run, scene_files):
    line = "assess truth.tif --labels truth.tif --train truth.tif --model model.safetensors"
    report = run(f"{line} --areas --html report.html --scene casi.tif --json").json
    assert (report["overall_accuracy"], report["overlap"], report["window"]) == (1, 1, 11)
    assert report["adjusted"]
    page = Path("report.html").read_text(encoding="utf-8")
    assert all(f'alt="{title}"' in page for title in ("Map", "Scene", "Mean spectra"))


def test_json_has_null_for_an_undefined_figure(run, scene_files):
    assert run("assess truth.tif --labels truth.tif --classes water --json").json["kappa"] is None


@pytest.mark.parametrize(
    ("map_codes", "label_codes", "options"),
    [([0, 1, 2, 2], [1, 1, 2, 2], ""), ([0, 0, 1, 2], [0, 1, 1, 2], "--unlabelled none")],
)
def test_zero_is_a_class_of_a_map_without_nodata(run, map_codes, label_codes, options):
    write_tiff(Path("map.tif"), np.uint8([map_codes] * 2))
    write_tiff(Path("reference.tif"), np.uint8([label_codes] * 2))
    report = run(f"assess map.tif --labels reference.tif {options} --json").json
    assert (report["overall_accuracy"], report["unmapped"]) == (0.75, 0)
