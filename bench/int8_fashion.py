"""Trains a small convolutional network on Fashion-MNIST, and compares FP32 with INT8.

    sudo apt-get install dataset-fashion-mnist
    python bench/int8_fashion.py [--device cuda]

The data is by Zalando Research (MIT licence). Needs torch and onnx.
"""

import argparse
import gzip
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

import tensorkiln as kiln

BATCH = 100


def read(folder: Path, part: str) -> tuple[NDArray[Any], NDArray[Any]]:
    pixels = gzip.decompress((folder / f"{part}-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((folder / f"{part}-labels-idx1-ubyte.gz").read_bytes())
    images = np.frombuffer(pixels, np.uint8, offset=16).reshape(-1, 1, 28, 28)
    return images.astype(np.float32) / 255, np.frombuffer(labels, np.uint8, offset=8)


def layer(channels: int, filters: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(channels, filters, 3, stride, 1, bias=False), nn.BatchNorm2d(filters), nn.ReLU()
    )


class Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.body = layer(channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(x + self.body(x))


def train(images: NDArray[np.float32], labels: NDArray[Any], epochs: int = 2) -> nn.Module:
    torch.manual_seed(0)
    net = nn.Sequential(
        layer(1, 32, 2), layer(32, 32), nn.MaxPool2d(2), layer(32, 64), Residual(64),
        layer(64, 64, 2), nn.Flatten(), nn.Linear(1024, 64), nn.ReLU(), nn.Linear(64, 10),
    )  # fmt: skip
    x, y = torch.tensor(images), torch.tensor(labels).long()
    optimizer = torch.optim.AdamW(net.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, epochs * len(x) // BATCH)
    for _ in range(epochs):
        for batch in torch.randperm(len(x)).split(BATCH):
            optimizer.zero_grad()
            nn.functional.cross_entropy(net(x[batch]), y[batch]).backward()
            optimizer.step()
            schedule.step()
    return net.eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--device", default="cpu")
    parser.add_argument(
        "--model",
        type=Path,
        default=Path(tempfile.gettempdir(), "fashion.onnx"),
        help="trained if it does not exist",
    )
    arguments = parser.parse_args()
    images, labels = read(arguments.data, "train")
    if not arguments.model.exists():
        example = (torch.tensor(images[:BATCH]),)
        torch.onnx.export(
            train(images, labels),
            example,
            arguments.model,
            input_names=["x"],
            output_names=["y"],
            dynamo=False,
        )

    tests, answers = read(arguments.data, "t10k")
    samples = np.split(images[:500], 500 // BATCH)
    for method in (None, "mse", "entropy", "minmax", "percentile"):
        options: dict[str, Any] = {"precision": "int8", "calibration": samples} if method else {}
        engine = kiln.build(
            arguments.model, device=arguments.device, calibration_method=method, **options
        )
        scores = [engine.run({"x": x})["y"] for x in np.split(tests, len(tests) // BATCH)]
        top1 = np.mean(np.concatenate(scores).argmax(1) == answers)
        rows = engine.profile({"x": tests[:BATCH]})
        share = sum(r.flops for r in rows if "int8" in r.precision) / sum(r.flops for r in rows)
        print(
            f"{f'int8, {method}' if method else 'fp32':18} top-1 {top1:.2%},",
            f"{share:.0%} of the work in INT8",
            flush=True,
        )


if __name__ == "__main__":
    main()
