"""The manual's recipes for a network and a task, each saved as the one file that it describes."""

import importlib
import re
import sys

import numpy as np
import pytest
import xarray as xr
from scipy.ndimage import generic_filter

import geohsi
from geohsi import spectral
from geohsi.networks import registry
from tests.helpers import forbid_compute, make_striped_scene


@pytest.fixture
def recipe_directory(tmp_path, request):
    page = (request.config.rootpath / "docs/extending.md").read_text(encoding="utf-8")
    blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    for name, code in zip(["tiny_cnn.py", "texture.py"], blocks, strict=True):
        (tmp_path / name).write_text(code, encoding="utf-8")
    yield tmp_path
    for module in ("tiny_cnn", "geohsi.spectral.texture"):
        sys.modules.pop(module, None)


def test_a_registered_network_is_trained_saved_and_loaded(recipe_directory, monkeypatch):
    monkeypatch.syspath_prepend(recipe_directory)
    scene, labels = make_striped_scene(lidar=False)
    path = recipe_directory / "model.safetensors"
    with monkeypatch.context() as patch:
        patch.setitem(registry._SPECS, "scene", dict(registry.get_network_specs("scene")))
        importlib.import_module("tiny_cnn")
        model = scene.hsi.fit(labels, network="tiny", epochs=5)
        model.save(path)
        classes = scene.hsi.classify(geohsi.load_model(path)).compute()
    assert model.window == 5
    xr.testing.assert_equal(classes, scene.hsi.classify(model))
    assert geohsi.assess(classes, labels).overall_accuracy > 0.9
    with pytest.raises(geohsi.GeohsiError, match="Import the module that registers it"):
        geohsi.load_model(path)


def test_a_task_is_lazy_and_has_no_seams(recipe_directory, monkeypatch):
    monkeypatch.setattr(spectral, "__path__", [*spectral.__path__, str(recipe_directory)])
    texture = importlib.import_module("geohsi.spectral.texture")
    monkeypatch.setattr(texture, "TILE_SIDE", 8)
    scene, _ = make_striped_scene()
    with forbid_compute():
        actual = texture.compute_texture(scene)
    expected = generic_filter(scene.spectra.mean("band").values, np.std, 3, mode="mirror")
    np.testing.assert_allclose(actual, expected, rtol=1e-3)
    assert actual.rio.crs == scene.rio.crs
