"""Stores and model files of every release still open, and give their recorded outputs."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import geohsi
from tests.formats.make import compute_outputs, load_archived_model

ARCHIVES = sorted(Path(__file__).parent.glob("*.zip"))


@pytest.mark.filterwarnings("ignore:About .* is unlike every label")  # the weights are quantised
@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda path: path.stem)
def test_stores_and_models_give_the_same_output(archive, tmp_path):
    shutil.unpack_archive(archive, tmp_path)
    outputs = compute_outputs(tmp_path)
    for name, expected in np.load(tmp_path / "outputs.npz").items():
        np.testing.assert_allclose(outputs[name], expected, atol=1e-4, rtol=0, err_msg=name)
    assert outputs["map"].class_names == ["water", "road", "roof"]
    assert outputs["cube"].rio.crs == "EPSG:32615"

    name = "listnet" if "listnet" in outputs else "blend"
    assert list(outputs[name].label) == [10, 40, 300]
    scene = geohsi.open_scene(tmp_path / "scene.zarr")
    model = geohsi.load_model(tmp_path / f"{name}.safetensors")
    with pytest.raises(geohsi.GeohsiError, match="another scale"):
        scene.assign(spectra=scene.spectra * 10).hsi.classify(model)

    for path in tmp_path.glob("*.safetensors"):  # and again, once saved in the current format
        load_archived_model(path).save(path, overwrite=True)
    for name, resaved in compute_outputs(tmp_path).items():
        np.testing.assert_array_equal(resaved, outputs[name], err_msg=name)
