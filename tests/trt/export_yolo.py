"""Has Ultralytics export an engine and predict with it:  FOLDER OPTIONS_AS_JSON WIDTHxHEIGHT...

The last line printed gives, for each of PyTorch's confident detections, the best overlap with one
of the engine's in the same class.
"""

import json
import random
import runpy
import shutil
import sys
from pathlib import Path

from ultralytics import YOLO
from ultralytics.utils.metrics import box_iou

draw = runpy.run_path(str(Path(__file__).parents[2] / "examples/yolo/train_shapes.py"))["draw"]
folder, options = Path(sys.argv[1]), json.loads(sys.argv[2])
weights = shutil.copy(folder / "shapes.pt", ".")
exported = YOLO(weights).export(format="engine", simplify=False, device=0, **options)
reference, engine = YOLO(weights), YOLO(exported, task="detect")

random.seed(1)
overlaps = {}
for size in sys.argv[3:]:
    width, height = map(int, size.split("x"))
    for _ in range(12):
        image, settings = draw(width, height)[0], {"imgsz": (height, width), "verbose": False}
        wanted = reference(image, conf=0.5, **settings)[0].boxes
        found = engine(image, conf=0.25, **settings)[0].boxes
        table = box_iou(wanted.xyxy, found.xyxy) * (wanted.cls[:, None] == found.cls)
        overlaps.setdefault(size, []).extend(max(row, default=0) for row in table.tolist())
print(json.dumps(overlaps))
