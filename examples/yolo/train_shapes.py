"""Trains YOLO11n from scratch to find drawn shapes:  train_shapes.py FOLDER

It writes shapes.pt and shapes.onnx, and a small data set (shapes.yaml) of pictures that it has not
seen. It needs ultralytics, and takes seconds on a GPU or minutes on a CPU.
"""

import json
import random
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw
from ultralytics import YOLO
from ultralytics.cfg import get_cfg
from ultralytics.nn.tasks import DetectionModel

NAMES = {0: "box", 1: "disc", 2: "wedge"}
SIZE, CELL = 128, 64
STEPS, BATCH = 400, 16


def draw(width: int, height: int) -> tuple[Image.Image, list[list[float]]]:
    """A picture with a shape in most cells, and their classes, centres and sizes from 0 to 1."""
    image = Image.new("RGB", (width, height), tuple(random.choices(range(80), k=3)))
    pen, labels = ImageDraw.Draw(image), []
    cells = [(x, y) for x in range(0, width, CELL) for y in range(0, height, CELL)]
    for left, top in random.sample(cells, len(cells) * 3 // 4):
        w, h = random.choices(range(28, CELL - 4), k=2)
        x, y = left + random.randrange(CELL - w), top + random.randrange(CELL - h)
        kind, colour = random.randrange(3), tuple(random.choices(range(120, 256), k=3))
        if kind == 2:
            pen.polygon([(x, y + h), (x + w, y + h), (x + w / 2, y)], colour)
        else:
            (pen.ellipse if kind else pen.rectangle)((x, y, x + w, y + h), colour)
        labels.append([kind, (x + w / 2) / width, (y + h / 2) / height, w / width, h / height])
    return image, labels


def make_batch(device: str) -> dict[str, torch.Tensor]:
    images, labels = zip(*(draw(SIZE, SIZE) for _ in range(BATCH)), strict=True)
    rows = torch.tensor([[i, *row] for i, rows in enumerate(labels) for row in rows], device=device)
    pixels = torch.from_numpy(np.stack(images)).to(device).permute(0, 3, 1, 2) / 255
    return {"img": pixels, "batch_idx": rows[:, 0], "cls": rows[:, 1:2], "bboxes": rows[:, 2:]}


def train() -> DetectionModel:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = DetectionModel("yolo11n.yaml", nc=len(NAMES), verbose=False).to(device)
    model.args, model.names = get_cfg(), NAMES
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, STEPS, pct_start=0.1)
    for _ in range(STEPS):
        optimizer.zero_grad()
        model.loss(make_batch(device))[0].sum().backward()
        optimizer.step()
        schedule.step()
    del model.criterion
    return model.cpu()


def write_data_set(folder: Path) -> None:
    for part in ("images", "labels"):
        (folder / part).mkdir(parents=True, exist_ok=True)
    for index in range(32):
        image, labels = draw(SIZE, SIZE)
        image.save(folder / f"images/{index}.png")
        np.savetxt(folder / f"labels/{index}.txt", labels, "%g")
    description = {"train": "images", "val": "images", "names": list(NAMES.values())}
    (folder / "shapes.yaml").write_text(json.dumps(description))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    random.seed(0)
    torch.manual_seed(0)
    output = Path(sys.argv[1])
    write_data_set(output)
    torch.save({"model": train(), "train_args": {"imgsz": SIZE}}, output / "shapes.pt")
    YOLO(output / "shapes.pt").export(format="onnx", simplify=False, opset=17)
