import gc
import os
import sys
import time
from pathlib import Path

import matplotlib
import pytest
import torch

from tests.helpers import make_seasonal_cube, make_striped_scene

matplotlib.use("agg")


@pytest.fixture(scope="session")
def data():
    """The directory of real data, which is not part of the project."""
    if "GEOHSI_DATA" not in os.environ:
        pytest.skip("GEOHSI_DATA is not set")
    return Path(os.environ["GEOHSI_DATA"])


def pytest_collectstart():
    torch.manual_seed(0)  # modules that are a test's parameters draw their weights on import


def pytest_collection_finish():
    gc.freeze()  # otherwise every full collection traverses the libraries' millions of objects


def pytest_runtest_setup(item):
    torch.manual_seed(0)
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no cuda device")


@pytest.fixture(scope="session", autouse=True)
def shorten_distillation():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("geohsi.models.distillation._STEP_COUNT", 100)
        patch.setattr("geohsi.models.distillation._MIN_STEP_COUNT", 100)
        patch.setattr("geohsi.models.distillation._MAX_SYNTHETIC_COUNT", 1000)
        patch.setattr("geohsi.models.ensemble._TREES_PER_FOLD", 4)
        patch.setattr("geohsi.models.trainer.LANDMARK_COUNT", 128)
        yield


@pytest.fixture(params=[pytest.param("cuda", marks=pytest.mark.cuda), "mps"])
def accelerator(request):
    if not torch.get_device_module(request.param).is_available():
        pytest.skip(f"no {request.param} device")
    return request.param


@pytest.fixture
def resource_limits():
    """On Linux, allows the test 4 GB more memory and 30 s more of the CPU, GDAL's included."""
    if sys.platform != "linux":
        yield
        return
    import resource

    size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    caps = {resource.RLIMIT_AS: size + 2**32, resource.RLIMIT_CPU: int(time.process_time()) + 30}
    before = {kind: resource.getrlimit(kind) for kind in caps}
    for kind, cap in caps.items():
        if before[kind][0] == resource.RLIM_INFINITY:
            resource.setrlimit(kind, (cap, before[kind][1]))
    yield
    for kind, limits in before.items():
        resource.setrlimit(kind, limits)


@pytest.fixture(scope="session")
def trained():
    """A scene, its labels, and a LiSTNet trained on them."""
    scene, labels = make_striped_scene()
    return scene, labels, scene.hsi.fit(labels, network="listnet", epochs=2, progress=False)


@pytest.fixture(scope="session")
def pretrained():
    """A cube, and a model pretrained on it."""
    cube = make_seasonal_cube()
    return cube, cube.sits.pretrain(epochs=5, progress=False)
