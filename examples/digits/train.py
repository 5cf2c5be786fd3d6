"""Trains the demo's network, and writes digits.onnx and ten images that it has not seen.

The data is "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (UCI Machine
Learning Repository, CC BY 4.0), as scikit-learn ships it. This script needs torch and scikit-learn.
"""

from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import nn

HERE = Path(__file__).parent
FULL_INK = 16
HELD_OUT = 297


def train(images: torch.Tensor, labels: torch.Tensor) -> nn.Module:
    network = nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Dropout(0.3),
        nn.Linear(32 * 4 * 4, 10),
    )
    optimizer = torch.optim.AdamW(network.parameters(), 3e-3)
    for _ in range(30):
        for batch in torch.randperm(len(images)).split(50):
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(images[batch]), labels[batch]).backward()
            optimizer.step()
    return network.append(nn.Softmax(1)).eval()


def write_image(path: Path, image: torch.Tensor) -> None:
    rows = (" ".join(f"{round(ink * FULL_INK):2}" for ink in row) for row in image[0].tolist())
    path.write_text(f"P2 8 8 {FULL_INK}\n" + "\n".join(rows) + "\n")


def main() -> None:
    torch.manual_seed(0)
    data = load_digits()
    images = torch.tensor(data.images, dtype=torch.float32)[:, None] / FULL_INK
    labels = torch.tensor(data.target)
    network = train(images[:-HELD_OUT], labels[:-HELD_OUT])

    images, labels = images[-HELD_OUT:], labels[-HELD_OUT:]
    print(f"held-out accuracy: {(network(images).argmax(1) == labels).float().mean():.1%}")
    for digit in range(10):
        write_image(HERE / "images" / f"{digit}.pgm", images[labels == digit][0])
    torch.onnx.export(
        network,
        (images[:1],),
        HERE / "digits.onnx",
        input_names=["image"],
        output_names=["probabilities"],
        dynamic_axes={"image": {0: "batch"}, "probabilities": {0: "batch"}},
        opset_version=17,
        dynamo=False,
    )


if __name__ == "__main__":
    main()
