"""The labelling tutorial and its example run, on a small simulated scene and for one round."""

import re
import runpy
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

from tests.helpers import make_striped_scene

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")


@pytest.fixture(autouse=True)
def use_small_scene(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        "geohsi.datasets.open_indian_pines", lambda: make_striped_scene(8, lidar=False)
    )
    yield
    plt.close("all")


def test_the_tutorial_runs():
    text = (ROOT / "docs/labelling.md").read_text(encoding="utf-8")
    code = "".join(re.findall(r"```python\n(.*?)```", text, re.S))
    names = {}
    exec(code.replace("range(3)", "range(1)"), names)
    assert names["labels"].suggested.sum() == 60
    assert Path("suspects.gpkg").exists()


def test_the_example_runs(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["labelling_loop", "--rounds", "0"])
    runpy.run_path(str(ROOT / "examples/labelling_loop.py"), run_name="__main__")
    assert Path("output/labelling_loop.png").exists()
