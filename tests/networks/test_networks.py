import pytest
import torch

from geohsi.networks import CNN3D, SITSBERT, SSRN, HybridSN, LiSTNet
from tests.helpers import randomize_parameters


@pytest.mark.parametrize(
    ("network", "count"),
    [
        (LiSTNet(15), 1_364_831),
        (CNN3D(16), 381_664),
        (HybridSN(16), 5_122_176),
        (SITSBERT(), 530_756),
    ],
)
def test_the_networks_have_the_expected_parameter_counts(network, count):
    assert sum(parameter.numel() for parameter in network.parameters()) == count


@pytest.mark.parametrize("n_bands", [1, 4, 14])
@pytest.mark.parametrize("network_type", [HybridSN, SSRN])
def test_baselines_accept_few_bands(network_type, n_bands):
    assert network_type(3, n_bands)(
        torch.randn(2, n_bands, network_type.window, network_type.window)
    ).shape == (2, 3)


def test_listnet_without_lidar_has_only_the_spectral_branch():
    network = LiSTNet(4, n_lidar=0)
    assert {name.split(".")[0] for name in network.state_dict()} == {"spectra", "spectral_head"}
    assert network(torch.randn(2, 30, 11, 11)).shape == (2, 4)


def test_listnets_merged_head_equals_its_three_heads():
    network, inputs = (
        randomize_parameters(LiSTNet(4, 19)),
        torch.randn(2, 20, 11, 11).split(19, dim=1),
    )
    merged_logits = network(*inputs)
    network.dropout.train().p = 0
    torch.testing.assert_close(merged_logits, network(*inputs))


def test_sitsbert_is_torchs_post_norm_transformer():
    network = SITSBERT().eval()
    values, day = torch.randn(2, 7, 4), torch.randint(1, 367, (2, 7))
    angles = day[..., None] / 10000 ** (2 * torch.arange(32) / 64)
    day_encoding = torch.empty(2, 7, 64)
    day_encoding[..., 0::2], day_encoding[..., 1::2] = angles.sin(), angles.cos()
    tokens = torch.cat([network.embedding(values), day_encoding], dim=-1)
    for layer in network.layers:
        reference = torch.nn.TransformerEncoderLayer(128, 8, 256, batch_first=True).eval()
        reference.self_attn.in_proj_weight, reference.self_attn.in_proj_bias = (
            layer.project.parameters()
        )
        reference.self_attn.out_proj = layer.mix
        reference.linear1, reference.linear2 = layer.feed_forward[0], layer.feed_forward[3]
        tokens = reference(tokens)
    torch.testing.assert_close(network(values, day), network.output(tokens), atol=1e-4, rtol=0)


def test_unobserved_dates_do_not_affect_the_embedding():
    network = SITSBERT(marker=True).eval()
    values, day = torch.randn(1, 6, 4), torch.arange(1, 7)[None]
    observed = torch.tensor([[True, False, True, True, False, True]])
    expected = network.embed(values[observed][None], day[observed][None])
    values[~observed] = torch.nan
    torch.testing.assert_close(network.embed(values, day, observed), expected)
