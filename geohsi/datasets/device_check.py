"""Checking and timing the whole job on a device, with a simulated scene of Houston's size."""

import copy
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import xarray as xr

from ..io.writers.cog import write_geotiff
from ..models.fit import fit
from ..models.model import Model
from ..models.predict import classify, probabilities
from ..runtime.devices import resolve_device, use_precision
from ..spectral.windows import windows
from .houston import open_houston
from .simulation import simulate_houston

TOLERANCE = 1e-4  # on probabilities

_LISTNET_EPOCHS = 2  # the weights do not affect the time of a map
_COMPARED_COLUMNS = 400  # more than one tile of the CPU
_LOOP_BATCH_SIZE = 1024
_LOOP_SECONDS = 2


@dataclass(frozen=True)
class NetworkCheck:
    """The times of one network in seconds, and the largest difference of its probabilities.

    The plain loop passes batches of windows through the network. Its time is extrapolated to the
    scene, and excludes reading, cutting windows and writing.
    """

    network: str
    fit_seconds: float
    map_seconds: float
    cpu_map_seconds: float
    loop_seconds: float
    difference_from_cpu: float
    difference_from_loop: float


@dataclass(frozen=True)
class DeviceCheck:
    """The result of `check_device`. It prints as a table."""

    device_name: str
    scene_shape: tuple[int, ...]
    networks: tuple[NetworkCheck, ...]

    @property
    def is_consistent(self) -> bool:
        """Whether the device, the CPU and the plain loop give the same probabilities."""
        return all(
            check.difference_from_cpu <= TOLERANCE and check.difference_from_loop <= TOLERANCE
            for check in self.networks
        )

    def __str__(self) -> str:
        rows = {
            "Fit": "{0.fit_seconds:.2f} s",
            "File to map": "{0.map_seconds:.2f} s",
            "File to map on the CPU": "{0.cpu_map_seconds:.2f} s",
            "Plain loop, network alone": "{0.loop_seconds:.2f} s",
            "Difference from the CPU": "{0.difference_from_cpu:.0e}",
            "Difference from the loop": "{0.difference_from_loop:.0e}",
        }
        shape = " x ".join(map(str, self.scene_shape))
        lines = [f"{self.device_name}, on a simulated scene of {shape} with LiDAR", ""]
        for title, template in {"": "{0.network}", **rows}.items():
            cells = "".join(f"{template.format(check):>12}" for check in self.networks)
            lines.append(f"{title:<26}{cells}")
        outcome = "agree within" if self.is_consistent else "DIFFER by over"
        return "\n".join([*lines, "", f"The probabilities {outcome} {TOLERANCE:g}."])


def check_device(
    device: str | None = None, *, shape: tuple[int, int] = (349, 1905), band_count: int = 144
) -> DeviceCheck:
    """Fit and map on a device, and compare times and results with the CPU and a plain loop.

    Parameters
    ----------
    device
        By default, the first available of CUDA, MPS and CPU.
    shape, band_count
        The size of the simulated scene, which is written to a temporary directory.
    """
    resolved = resolve_device(device)
    name = torch.cuda.get_device_name(resolved) if resolved.type == "cuda" else resolved.type
    with tempfile.TemporaryDirectory() as directory:
        simulate_houston(directory, shape=shape, n_bands=band_count)
        checks = (
            _check_network(Path(directory), resolved, "auto", epochs=None),
            _check_network(Path(directory), resolved, "listnet", epochs=_LISTNET_EPOCHS),
        )
    return DeviceCheck(name, (*shape, band_count), checks)


def _check_network(
    directory: Path, device: torch.device, network: str, epochs: int | None
) -> NetworkCheck:
    scene, labels, _ = open_houston(directory)
    start = time.perf_counter()
    model = fit(scene, labels, network=network, epochs=epochs, device=device, progress=False)
    fit_seconds = time.perf_counter() - start

    def write_map(map_device: torch.device) -> None:
        with tempfile.TemporaryDirectory() as output_directory:
            classes = classify(open_houston(directory)[0], model, device=map_device)
            write_geotiff(classes, Path(output_directory, "map.tif"))

    map_seconds = cpu_map_seconds = _time_second_call(lambda: write_map(device))
    if device.type != "cpu":
        cpu_map_seconds = _time_second_call(lambda: write_map(torch.device("cpu")))

    crop = scene.isel(x=slice(_COMPARED_COLUMNS))
    on_device = probabilities(crop, model, device=device).values
    on_cpu = probabilities(crop, model, device="cpu").values
    looped, pixel_seconds = _run_plain_loop(crop, model, device)
    row_count = looped.shape[1]
    return NetworkCheck(
        network,
        fit_seconds,
        map_seconds,
        cpu_map_seconds,
        pixel_seconds * scene.sizes["y"] * scene.sizes["x"],
        float(abs(on_device - on_cpu).max()),
        float(abs(on_device[:, :row_count] - looped).max()),
    )


def _time_second_call(function: Callable[[], object]) -> float:
    """Return the seconds of a call, after another one has loaded libraries and chosen kernels."""
    function()
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def _run_plain_loop(
    scene: xr.Dataset, model: Model, device: torch.device
) -> tuple[np.ndarray, float]:
    """Return the probabilities ``(label, y, x)`` of the first rows, and the seconds per pixel."""
    row_count = min(max(_LOOP_BATCH_SIZE // scene.sizes["x"], 1), scene.sizes["y"])
    features = model.features(scene)
    batch = windows(features, model.window, edge=model.edge).isel(y=slice(row_count))
    inputs = [torch.tensor(array.values).flatten(0, 1) for array in batch.values()]
    network = copy.deepcopy(model.network).to(device)

    @torch.inference_mode()
    def evaluate_batch() -> np.ndarray:
        with use_precision(device, "float32"):
            return network(*(part.to(device) for part in inputs)).softmax(dim=1).cpu().numpy()

    outputs = evaluate_batch()
    start, batch_count = time.perf_counter(), 0
    while (seconds := time.perf_counter() - start) < _LOOP_SECONDS:
        evaluate_batch()
        batch_count += 1
    return outputs.T.reshape(-1, row_count, scene.sizes["x"]), seconds / batch_count / len(outputs)
