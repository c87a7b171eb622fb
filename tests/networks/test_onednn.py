"""torch's private oneDNN operators exist, and agree with its public functions."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from geohsi.networks.onednn import HAS_ONEDNN, PackedConv2d, PackedLinear, freeze_linear_layers


@pytest.fixture(autouse=True, params=["onednn", "public"])
def select_backend(request, monkeypatch):
    if request.param == "public":
        monkeypatch.setattr("geohsi.networks.onednn.HAS_ONEDNN", False)
    elif torch.backends.mkldnn.is_available() and "AVX" in torch.backends.cpu.get_cpu_capability():
        assert HAS_ONEDNN, "This version of torch lacks the private oneDNN operators."
    else:
        pytest.skip("oneDNN is used only on x86 processors with AVX.")


@pytest.mark.parametrize("has_relu", [False, True])
def test_packed_linear_equals_linear(has_relu):
    rows, weight, bias = torch.randn(5, 7), torch.randn(3, 7), torch.randn(3)
    expected = F.linear(rows, weight, bias)
    actual = PackedLinear(weight, bias, has_relu)(rows)
    torch.testing.assert_close(actual, expected.relu() if has_relu else expected)


def test_packed_conv2d_equals_conv2d():
    image = torch.randn(1, 4, 9, 11).contiguous(memory_format=torch.channels_last)
    weight, bias = torch.randn(6, 2, 2, 3), torch.randn(6)
    geometry = {"stride": (1, 2), "padding": (0, 1), "dilation": (2, 1), "groups": 2}
    convolution = PackedConv2d(weight, bias, **geometry, has_relu=True, input_width=11)
    torch.testing.assert_close(convolution(image), F.conv2d(image, weight, bias, **geometry).relu())


@torch.inference_mode()
def test_freezing_keeps_the_output_of_nested_layers():
    network = nn.Sequential(nn.Linear(4, 6), nn.Sequential(nn.Tanh(), nn.Linear(6, 2, bias=False)))
    inputs = torch.randn(3, 5, 4)
    frozen_network = freeze_linear_layers(copy.deepcopy(network))
    assert not any(type(module) is nn.Linear for module in frozen_network.modules())
    torch.testing.assert_close(frozen_network(inputs), network(inputs))
