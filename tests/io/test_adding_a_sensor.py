"""The manual's recipe for a new sensor, saved as the one file that it describes."""

import re
import sys

import numpy as np
import pandas as pd
import pytest

import geohsi
from geohsi.io import readers, sensor_table, sensors
from tests.helpers import make_raster
from tests.io.products import EXPECTED, IS_CLEAR, NIR, RED, encode_reflectance, write_band

STORED = encode_reflectance(np.array([RED / 2, RED, NIR]))
CLASSES = np.where(IS_CLEAR, 0, 3).astype("u1")


@pytest.fixture
def acme_files(tmp_path, monkeypatch, request):
    """Install the recipe's module for one test, and return a generated image and its mask."""
    page = (request.config.rootpath / "docs/adding-a-sensor.md").read_text(encoding="utf-8")
    (code,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    (tmp_path / "acme.py").write_text(code, encoding="utf-8")
    monkeypatch.setattr(readers, "_READERS", list(readers.list_readers()))
    monkeypatch.setattr(sensor_table, "_SENSORS", list(sensor_table.list_sensors()))
    monkeypatch.setattr(sensors, "__path__", [*sensors.__path__, str(tmp_path)])
    sensors.import_sensor_modules.cache_clear()
    yield (
        write_band(tmp_path / "order/ACME_2024-06-01_image.tif", STORED),
        write_band(tmp_path / "order/ACME_2024-06-01_acme_class.tif", CLASSES),
    )
    sys.modules.pop("geohsi.io.sensors.acme", None)


def test_the_recipe_opens_a_product_as_a_scene_and_as_a_series(acme_files):
    image, _ = acme_files
    scene = geohsi.open_scene(image)
    np.testing.assert_allclose(scene.spectra[1:], EXPECTED, atol=1e-6)
    assert list(scene.wavelength) == [560, 660, 840]
    cube = geohsi.open_series(image.parent, bands=["red", "A3"])
    np.testing.assert_allclose(cube[0], EXPECTED, atol=1e-6)
    assert cube.time == np.datetime64("2024-06-01")


def test_the_recipe_calibrates_and_masks_an_item_and_a_cube(acme_files):
    image, mask = acme_files
    bands = [{"name": name} for name in ("A1", "A2", "A3")]
    item = {
        "properties": {"datetime": "2024-06-01", "platform": "acme-1"},
        "assets": {"image": {"href": str(image), "bands": bands}, "mask": {"href": str(mask)}},
    }
    cube = make_raster(
        np.array([[*STORED, CLASSES]]),
        time=pd.to_datetime(["2024-06-01"]),
        band=["A1", "A2", "A3", "acme_class"],
    )
    for source in (item, cube):
        opened = geohsi.open_series(source, bands=["red", "nir"])
        np.testing.assert_allclose(opened[0], EXPECTED, atol=1e-6)
