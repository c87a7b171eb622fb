"""The evaluator of a custom module gives the logits that the module gives for each window."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from geohsi.networks import DenseEvaluator, WindowAdapter, build_evaluator, describe_evaluation
from tests.helpers import randomize_parameters
from tests.networks import research

FULLY_DENSE = "All of it runs densely."


class Lambda(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


@pytest.fixture
def force_dense(monkeypatch):
    """Override the cost model, which would run such small networks on windows and skip rules."""
    monkeypatch.setattr("geohsi.networks.dense.compiler._estimate_windowed_cost", lambda _: 10**9)


@torch.inference_mode()
def assert_equals_windows(adapter, *evaluators, scale=1, copy_count=2):
    width = adapter.window
    tile = scale * torch.randn(sum(adapter.input_sizes), width + 1, width + 2)
    for test_tile in (tile, tile[:, :width, :width]):
        windows = test_tile.unfold(1, width, 1).unfold(2, width, 1).permute(1, 2, 0, 3, 4)
        single_logits = [
            adapter(window.repeat(copy_count, 1, 1, 1))[0] for window in windows.flatten(0, 1)
        ]
        expected = torch.stack(single_logits).T.unflatten(1, windows.shape[:2])
        for evaluate in evaluators:
            tolerance = 2e-5 * max(1, float(expected.abs().max()))
            torch.testing.assert_close(evaluate(test_tile), expected, atol=tolerance, rtol=0)


def build_classifier(*layers, window=7):
    network = nn.Sequential(*layers, nn.Flatten(), nn.LazyLinear(3))
    adapter = WindowAdapter(network, window, (4,)).eval()
    adapter(torch.rand(2, 4, window, window))
    return randomize_parameters(adapter)


def build_random_layer(rng, shape):
    """Return a random layer, which may be invalid for inputs of `shape`."""
    ndim, channels, choose = len(shape) - 2, shape[1], rng.choice

    def sample_per_axis(*options):
        return tuple(choose(options) for _ in range(ndim))

    def build_conv(n_out, **options):
        groups = choose([1, 1, *(g for g in (2, channels) if channels % g == n_out % g == 0)])
        module_type = getattr(nn, f"Conv{ndim}d")
        return module_type(
            channels,
            n_out,
            sample_per_axis(1, 2, 3),
            groups=groups,
            bias=choose([True, False]),
            **options,
        )

    def build_pool(name, **options):
        geometry = sample_per_axis(2, 3), sample_per_axis(1, 2), sample_per_axis(0, 1)
        return getattr(nn, f"{name}Pool{ndim}d")(
            *geometry, ceil_mode=choose([True, False]), **options
        )

    axis, order = rng.randrange(1, ndim + 2), [0, *rng.sample(range(1, ndim + 2), ndim + 1)]
    padding = (*sample_per_axis(0, 1), *sample_per_axis(0, 1))
    common_builders = [
        lambda: build_conv(
            choose([2, 4, 6]), stride=sample_per_axis(1, 1, 2), padding=sample_per_axis(0, 1)
        ),
        lambda: build_conv(
            channels, dilation=sample_per_axis(1, 2), padding=choose(["same", "valid"])
        ),
        lambda: Lambda(lambda x, f: x + f(x), build_conv(channels, padding="same")),
        lambda: Lambda(lambda x, f: f(f(x).relu_()).add_(x), build_conv(channels, padding="same")),
        lambda: Lambda(
            lambda x, f: torch.cat([x, f(x)], axis), build_conv(channels, padding="same")
        ),
        lambda: Lambda(lambda x, f: x * f(x).sigmoid(), build_conv(1, padding="same")),
        lambda: getattr(nn, f"BatchNorm{ndim}d")(channels, affine=choose([True, False])),
        lambda: nn.ReLU(choose([True, False])),
    ]
    other_builders = [
        lambda: choose([nn.PReLU(channels), nn.GELU(), nn.SELU(True), nn.ReLU6(), nn.Hardswish()]),
        lambda: choose([nn.LocalResponseNorm(3, 0.5), nn.Softmax(axis), nn.GroupNorm(1, channels)]),
        lambda: choose(
            [nn.Linear(shape[-1], 3), nn.LayerNorm(shape[-1]), nn.Dropout(inplace=True)]
        ),
        lambda: build_pool("Max", dilation=sample_per_axis(1, 1, 2)),
        lambda: build_pool("Avg", count_include_pad=choose([True, False])),
        lambda: getattr(nn, f"Adaptive{choose(['Max', 'Avg'])}Pool{ndim}d")(
            sample_per_axis(1, 3, None)
        ),
        lambda: Lambda(lambda x: torch.cat([x.mean(1, True), x.max(1, True)[0]], 1)),
        lambda: Lambda(lambda x: x - x.amax(axis, keepdim=True)),
        lambda: Lambda(lambda x: torch.where(x > 0, x, 0.1 * x)),
        lambda: Lambda(lambda x: F.normalize(x + 3, dim=axis)),
        lambda: Lambda(lambda x: x.permute(order)),
        lambda: Lambda(lambda x: x.flip(axis).narrow(axis, 1, x.shape[axis] - 1)),
        lambda: Lambda(lambda x: F.pad(x, padding)),
        lambda: Lambda(lambda x: F.pad(x, padding, "reflect")),
        lambda: Lambda(lambda x: torch.stack(x.chunk(2, 1)[::-1], 2).flatten(1, 2)),
        lambda: Lambda(lambda x: x.unsqueeze(1) if ndim < 3 else x.flatten(1, 2)),
        lambda: Lambda(lambda x: x.flatten(2) if ndim > 1 else x.transpose(1, 2)),
    ]
    return choose(choose([common_builders, other_builders]))().eval()


def build_random_network(seed):
    rng, layers = random.Random(seed), []
    torch.manual_seed(seed)
    window = rng.choice([5, 7, 9])
    x = torch.randn(2, 4, window, window)
    if rng.random() < 0.4:
        layers = [nn.Conv2d(4, 12, 1), nn.Unflatten(1, (1, 12))]
        x = nn.Sequential(*layers)(x)
    while len(layers) < 7:
        try:
            layer = build_random_layer(rng, x.shape)
            output = layer(x.clone())
        except (RuntimeError, TypeError, ValueError):
            continue
        if output.numel() and output.isfinite().all():
            layers.append(layer)
            x = output
    return build_classifier(*layers, window=window)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.usefixtures("force_dense")
@pytest.mark.parametrize("seed", range(60))
def test_random_architectures_equal_their_windows(seed):
    adapter = build_random_network(seed)
    dense = DenseEvaluator(adapter)
    assert_equals_windows(adapter, dense, dense.evaluate_by_map)


@pytest.mark.parametrize(
    ("module_type", "first_windowed_operation"),
    [
        (research.SpectralCNN, None),
        (research.SpectralGRU, "gru in gru"),
        (research.TwoLayerCNN3D, None),
        (research.MultiScaleCNN, None),
        (research.FullyConvolutionalCNN, None),
        (research.Autoencoder, None),
        (research.BandsLastDenseNet, None),
        (research.PyramidalResNet, None),
        (research.SharedWeightCNN, None),
        (research.SqueezeExcitationCNN, "mul in forward"),
        (research.WindowTransformer, "add in forward"),
        (research.SliceAssignmentCNN, "copy in forward"),
    ],
)
def test_research_networks_run_densely_up_to_the_expected_operation(
    module_type, first_windowed_operation
):
    adapter = randomize_parameters(module_type().wrap())
    dense = build_evaluator(adapter)
    assert_equals_windows(adapter, dense, dense.evaluate_by_map)
    summary = describe_evaluation(adapter)
    if first_windowed_operation is None:
        assert summary == FULLY_DENSE
    else:
        assert f"on windows from {first_windowed_operation} on" in summary


@pytest.mark.usefixtures("force_dense")
def test_the_summary_names_the_layer_and_the_dense_fraction():
    adapter = build_classifier(nn.Conv2d(4, 8, 3), nn.GroupNorm(2, 8))
    assert describe_evaluation(adapter) == (
        "About 90 % of its arithmetic runs densely, "
        "and the rest on windows from group_norm in 1 on."
    )


def modify_through_view(x):
    doubled = 2 * x
    doubled[:, 0].relu_()
    return doubled + x


def add_negating_hook(layer):
    layer.register_forward_hook(lambda module, inputs, output: -output)
    return layer


@pytest.mark.parametrize(
    ("layer", "expected_summary"),
    [
        (Lambda(modify_through_view), "densely"),
        (Lambda(lambda x: x.masked_fill_(x < 0, 0).unsqueeze_(1).data), "densely"),
        (Lambda(lambda x: (x @ x).min(2)[0] + (x @ x).max(3)[1]), "densely"),
        (add_negating_hook(nn.Conv2d(4, 5, 3)), FULLY_DENSE),
        (Lambda(lambda x: x / 100 if x.max() > 70 else x), "reads tensor values"),
        (Lambda(lambda x: -x if 70 < x.detach().numpy().max() < 190 else x), "reads tensor values"),
        (Lambda(lambda x: x * (len(x[x > 70]) > 0)), "reads tensor values"),
        (Lambda(lambda x: x - x.mean(0) / 2), "affect each other"),
        (Lambda(lambda x: x / x.abs().max()), "affect each other"),
        (nn.BatchNorm2d(4, track_running_stats=False), "affect each other"),
        (
            Lambda(lambda x: torch.stack([window.relu() for window in x])),
            "depend on the batch size",
        ),
    ],
)
def test_unusual_code_gets_an_exact_method(layer, expected_summary):
    adapter = build_classifier(nn.Conv2d(4, 4, 1), layer)
    assert expected_summary in describe_evaluation(adapter)
    for scale in (1, 50):
        assert_equals_windows(adapter, build_evaluator(adapter), scale=scale, copy_count=1)


def test_a_final_softmax_is_inverted():
    network = nn.Sequential(nn.Conv2d(4, 3, 3, padding=1), nn.Softmax(1)).eval()
    adapter, windows = WindowAdapter(network, 5, (4,), softmax=True), torch.randn(2, 4, 5, 5)
    torch.testing.assert_close(adapter(windows).softmax(1), network(windows)[:, :, 2, 2])
    assert_equals_windows(adapter, build_evaluator(adapter))


def test_threads_do_not_share_attributes_set_by_forward():
    barriers = []

    class StatefulModule(nn.Module):
        def forward(self, x):
            self.activations = torch.stack(list(x))
            for barrier in barriers:
                barrier.wait()
            return self.activations

    evaluate, tiles = build_evaluator(build_classifier(StatefulModule())), torch.randn(2, 4, 8, 8)
    expected = [evaluate(tile) for tile in tiles]
    barriers.append(threading.Barrier(2))
    with ThreadPoolExecutor(2) as executor:
        torch.testing.assert_close(list(executor.map(evaluate, tiles)), expected)


def test_a_random_module_is_not_evaluated_densely():
    assert "random numbers" in describe_evaluation(build_classifier(Lambda(F.dropout)))


@pytest.mark.usefixtures("force_dense")
def test_the_probe_detects_a_wrong_rule_that_affects_only_large_values(monkeypatch):
    adapter = build_classifier(nn.Conv2d(4, 4, 3), nn.Threshold(30, 0), nn.MaxPool2d(2))
    monkeypatch.setattr(torch, "maximum", torch.minimum)
    assert "different logits" in describe_evaluation(adapter)
    assert_equals_windows(adapter, build_evaluator(adapter), scale=100)


def test_a_wide_padded_window_takes_a_bounded_number_of_maps():
    layers = (nn.Conv2d(4, 4, 7, padding=3) for _ in range(3))
    adapter = build_classifier(*layers, window=15)
    dense = build_evaluator(adapter)
    assert len(dense.program.maps) < 2000
    assert_equals_windows(adapter, dense)
