"""Map Indian Pines with a network that was written and trained without geohsi."""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from sklearn.decomposition import PCA
from torch import nn
from torch.nn import functional as F

import geohsi
from geohsi.datasets import open_indian_pines

WINDOW, COMPONENT_COUNT = 15, 20
COMPARED_ROW_COUNT = 10


class Network(nn.Module):
    """Takes (N, 1, components, rows, columns), as most published networks do."""

    def __init__(self, n_classes):
        super().__init__()
        self.conv1 = nn.Conv3d(1, 8, (7, 3, 3))
        self.conv2 = nn.Conv3d(8, 16, (5, 3, 3))
        self.spatial = nn.Conv2d(16 * (COMPONENT_COUNT - 10), 64, 3)
        self.head = nn.Linear(64, n_classes)

    def forward(self, x):
        x = F.relu(self.conv2(F.relu(self.conv1(x))))
        x = F.relu(self.spatial(x.view(x.size(0), -1, *x.shape[3:])))
        return self.head(x.mean(dim=(2, 3)))


def train_without_geohsi(spectra, codes, epochs):
    """Train as a research script does, and return the network and every pixel's window."""
    pixels = spectra.reshape(len(spectra), -1).T.astype(np.float64)
    image = PCA(COMPONENT_COUNT, whiten=True).fit_transform(pixels).reshape(*codes.shape, -1)
    margin = WINDOW // 2
    padded = np.pad(image.astype(np.float32), [(margin, margin), (margin, margin), (0, 0)])
    windows = sliding_window_view(padded, (WINDOW, WINDOW), axis=(0, 1))[:, :, None]
    inputs, classes = torch.tensor(windows[codes > 0]), torch.tensor(codes[codes > 0] - 1).long()
    torch.manual_seed(0)
    network = Network(codes.max())
    optimizer = torch.optim.Adam(network.parameters(), 3e-3)
    for _ in range(epochs):
        for batch in torch.randperm(len(classes)).split(32):
            optimizer.zero_grad()
            F.cross_entropy(network(inputs[batch]), classes[batch]).backward()
            optimizer.step()
    return network.eval(), windows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("output"), help="the output directory")
    parser.add_argument("--epochs", type=int, default=15)
    args = parser.parse_args()

    scene, labels = open_indian_pines()
    train, test = geohsi.split_labels(labels, train=0.1, method="random")
    network, windows = train_without_geohsi(scene.spectra.to_numpy(), train.to_numpy(), args.epochs)

    model = scene.hsi.adopt(network, window=WINDOW, components=COMPONENT_COUNT, classes=labels)
    start = time.perf_counter()
    probabilities = scene.hsi.probabilities(model).compute()
    seconds = time.perf_counter() - start
    cover = geohsi.most_likely(probabilities)
    geohsi.write_geotiff(cover, args.output / "own_network.tif", overwrite=True)
    print(model, geohsi.assess(cover, test, train=train), sep="\n\n", end="\n\n")

    with torch.inference_mode():
        start = time.perf_counter()
        rows = windows[:COMPARED_ROW_COUNT]
        expected = torch.stack([network(torch.tensor(row)).softmax(1) for row in rows]).numpy()
        loop_seconds = (time.perf_counter() - start) * len(windows) / len(rows)
    actual = probabilities[:, :COMPARED_ROW_COUNT].transpose("y", "x", ...).to_numpy()
    max_error = np.abs(actual - expected).max()
    print(f"The map took {seconds:.1f} s. A window loop would take about {loop_seconds:.0f} s.")
    print(f"On {len(rows)} rows, their probabilities differ by up to {max_error:.0e}.")
    print(f"Wrote own_network.tif in {args.output}")


if __name__ == "__main__":
    main()
