"""Benchmark jobs on custom torch modules with random weights, which `adopt` wraps."""

import sys
from functools import partial
from pathlib import Path

from inputs import SCENE_FILE

import geohsi

sys.path.append(str(Path(__file__).parents[2]))  # for `tests.networks`

CLASS_COUNT = 16
# The number of principal components of each network's input; None means all bands.
COMPONENT_COUNTS = {"HybridSN": 30, "SSRN": None, "TwoLayerCNN3D": None, "WindowTransformer": 30}


def map_scene(clock, directory, name, output):
    model = _adopt_module(directory, name)
    with clock():
        geohsi.write_geotiff(geohsi.open_scene(directory / SCENE_FILE).hsi.classify(model), output)


def run_window_loop(clock, directory, name):
    """Time only the module's forward passes, at the fastest of three batch sizes."""
    import torch

    model, scene = _adopt_module(directory, name), geohsi.open_scene(directory / SCENE_FILE)
    crop = scene.isel(y=slice(1), x=slice(256))
    dense_probabilities = torch.tensor(crop.hsi.probabilities(model, device="cpu").values[:, 0].T)
    windows = model.features(crop).spectra.hsi.windows(model.window, edge=model.edge)
    windows = torch.tensor(windows.isel(y=0).values).contiguous()

    @torch.inference_mode()
    def run_batch(batch):
        return model.module(batch).softmax(dim=1)

    durations = {}
    for batch in (windows[:16], windows[:64], windows):
        batch_count = scene.sizes["y"] * scene.sizes["x"] / len(batch)
        clock.extrapolate(partial(run_batch, batch), batch_count)
        durations[len(batch)] = clock.seconds
    best_batch_size = min(durations, key=durations.get)
    clock.seconds = durations[best_batch_size]
    error = (run_batch(windows) - dense_probabilities).abs().max()
    return f"in batches of {best_batch_size}, probabilities within {error:.0e}"


def _adopt_module(directory, name):
    import torch

    torch.manual_seed(0)
    scene, component_count = geohsi.open_scene(directory / SCENE_FILE), COMPONENT_COUNTS[name]
    module = _build_module(name, component_count or scene.sizes["band"])
    options = {"window": module.window, "layout": getattr(module, "layout", None)}
    return scene.hsi.adopt(module, components=component_count, classes=CLASS_COUNT, **options)


def _build_module(name, band_count):
    from geohsi import networks

    if hasattr(networks, name):
        # Unlike a built-in network, a subclass is verified on random windows before it is used.
        subclass = type(f"Custom{name}", (getattr(networks, name),), {})
        return subclass(CLASS_COUNT, band_count)

    from tests.networks import research

    if name == "WindowTransformer":
        return research.WindowTransformer(band_count, CLASS_COUNT, width=64)
    return research.TwoLayerCNN3D(band_count, CLASS_COUNT)
