import copy

import torch
from torch import nn

from geohsi.networks.optimizers import FusedAdamW


def test_fused_adamw_gives_the_weights_of_torchs():
    actual = nn.Sequential(nn.Conv3d(1, 2, 3), nn.Flatten(), nn.Linear(2, 3))
    actual[0].bias.requires_grad_(False)
    expected, inputs = copy.deepcopy(actual), torch.randn(5, 1, 3, 3, 3)
    for network, optimizer in (
        (actual, FusedAdamW(actual.parameters(), 0.1, weight_decay=0.05)),
        (expected, torch.optim.AdamW(expected.parameters(), 0.1, weight_decay=0.05, fused=True)),
    ):
        for rate in (0.1, 0.03, 0.01):
            optimizer.param_groups[0]["lr"] = rate
            optimizer.zero_grad()
            network(inputs).square().mean().backward()
            optimizer.step()
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)
