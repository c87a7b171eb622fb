"""The GPU path without a GPU: on torch's `meta` device, which has shapes but no values."""

from collections import Counter
from contextlib import contextmanager, nullcontext
from importlib import import_module
from types import SimpleNamespace
from unittest.mock import Mock

import dask
import dask.array as da
import numpy as np
import pytest
import torch
import xarray as xr
from torch import Tensor
from torch.fx.experimental import _config as shapes
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from geohsi.networks import CNN3D, Blend, DenseEvaluator, LiSTNet, WindowAdapter, build_evaluator
from geohsi.runtime import devices, inference
from tests.helpers import make_raster, make_seasonal_cube, make_striped_scene
from tests.networks import research

pytestmark = pytest.mark.filterwarnings("ignore:About .* is unlike every label")

META = torch.device("meta")
COPY_OPERATIONS = {"to", "_to_copy", "copy_"}
READ_OPERATIONS = {"item", "_local_scalar_dense", "is_nonzero", "equal"}


class StrictDeviceMode(TorchDispatchMode):
    """Reject operations that a GPU would reject, and count the others. Every read returns 1."""

    def __init__(self, allows_float64=False):
        super().__init__()
        self.allows_float64 = allows_float64  # which MPS lacks
        self.upload_count = 0
        self.counts = Counter()
        self.unlocked_operations = set()

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        kwargs = kwargs or {}
        inputs = [tensor for tensor in tree_leaves((args, kwargs)) if isinstance(tensor, Tensor)]
        is_on_device = any(tensor.is_meta for tensor in inputs)
        if is_on_device and name in READ_OPERATIONS:
            return 1
        if is_on_device and name not in COPY_OPERATIONS:
            # A GPU accepts scalars and indexes that are on the CPU.
            checked = inputs[:1] if name.rstrip("_") in ("index", "index_put") else inputs
            assert all(tensor.is_meta or not tensor.ndim for tensor in checked), (
                f"{name} mixes devices"
            )
        if is_on_device and name in COPY_OPERATIONS:
            try:
                output = func(*args, **kwargs)
            except NotImplementedError:
                ones = tree_map_only(Tensor, lambda t: torch.ones(t.shape, dtype=t.dtype), args)
                output = func(*ones, **kwargs)
        elif name == "_fused_adamw_":
            output = None
        else:
            output = func(*args, **kwargs)
        outputs = [
            tensor
            for tensor in tree_leaves(output)
            if isinstance(tensor, Tensor) and tensor.is_meta
        ]
        if not self.allows_float64:
            assert all(tensor.dtype != torch.float64 for tensor in outputs), f"{name} gives float64"
        if (
            name in COPY_OPERATIONS
            and outputs
            and any(not tensor.is_meta and tensor.ndim for tensor in inputs)
        ):
            self.upload_count += 1
        if outputs or is_on_device:
            self.counts[name] += 1
            if name not in COPY_OPERATIONS and not inference._ACCELERATOR_LOCK.locked():
                self.unlocked_operations.add(name)
        return output


@pytest.fixture
def on_meta(monkeypatch):
    """A context in which `meta` is the machine's GPU."""
    autocast = torch.autocast
    get_device_module = torch.get_device_module
    monkeypatch.setattr(devices, "_list_devices", lambda: ["meta:0", "cpu:0"])
    monkeypatch.setattr(
        torch, "autocast", lambda _, *args, **kwargs: autocast("cpu", *args, **kwargs)
    )
    monkeypatch.setattr(
        torch,
        "get_device_module",
        lambda kind: get_device_module("cpu" if "meta" in str(kind) else kind),
    )
    adam = import_module("torch.optim.adam")
    monkeypatch.setattr(adam, "_device_dtype_check_for_fused", lambda *_: None)

    # Every operation is checked in Python, and later steps only repeat the first.
    monkeypatch.setattr("geohsi.models.distillation._STEP_COUNT", 2)
    monkeypatch.setattr("geohsi.models.distillation._MIN_STEP_COUNT", 2)

    # The meta device takes CUDA's path, with streams that do nothing.
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: Mock())
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: Mock())
    monkeypatch.setattr(torch.cuda, "stream", Mock(side_effect=nullcontext))
    monkeypatch.setattr(Tensor, "pin_memory", lambda tensor: tensor)

    @contextmanager
    def use_meta_device(allows_float64=False):
        masks = shapes.patch(meta_nonzero_assume_all_nonzero=True)
        with dask.config.set(scheduler="sync"), masks, StrictDeviceMode(allows_float64) as mode:
            yield mode
        assert mode.counts

    return use_meta_device


def fit_and_predict(on_meta, network, **options):
    scene, labels = make_striped_scene(shape=(9, 12), lidar=network == "listnet")
    with on_meta():
        model = scene.hsi.fit(labels[:1], network=network, epochs=1, **options)
    with on_meta() as mode:
        assert scene.hsi.probabilities(model).compute().shape == (3, 9, 12)
    assert not mode.unlocked_operations
    assert torch.cuda.stream.called


@pytest.mark.parametrize("name", ["listnet", "cnn3d", "hybridsn", "ssrn"])
def test_builtin_network_runs_on_the_device(on_meta, name):
    fit_and_predict(on_meta, name)


def test_custom_module_runs_on_the_device(on_meta):
    fit_and_predict(on_meta, research.WindowTransformer(10, 3), components=10)


@pytest.mark.filterwarnings("ignore:The model hardly finds")
@pytest.mark.parametrize("network", ["auto", "discriminant"])
def test_ensemble_runs_on_the_device(on_meta, network):
    scene, labels = make_striped_scene(shape=(9, 12))
    with on_meta(allows_float64=True):
        scene.hsi.fit(labels, network=network)
    model = scene.hsi.fit(labels, network=network, device="cpu")
    with on_meta() as mode:
        assert scene.hsi.classify(model, smooth=3, max_novelty=1).compute().shape == (9, 12)
    assert mode.counts["addmm"]


def test_upload_count_is_independent_of_the_epoch_count(on_meta):
    scene, labels = make_striped_scene(shape=(9, 12))
    upload_counts = []
    for epochs in (1, 3):
        with on_meta() as mode:
            scene.hsi.fit(labels[:1], network="listnet", epochs=epochs)
        upload_counts.append(mode.upload_count)
    assert upload_counts[0] == upload_counts[1] > 0


def test_blend_network_runs_on_the_device(on_meta):
    blend = WindowAdapter(Blend(3, 24, 1, n_channels=20), 31, (24, 1)).to(META).eval()
    with on_meta(allows_float64=True), torch.inference_mode():
        assert build_evaluator(blend)(torch.empty(25, 40, 50, device=META)).shape == (3, 10, 20)


def test_pretrained_series_model_runs_on_the_device(on_meta):
    cube = make_seasonal_cube(n_dates=12, shape=(3, 4))
    with on_meta():
        model = cube.sits.pretrain(epochs=1)
    with on_meta() as mode:
        cube.sits.embed(model).compute()
        cube.sits.reconstruct(model, method="bert").compute()
    assert not mode.unlocked_operations


@pytest.mark.filterwarnings("ignore:The model hardly finds")
@pytest.mark.parametrize("name", ["auto", "bert", "discriminant"])
def test_series_classifier_runs_on_the_device(on_meta, name):
    cube = make_seasonal_cube(n_dates=12, shape=(3, 4))
    labels = make_raster(np.tile([1, 1, 2, 2], (3, 1)))
    with on_meta(allows_float64=name != "bert"):
        model = cube.sits.fit(labels, network=name, epochs=1)
        assert cube.sits.probabilities(model).compute().shape == (2, 3, 4)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda x: x + torch.ones(x.shape), "mixes devices"),
        (lambda x: x.double().float(), "float64"),
    ],
)
def test_strict_device_mode_detects_an_injected_fault(on_meta, monkeypatch, fault, message):
    monkeypatch.setattr("geohsi.networks.layers.RowMax.forward", lambda _, x: fault(x).amax(-1))
    with pytest.raises(AssertionError, match=message):
        fit_and_predict(on_meta, "listnet")


@pytest.mark.parametrize(
    ("network", "max_operation_count"), [(LiSTNet(15), 500), (CNN3D(16), 3000)]
)
def test_operation_count_of_a_large_tile_is_bounded(network, max_operation_count):
    dense = DenseEvaluator(network.to(META).eval())
    tile_side = 1023 + network.window
    tile = torch.empty(
        network.n_bands + getattr(network, "n_lidar", 0), tile_side, tile_side, device=META
    )
    with StrictDeviceMode() as mode:
        assert dense(tile).shape[1:] == (1024, 1024)
    assert mode.counts.total() < max_operation_count


@pytest.mark.parametrize(
    ("gpu_bytes_per_worker", "tile_side"), [([0, 0], 240), ([2**34], 400), ([2**34] * 2, 300)]
)
def test_tile_size_depends_on_the_devices_of_the_workers(
    trained, monkeypatch, gpu_bytes_per_worker, tile_side
):
    scene, _, model = trained
    blank = {
        name: (array.dims, da.zeros((len(array), 1200, 1200), dtype="f4", chunks=256))
        for name, array in scene.items()
    }
    client = SimpleNamespace(
        run=lambda *_, **__: dict(enumerate(gpu_bytes_per_worker)),
        nthreads=lambda: dict.fromkeys(range(len(gpu_bytes_per_worker)), 2),
    )
    monkeypatch.setattr(devices, "get_active_client", lambda: client)
    assert xr.Dataset(blank).hsi.classify(model).chunks[1][0] == tile_side


@pytest.mark.parametrize("message", ["MPS backend out of memory", "Invalid buffer size: 9 GB"])
def test_only_out_of_memory_errors_split_the_tile(message):
    def negate_small_tile(tile):
        if tile.size > 6:
            raise RuntimeError(message)
        return -tile

    tile = np.arange(24).reshape(4, 6)
    np.testing.assert_array_equal(
        inference.run_with_oom_split(negate_small_tile, tile, axis_count=2), -tile
    )
    with pytest.raises(RuntimeError, match="size"):
        inference.run_with_oom_split(lambda part: torch.ones(2) + torch.ones(3), tile, axis_count=2)


def get_tf32_settings():
    """Return torch's TF32 settings, with None for any whose getter raises."""
    backends = torch.backends
    settings = []
    cudnn = backends.cudnn
    matmul = backends.cuda.matmul
    for read in (
        lambda: cudnn.allow_tf32,
        lambda: matmul.allow_tf32,
        torch.get_float32_matmul_precision,
    ):
        try:
            settings.append(read())
        except RuntimeError:
            settings.append(None)
    precision_backends = cudnn.conv, cudnn.rnn, matmul, backends.mkldnn.matmul, cudnn, backends
    return settings + [backend.fp32_precision for backend in precision_backends]


@pytest.mark.parametrize("allowed", [False, True])
@pytest.mark.parametrize(
    "configure",
    [
        nullcontext,
        lambda: torch.set_float32_matmul_precision("medium"),
        lambda: setattr(torch.backends.cudnn, "allow_tf32", False),
        lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
        lambda: setattr(torch.backends.cudnn.conv, "fp32_precision", "ieee"),
        lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
    ],
)
def test_tf32_settings_stay_readable_and_are_restored(configure, allowed):
    defaults = get_tf32_settings()
    with devices.allow_tf32(True):  # restores what `configure` changes
        configure()
        before = get_tf32_settings()
        with devices.allow_tf32(allowed):
            setting = "tf32" if allowed else "ieee"
            assert (
                get_tf32_settings()[:6]
                == [allowed] * 2 + ["high" if allowed else "highest"] + [setting] * 3
            )
        assert get_tf32_settings() == before
    assert get_tf32_settings() == defaults
