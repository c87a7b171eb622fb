"""Write `<version>.zip`: stores and models of the installed geohsi, with their outputs.

Run it at each release that changes a format. The archives are never rewritten.
"""

import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import torch
from sklearn.ensemble import RandomForestClassifier
from torch import nn

import geohsi
from tests.helpers import make_raster, make_seasonal_cube, make_striped_scene


def build_custom_module():
    return nn.Sequential(nn.Conv2d(5, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(4, 3))


def load_archived_model(path):
    network = build_custom_module() if path.stem == "custom" else None
    return geohsi.load_model(path, network=network)


def compute_outputs(directory):
    scene = geohsi.open_scene(directory / "scene.zarr")
    cube = geohsi.open_series(directory / "cube.zarr")
    outputs = {
        "spectra": scene.spectra,
        "lidar": scene.lidar,
        "wavelength": scene.wavelength,
        "x": scene.x,
        "cube": cube,
        "days": cube.time.dt.dayofyear,
        "map": geohsi.open_labels(directory / "map.zarr", like=scene),
    }
    for path in directory.glob("*.safetensors"):
        model = load_archived_model(path)
        accessor = scene.hsi if model.kind == "scene" else cube.sits
        if path.stem == "bert":
            outputs["filled"] = accessor.reconstruct(model, method="bert", same_day=False)
            outputs["embedding"] = accessor.embed(model)
        elif model.quantity:
            outputs[path.stem] = accessor.predict(model)
        else:
            outputs[path.stem] = accessor.probabilities(model)
        if path.stem.startswith("student"):
            outputs[f"{path.stem}_novelty"] = accessor.compute_novelty(model)
    return {name: array.compute() for name, array in outputs.items()}


@torch.no_grad()
def quantize_weights(model):
    """Leave three values in each large matrix, mostly 0, so that the model compresses."""
    for weight in model.network.parameters() if model.estimator is None else ():
        if weight.ndim > 1 and weight.numel() > 100:
            threshold = weight.abs().quantile(0.99)
            weight.copy_(4 * threshold * weight.sign() * (weight.abs() >= threshold))
    return model


def fit_models(scene, labels, cube, cube_labels):
    heights = geohsi.open_values(labels / 100, like=scene)
    return {
        "student": scene.hsi.fit(labels),
        "student_heights": scene.hsi.fit(heights),
        "student_crops": cube.sits.fit(cube_labels),
        "listnet": scene.hsi.fit(labels, network="listnet", epochs=3),
        "discriminant": scene.hsi.fit(labels, network="discriminant"),
        "forest": scene.hsi.fit(labels, network=RandomForestClassifier(3)),
        "custom": scene.hsi.fit(
            labels, network=build_custom_module(), window=3, components=4, epochs=3
        ),
        "bert": cube.sits.pretrain(epochs=30),
        "steps": cube.sits.fit(cube_labels, network="discriminant"),
    }


def write_archive(path, fit_models=fit_models):
    (scene, labels), cube = make_striped_scene(12, (6, 9)), make_seasonal_cube(14, (3, 4), step=40)
    cube_labels = geohsi.open_labels(make_raster(np.tile([1, 1, 2, 2], (3, 1))), like=cube)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        for stem, stored in {"scene": scene, "cube": cube, "map": labels}.items():
            geohsi.write_zarr(stored, directory / f"{stem}.zarr")
        for stem, model in fit_models(scene, labels, cube, cube_labels).items():
            quantize_weights(model).save(directory / f"{stem}.safetensors")
        np.savez(directory / "outputs.npz", **compute_outputs(directory))
        with zipfile.ZipFile(path, "x", zipfile.ZIP_LZMA) as archive:
            for file in sorted(directory.rglob("*")):
                archive.write(file, file.relative_to(directory))


if __name__ == "__main__":
    write_archive(Path(__file__).with_name(f"{sys.argv[1]}.zip"))
