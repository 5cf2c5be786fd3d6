"""Other people's programs for TensorRT, unmodified."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onnx
import pytest

from graphs import Graph

HERE = Path(__file__).parent
EXAMPLES = HERE.parents[1] / "examples"


def run_with_kiln(*arguments, cwd, **environment):
    line = [sys.executable, "-m", "tensorkiln.trt", *map(str, arguments)]
    result = subprocess.run(
        line, cwd=cwd, env=os.environ | environment, capture_output=True, text=True
    )
    assert result.returncode == 0, (result.stdout + result.stderr)[-5000:]
    return result.stdout


@pytest.mark.parametrize("is_dynamic", [False, True], ids=["static", "dynamic"])
def test_polygraphy(device, is_dynamic, tmp_path):
    pytest.importorskip("polygraphy")
    model, environment = onnx.load(EXAMPLES / "digits/digits.onnx"), {}
    if not is_dynamic:
        for port in (*model.graph.input, *model.graph.output):
            port.type.tensor_type.shape.dim[0].dim_value = 2
    onnx.save(model, tmp_path / "model.onnx")
    if device == "cpu":
        subprocess.run(
            ["cc", "-shared", "-fPIC", HERE / "host_cudart.c", "-o", tmp_path / "libcudart.so"],
            check=True,
        )
        environment = {"CUDA_VISIBLE_DEVICES": "", "LD_LIBRARY_PATH": str(tmp_path)}
    batches = {
        "--trt-min-shapes": 1,
        "--trt-opt-shapes": 4,
        "--trt-max-shapes": 8,
        "--input-shapes": 3,
    }
    shapes = [f"{flag}=image:[{size},1,8,8]" for flag, size in batches.items() if is_dynamic]
    main = "from polygraphy.tools import main; exit(main())"
    log = run_with_kiln(
        "-c", main, "run", "model.onnx", "--trt", "--onnxrt", *shapes, cwd=tmp_path, **environment
    )
    assert "PASSED | Runtime" in log


@pytest.mark.gpu
def test_a_program_with_its_own_context(tmp_path):
    g = Graph()
    onnx.save(g.model(y=g.Add(g.input("x", [8]), 1.0)), tmp_path / "model.onnx")
    log = run_with_kiln(HERE / "own_context.py", "model.onnx", cwd=tmp_path)
    assert "cuda:0" in log
    assert json.loads(log.splitlines()[-1]) == [1, 2, 3, 4, 5, 6, 7, 8]


@pytest.mark.gpu
def test_ultralytics(tmp_path):
    pytest.importorskip("ultralytics")
    offline = {
        "YOLO_OFFLINE": "true",
        "YOLO_AUTOINSTALL": "false",
        "YOLO_CONFIG_DIR": str(tmp_path),
    }
    trained = Path(os.environ.get("KILN_TEST_YOLO", tmp_path))
    if not (trained / "shapes.pt").exists():
        run_with_kiln(EXAMPLES / "yolo/train_shapes.py", trained, cwd=tmp_path, **offline)
    exports = {
        "half": ({"half": True}, ["128x128"], 0.95),
        "dynamic": ({"half": True, "dynamic": True, "batch": 2}, ["192x128", "128x256"], 0.95),
        "int8": (
            {"int8": True, "batch": 1, "data": str(trained.resolve() / "shapes.yaml")},
            ["128x128"],
            0.85,
        ),
    }

    def export(name):
        options, sizes, _ = exports[name]
        (tmp_path / name).mkdir()
        arguments = HERE / "export_yolo.py", trained.resolve(), json.dumps(options), *sizes
        return json.loads(
            run_with_kiln(*arguments, cwd=tmp_path / name, **offline).splitlines()[-1]
        )

    with ThreadPoolExecutor() as pool:
        for name, results in zip(exports, pool.map(export, exports), strict=True):
            for size, overlaps in results.items():
                matches = sum(overlap >= exports[name][2] for overlap in overlaps)
                print(f"{name} at {size}: {matches} of {len(overlaps)} detections match")
                assert matches >= max(20, 0.9 * len(overlaps)), (name, size, sorted(overlaps))
