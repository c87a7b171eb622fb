"""Throughput of the networks alone, against a window loop at its best batch size.

It needs only torch.
"""

import argparse
import sys
import time
from pathlib import Path

import torch
from torch import nn

sys.path.insert(0, str(Path(__file__).parents[2] / "geohsi"))  # `networks` imports without the rest
from networks import CNN3D, SITSBERT, LiSTNet, WindowAdapter, build_evaluator, freeze_linear_layers

DATE_COUNT, CLEAR_DATE_COUNT = 180, 100
REPEAT_COUNT = 3


def measure_throughput(pixel_count, function, *inputs):
    """Return the pixels per second of the fastest call, after a warm-up."""
    durations = []
    for _ in range(1 + REPEAT_COUNT):
        start = time.perf_counter()
        function(*inputs).sum().item()  # `item` synchronises with the GPU
        durations.append(time.perf_counter() - start)
    return pixel_count / min(durations[1:])


def measure_baseline(network, batch_sizes, sample_shape):
    """Return the highest throughput among `batch_sizes`, and its batch size."""
    return max(
        (measure_throughput(size, network, torch.randn(size, *sample_shape)), size)
        for size in batch_sizes
    )


def print_row(title, throughput, baseline, batch_size, remark=""):
    ratio = throughput / baseline
    print(f"{title:20}{throughput:12,.0f}{baseline:12,.0f}{batch_size:7}{ratio:7.1f}  {remark}")


def benchmark_window_network(module, side, batch_sizes):
    channel_count, window = sum(module.input_sizes), module.window
    baseline = measure_baseline(module, batch_sizes, (channel_count, window, window))
    tile = torch.randn(channel_count, side + window - 1, side + window - 1)
    evaluate_tile, corner = build_evaluator(module), tile[:, : window + 15, : window + 15]
    expected = module.evaluate_windows(corner)
    for precision in ("float32", "bfloat16"):
        with torch.autocast(tile.device.type, torch.bfloat16, enabled=precision == "bfloat16"):
            error = (evaluate_tile(corner) - expected).abs().max()
            throughput = measure_throughput(side**2, evaluate_tile, tile)
        title = f"{type(module.network).__name__} {precision}"
        print_row(title, throughput, *baseline, f"logits within {error:.0e}")


def benchmark_series_network(batch_sizes):
    layer = nn.TransformerEncoderLayer(128, 8, 256, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 4).eval()
    baseline = measure_baseline(encoder, batch_sizes[:3], (DATE_COUNT, 128))
    bert, batch_size = freeze_linear_layers(SITSBERT().eval()), batch_sizes[0]
    date_indexes = torch.arange(DATE_COUNT).expand(batch_size, -1)
    values = torch.randn(batch_size, DATE_COUNT, 4)
    inputs = values, date_indexes * 2.0, date_indexes < CLEAR_DATE_COUNT, CLEAR_DATE_COUNT
    print_row("SITSBERT float32", measure_throughput(batch_size, bert.encode, *inputs), *baseline)


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--side", type=int, help="the side of LiSTNet's tile, in pixels")
    args = parser.parse_args()
    torch.set_default_device(args.device)
    torch.backends.cudnn.conv.fp32_precision = "ieee"
    if args.device == "cpu":
        side, batch_sizes = args.side or 256, (16, 64, 128)
    else:
        side, batch_sizes = args.side or 1024, (512, 2048, 4096, 8192)
    print(f"{args.device + ', px/s':20}{'geohsi':>12}{'baseline':>12}{'batch':>7}{'ratio':>7}")
    benchmark_window_network(WindowAdapter(LiSTNet(15), 11, (30, 1)).eval(), side, batch_sizes)
    benchmark_window_network(WindowAdapter(CNN3D(16, 38), 19, (38,)).eval(), side // 2, batch_sizes)
    benchmark_series_network(batch_sizes)


if __name__ == "__main__":
    main()
