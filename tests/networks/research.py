"""Small networks that use the idioms of published research code."""

import torch
from torch import nn
from torch.nn import functional as F

from geohsi.networks import WindowAdapter

CLASS_COUNT = 5


class ResearchNetwork(nn.Module):
    layout = "NCHW"

    def wrap(self):
        """Return a `WindowAdapter` module in eval mode, with the lazy layers built."""
        adapter = WindowAdapter(self, self.window, self.input_sizes, self.layout).eval()
        adapter(torch.zeros(2, sum(self.input_sizes), self.window, self.window))
        return adapter


class SpectralCNN(ResearchNetwork):
    window, input_sizes = 1, (30,)

    def __init__(self):
        super().__init__()
        self.conv, self.pool = nn.Conv1d(1, 6, 4), nn.MaxPool1d(2)
        self.fc = nn.Linear(78, CLASS_COUNT)

    def forward(self, x):
        x = torch.tanh(self.pool(self.conv(x.squeeze(dim=-1).squeeze(dim=-1).unsqueeze(1))))
        return self.fc(x.view(-1, 78))


class SpectralGRU(ResearchNetwork):
    window, input_sizes = 1, (6,)

    def __init__(self):
        super().__init__()
        self.gru, self.bn, self.fc = nn.GRU(1, 4), nn.BatchNorm1d(24), nn.Linear(24, CLASS_COUNT)

    def forward(self, x):
        x = self.gru(x.squeeze().unsqueeze(0).permute(2, 1, 0))[0].permute(1, 2, 0).contiguous()
        return self.fc(self.bn(x.view(x.size(0), -1)).tanh())


class TwoLayerCNN3D(ResearchNetwork):
    window, layout = 5, "N1CHW"

    def __init__(self, n_bands=20, n_classes=CLASS_COUNT):
        super().__init__()
        self.input_sizes, self.flat_size = (n_bands,), 32 * (n_bands - 4)
        self.conv1 = nn.Conv3d(1, 16, (7, 3, 3), padding=(1, 0, 0))
        self.conv2 = nn.Conv3d(16, 32, 3, padding=(1, 0, 0))
        self.fc = nn.Linear(self.flat_size, n_classes)

    def forward(self, x):
        return self.fc(F.relu(self.conv2(F.relu(self.conv1(x)))).view(-1, self.flat_size))


class MultiScaleCNN(ResearchNetwork):
    window, input_sizes, layout = 7, (40,), "N1CHW"

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv3d(1, 16, (5, 3, 3), stride=(3, 1, 1), dilation=(2, 1, 1))
        self.scales = nn.ModuleList(
            nn.Conv3d(16, 16, (k, 1, 1), padding=(k // 2, 0, 0)) for k in (1, 3, 5)
        )
        self.pool, self.fc = nn.MaxPool3d((3, 2, 2), stride=(3, 2, 2)), nn.LazyLinear(CLASS_COUNT)

    def forward(self, x):
        x = F.relu(self.conv(x))
        x = self.pool(F.relu(sum(scale(x) for scale in self.scales)))
        return self.fc(F.dropout(x.view(x.size(0), -1), 0.6, training=self.training))


class FullyConvolutionalCNN(ResearchNetwork):
    window, input_sizes, layout = 7, (12,), "N1CHW"

    def __init__(self):
        super().__init__()
        self.wide = nn.Conv3d(1, 32, (12, 3, 3), padding=(0, 1, 1))
        self.narrow, self.norm = nn.Conv3d(1, 32, (12, 1, 1)), nn.LocalResponseNorm(5, 0.5)
        self.conv, self.out = nn.Conv2d(64, 64, 1), nn.Conv2d(64, CLASS_COUNT, 1)

    def forward(self, x):
        x = F.relu(self.norm(torch.squeeze(torch.cat([self.wide(x), self.narrow(x)], dim=1))))
        return self.out(F.relu(x + self.conv(x)))


class Autoencoder(ResearchNetwork):
    window, input_sizes, layout = 9, (10,), "N1CHW"

    def __init__(self):
        super().__init__()
        self.conv, self.bn = nn.Conv2d(10, 32, 3), nn.BatchNorm2d(32)
        self.encode, self.decode = nn.Linear(288, CLASS_COUNT), nn.Linear(288, 10)

    def forward(self, x):
        x = F.relu(F.max_pool2d(self.bn(self.conv(x.squeeze())), 2)).view(-1, 288)
        return self.encode(x), self.decode(x)


class BandsLastDenseNet(ResearchNetwork):
    """Dense blocks along the band axis, after which the channels are permuted into that axis."""

    window, input_sizes, layout = 7, (25,), "N1HWC"

    def __init__(self):
        super().__init__()
        self.first = nn.Conv3d(1, 8, (1, 1, 7), stride=(1, 1, 2))
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.BatchNorm3d(n), nn.PReLU(n), nn.Conv3d(n, 4, (1, 1, 7), padding="same")
            )
            for n in (8, 12)
        )
        self.reduce, self.spatial = nn.Conv3d(16, 20, (1, 1, 10)), nn.Conv3d(1, 8, (3, 3, 20))
        self.fc = nn.Linear(8, CLASS_COUNT)

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = torch.cat((x, block(x)), dim=1)
        x = self.spatial(self.reduce(x).permute(0, 4, 2, 3, 1))
        return self.fc(F.avg_pool3d(x * torch.tanh(F.softplus(x)), (5, 5, 1)).flatten(1))


class PyramidalResNet(ResearchNetwork):
    window, input_sizes = 9, (8,)

    def __init__(self):
        super().__init__()
        self.first, self.bn = nn.Conv2d(8, 32, 3, bias=False), nn.BatchNorm2d(32)
        self.down, self.fc = nn.Conv2d(32, 48, 4, 2, 1), nn.Linear(48, CLASS_COUNT)

    def forward(self, x):
        x = self.first(x)
        out, shortcut = self.down(self.bn(x).relu_()), F.avg_pool2d(x, 2)
        out += torch.cat((shortcut, torch.zeros(x.size(0), 16, 3, 3)), 1)
        return self.fc(out.mean((2, 3)))


class SharedWeightCNN(ResearchNetwork):
    """A spectral and a LiDAR branch, which share the weights of their second layer."""

    window, input_sizes = 11, (10, 1)

    def __init__(self):
        super().__init__()
        self.spectra, self.lidar, self.shared = (
            nn.Sequential(nn.Conv2d(n, 32, 3, 1, 1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2))
            for n in (10, 1, 32)
        )
        self.fc = nn.LazyLinear(CLASS_COUNT)

    def forward(self, x, lidar):
        branches = [self.shared(self.spectra(x)), self.shared(self.lidar(lidar))]
        features = torch.cat([branch.view(len(branch), -1) for branch in branches], dim=1)
        return F.log_softmax(self.fc(features), dim=1)


class SqueezeExcitationCNN(ResearchNetwork):
    window, input_sizes = 9, (30,)

    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(30, 64, 3), nn.Conv2d(64, 16, 3)
        self.gate, self.fc = nn.Linear(64, 64), nn.LazyLinear(CLASS_COUNT)

    def forward(self, x):
        x = self.conv1(x).relu()
        gate = self.gate(F.adaptive_avg_pool2d(x, 1).view(x.size(0), 64)).sigmoid()
        return self.fc(self.conv2(x * gate.view(-1, 64, 1, 1).expand_as(x)).flatten(1))


class WindowTransformer(ResearchNetwork):
    """A transformer over the pixels of the window, with a class token."""

    window = 7

    def __init__(self, n_bands=10, n_classes=CLASS_COUNT, width=16):
        super().__init__()
        self.input_sizes, self.embed = (n_bands,), nn.Linear(n_bands, width)
        self.token = nn.Parameter(torch.randn(1, 1, width))
        self.positions = nn.Parameter(torch.randn(1, 50, width))
        layer = nn.TransformerEncoderLayer(width, 4, 2 * width, batch_first=True)
        self.encoder, self.head = nn.TransformerEncoder(layer, 2), nn.Linear(width, n_classes)

    def forward(self, x):
        x = self.embed(x.flatten(2).transpose(1, 2))
        x = torch.cat((self.token.expand(x.shape[0], -1, -1), x), dim=1)
        x += self.positions[:, : x.shape[1]]
        return self.head(self.encoder(x)[:, 0])


class SliceAssignmentCNN(ResearchNetwork):
    """Fills a tensor by assigning to its slices."""

    window, input_sizes = 5, (6,)

    def __init__(self):
        super().__init__()
        self.conv, self.fc = nn.Conv2d(6, 32, 3), nn.Linear(27, CLASS_COUNT)

    def forward(self, x):
        x = self.conv(x).flatten(2)
        tokens = torch.zeros(len(x), 32, 27)
        for n in range(3):
            tokens[:, :, 9 * n : 9 * n + 9] = x.roll(n - 1, 1)
        return self.fc(tokens).mean(1)
