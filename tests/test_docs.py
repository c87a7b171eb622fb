"""The manual's code runs without a warning, on simulated files and with training cut short."""

import re
import shlex
from pathlib import Path

import geopandas
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import shapely

import geohsi
from geohsi.cli import main
from geohsi.datasets import simulate_delivery
from tests.helpers import CRS, TRANSFORM, make_striped_scene

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SCENE_PAGES = [
    f"docs/{name}.md"
    for name in ("scenes", "maps", "accuracy", "reports", "values", "own-networks")
]


def write_boxes(path, transform, crs, width, height, **columns):
    """Side by side, one for each value of the column."""
    (values,) = columns.values()
    corners = [
        (*(transform @ (i * width, 0)), *(transform @ ((i + 1) * width, height)))
        for i in range(len(values))
    ]
    geopandas.GeoDataFrame(columns, geometry=shapely.box(*np.transpose(corners)), crs=crs).to_file(
        path
    )


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("geohsi.networks.recipes.Schedule.count_steps", lambda *_: 3)
    scene, labels = make_striped_scene(shape=(72, 60))
    geohsi.write_geotiff(scene.spectra, "casi.tif")
    geohsi.write_geotiff(scene.lidar, "dsm.tif")
    geohsi.write_geotiff(scene.lidar.isel(layer=0, drop=True), "chm.tif")
    for number in range(3):
        plot = scene.spectra.isel(y=slice(24 * number, 24 * number + 8))
        geohsi.write_geotiff(plot, f"plots/{number + 1}.tif")
    write_boxes("fields.gpkg", TRANSFORM, CRS, 20, 72, cover=["water", "road", "roof"])
    points = labels[::12, 5::10].rename("cover").to_series()
    pd.DataFrame(points).to_csv("points.csv")

    simulate_delivery("planet_order", shape=(10, 16), n_days=30)
    cube = geohsi.open_series("planet_order")
    nir = cube.sel(band="nir").mean("time")[::2].stack(point=("y", "x")).compute()
    columns = {"crop": np.where(nir > nir.median(), "maize", "rye"), "harvest": 30 * nir.values}
    plots = shapely.buffer(shapely.points(nir.x.values, nir.y.values), 1)
    geopandas.GeoDataFrame(columns, geometry=plots, crs=cube.rio.crs).to_file("crops.gpkg")
    yield
    plt.close("all")


@pytest.mark.filterwarnings("ignore:About .* is unlike every label")  # three steps leave it unsure
@pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning", "error::FutureWarning")
@pytest.mark.parametrize(
    ("pages", "outputs"),
    [
        (["README.md"], ["cover.tif", "filled.zarr"]),
        (SCENE_PAGES, ["maps", "report.html", "height.tif", "adopted.tif"]),
        (
            ["docs/series.md", "docs/series-classes.md"],
            ["filled.zarr", "ndvi.zarr", "crop_map.tif"],
        ),
    ],
)
def test_the_python_runs(files, pages, outputs, capsys):
    names = {}
    for page in pages:
        text = (ROOT / page).read_text(encoding="utf-8")
        for block in re.findall(r"```python\n(.*?)```", text, re.S):
            exec(compile(block, page, "exec"), names)
    assert all(Path(name).exists() for name in outputs)
    assert not capsys.readouterr().err


def test_the_readmes_commands_run(files, capsys):
    lines = re.findall(r"^geohsi (.*)", PAGES[0].read_text(encoding="utf-8"), re.M)
    assert [main(shlex.split(line)) for line in lines] == [0, 0]
    assert not capsys.readouterr().err


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for file, anchor in re.findall(r"\]\(([\w/.]+)#?([\w-]*)\)", page.read_text(encoding="utf-8")):
        target = (page.parent / file).read_bytes().lower().replace(b"-", b" ")
        assert f"# {anchor.replace('-', ' ')}".encode() in target or not anchor
