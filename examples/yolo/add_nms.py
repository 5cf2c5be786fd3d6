"""Appends NMS to a YOLOv8 or YOLO11 export, and builds it:  add_nms.py MODEL.onnx OUTPUT.plan

The plan gives each image's count, boxes, scores and classes. Needs `pip install onnx-graphsurgeon`.
"""

import sys

import numpy as np
import onnx
import onnx_graphsurgeon as gs  # type: ignore[import-untyped, import-not-found, unused-ignore]

import tensorkiln as kiln

if len(sys.argv) != 3:
    sys.exit(__doc__)
model_path, plan_path = sys.argv[1:]
graph = gs.import_onnx(onnx.load(model_path))

# The head is [batch, 4 + classes, candidates]: a centre, a size, and a score for every class.
(rows,) = graph.layer(
    op="Transpose", inputs=graph.outputs, outputs=["rows"], attrs={"perm": [0, 2, 1]}
)
(boxes,) = graph.layer(op="Slice", inputs=[rows, *np.array([[0], [4], [2]])], outputs=["boxes"])
(scores,) = graph.layer(
    op="Slice", inputs=[rows, *np.array([[4], [1 << 30], [2]])], outputs=["scores"]
)

types = {"count": np.int32, "boxes": np.float32, "scores": np.float32, "classes": np.int32}
graph.outputs = graph.layer(
    op="EfficientNMS_TRT",
    inputs=[boxes, scores],
    outputs=[gs.Variable(name, dtype) for name, dtype in types.items()],
    attrs={
        "box_coding": 1,  # centres and sizes in, corners out
        "background_class": -1,
        "score_threshold": 0.25,
        "iou_threshold": 0.45,
        "max_output_boxes": 100,
    },
)

kiln.build(gs.export_onnx(graph.cleanup().toposort())).save(plan_path)
