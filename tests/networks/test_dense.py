import pytest
import torch

from geohsi.networks import CNN3D, SSRN, DenseEvaluator, HybridSN, LiSTNet
from tests.helpers import randomize_parameters


def compute_window_logits(network, tile):
    size = network.window
    windows = tile.unfold(1, size, 1).unfold(2, size, 1).permute(1, 2, 0, 3, 4)
    inputs = windows.flatten(0, 1).tensor_split([network.n_bands], dim=1)
    with torch.inference_mode():
        logits = network(*(part for part in inputs if part.numel()))
    return logits.T.unflatten(1, windows.shape[:2])


def build_random_tile(network, height, width):
    channel_count = network.n_bands + getattr(network, "n_lidar", 0)
    return 3 * torch.randn(channel_count, height + network.window - 1, width + network.window - 1)


@pytest.mark.parametrize(
    ("network_type", "arguments"),
    [(LiSTNet, bands) for bands in [(30, 1), (30, 0), (4, 2), (19, 0), (41, 1)]]
    + [(CNN3D, (bands,)) for bands in (5, 38, 103, 200)]
    + [(HybridSN, (14,)), (SSRN, (3,)), (SSRN, (40,))],
)
def test_dense_equals_windows(network_type, arguments):
    network = randomize_parameters(network_type(6, *arguments))
    dense = DenseEvaluator(network)
    assert dense.dense_fraction > 0.9
    for tile in (build_random_tile(network, 1, 1), build_random_tile(network, 3, 7)):
        expected = compute_window_logits(network, tile)
        torch.testing.assert_close(dense(tile), expected, atol=2e-5, rtol=0)
        torch.testing.assert_close(dense.evaluate_by_map(tile), expected, atol=2e-5, rtol=0)


def test_an_outlier_affects_only_the_windows_that_contain_it():
    network = randomize_parameters(HybridSN(3, 13))
    dense = DenseEvaluator(network)
    tile = build_random_tile(network, 1, 8)
    tile[:, :, -1] = -1e30
    expected = compute_window_logits(network, tile[:, :, :-1])
    torch.testing.assert_close(dense(tile)[:, :, :-1], expected, atol=2e-5, rtol=0)


def test_splitting_a_tile_for_a_small_gpu_keeps_the_logits(monkeypatch):
    network = randomize_parameters(LiSTNet(3, 19))
    dense = DenseEvaluator(network)
    tile = build_random_tile(network, 30, 4)
    expected = dense.evaluate_by_map(tile)
    monkeypatch.setattr("geohsi.networks.dense.evaluator.get_gpu_memory", lambda device: 2**20)
    torch.testing.assert_close(dense.evaluate_by_map(tile), expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("row_length", [2, 5, 10, 1000])
def test_the_logits_do_not_depend_on_the_row_length(row_length):
    network = randomize_parameters(LiSTNet(3, 19))
    tile = build_random_tile(network, 61, 5)
    dense = DenseEvaluator(network)(tile, row_length)
    torch.testing.assert_close(dense, compute_window_logits(network, tile), atol=2e-5, rtol=0)
