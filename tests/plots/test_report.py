import base64
import json
import re
from xml.etree import ElementTree

import matplotlib.pyplot as plt
import numpy as np
import pytest

import geohsi
from geohsi.cli import main
from geohsi.core.errors import Argument
from geohsi.core.provenance import Provenance
from tests.helpers import make_striped_scene, write_tiff

NAMES = {10: "<script>alert(1)</script>", 40: "道路 & $x^$", 300: 'a "roof"'}


def extract_plots(page):
    matches = re.findall(r'<img alt="([^"]*)" src="data:image/svg\+xml;base64,([^"]*)">', page)
    return {title: ElementTree.fromstring(base64.b64decode(data)) for title, data in matches}


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_report_has_all_sections_and_escapes_class_names(trained, tmp_path):
    plt.close("all")
    scene, labels, model = trained
    labels = geohsi.open_labels(labels, like=scene, classes=NAMES)
    report = geohsi.assess(labels, labels, train=labels, window=11, areas=True)
    inputs = {"map": labels, "uncertainty": labels / 300, "scene": scene, "labels": labels}
    geohsi.write_report(report, tmp_path / "report.html", model=model, title=NAMES[10], **inputs)

    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert all(f"<dd>{text}</dd>" in page for text in report.format_headline().values())
    assert "Area-adjusted" in page
    assert not re.search(r"<script|<link|https?:|url\(", page)
    plots = extract_plots(page)
    assert list(plots) == [
        "Map",
        "Confusion",
        "Uncertainty",
        "Novelty",
        "Scene",
        "Mean spectra",
        "Training",
    ]
    assert set(NAMES.values()) <= set(plots["Map"].itertext())
    assert not plt.get_fignums()


def test_a_largely_novel_scene_is_a_caveat(trained, tmp_path):
    labels = trained[1]
    novelty = 2.0 * (labels == 10)
    geohsi.write_report(geohsi.assess(labels, labels), tmp_path / "report.html", novelty=novelty)
    assert "33% of the scene is unlike" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_a_report_replaces_a_file_only_with_overwrite(trained, tmp_path):
    report, path = geohsi.assess(trained[1], trained[1]), tmp_path / "report.html"
    path.write_text("earlier")
    with pytest.raises(geohsi.GeohsiError, match="overwrite=True"):
        geohsi.write_report(report, path)
    assert path.read_text() == "earlier"
    geohsi.write_report(report, path, overwrite=True)
    assert list(extract_plots(path.read_text(encoding="utf-8"))) == ["Confusion"]


@pytest.mark.filterwarnings("ignore")  # the report lists warnings even if they are filtered
def test_a_report_states_its_provenance_without_directories(tmp_path):
    scene, labels = make_striped_scene(shape=(40, 90))
    (directory := tmp_path / "Ana's secret job").mkdir()
    points = labels[::3, ::3].rename("class").to_series().reset_index()
    points.loc[0, "x"] = 400_000
    points.to_csv(directory / "survey 1.csv", index=False)
    train, test = geohsi.split_labels(
        geohsi.open_labels(directory / "survey 1.csv", like=scene), train=0.5, buffer=2, seed=4
    )
    inputs = {"Imagery": "https://ana:secret@example.com/secret/casi.tif?token=secret/x"}
    report = geohsi.assess(labels.where(labels.x % 4 == 1, 0), test, train=train, window=9)
    geohsi.write_report(report, tmp_path / "a.html", inputs=inputs)

    page = (tmp_path / "a.html").read_text(encoding="utf-8")
    assert not re.search("secret|example|buffer=", page + report.to_json())
    for expected in [
        "<td>casi.tif</td>",
        "Test labels</th><td>survey 1.csv</td>",
        "<li>survey 1.csv: 1 of 420 features lie outside",
        f"over 2 pixels from any training label. With seed 4, {int((train > 0).sum())} labelled",
        "labelled pixels are nodata in the map",
        "inside their 9 x 9 window. Expect less",
    ]:
        assert expected in page
    assert "training labels of a split" not in page
    assert "training labels of a split" in geohsi.assess(labels, train).to_json()


@pytest.mark.parametrize(
    ("warning", "expected"),
    [
        ("C:/My jobs/a b.tif has 1/2 of D:/x/c.tif.", "a b.tif has 1/2 of c.tif."),
        ("Lost: /j/a.tif, //host/j/b.tif (s3://j/c.tif)", "Lost: a.tif, b.tif (c.tif)"),
        (
            "https://h.example.com:80/j/a.tif?k=1 lacks Shrub/Scrub / Hay",
            "a.tif lacks Shrub/Scrub / Hay",
        ),
        (geohsi.GeohsiWarning("Bad. Pass ", Argument("crs"), ". Sad."), "Bad. Sad."),
    ],
)
def test_directories_and_advice_are_removed_from_warnings(warning, expected):
    assert Provenance().with_warnings([warning]).warnings == (expected,)


def test_the_spectra_are_drawn_in_the_colors_of_the_map(tmp_path):
    scene, labels = make_striped_scene()
    cover = geohsi.open_labels(labels, like=scene, colors={"road": "#123456"})
    inputs = {"map": cover, "scene": scene, "labels": labels, "colors": {"water": "#654321"}}
    geohsi.write_report(geohsi.assess(cover, labels), tmp_path / "a.html", **inputs)
    plots = extract_plots((tmp_path / "a.html").read_text(encoding="utf-8"))
    for title in ("Map", "Mean spectra"):
        assert all(rgb in ElementTree.tostring(plots[title]) for rgb in (b"#123456", b"#654321"))


def test_the_command_line_reports_on_values(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    heights = np.random.default_rng(0).integers(0, 30, (40, 50)).astype("f4")
    write_tiff(tmp_path / "chm.tif", heights)
    write_tiff(tmp_path / "predicted.tif", heights + 2)
    assert not main(
        ["assess", "predicted.tif", "--values", "chm.tif", "--html", "a.html", "--json"]
    )
    result = json.loads(capsys.readouterr().out)
    assert (result["rmse"], result["pixels"], result["quantity"]) == (2, 2000, "chm")
    page = (tmp_path / "a.html").read_text(encoding="utf-8")
    assert list(extract_plots(page)) == ["Map", "Predicted and observed"]
    assert "<td>predicted.tif</td>" in page
