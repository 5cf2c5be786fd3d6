import json
import os
import re
import shlex
import shutil
import subprocess

import numpy as np
import onnx
import pytest

import tensorkiln as kiln
from formats.wire import Uff
from graphs import Graph, onnxruntime_outputs, random

QUICK = ["--warmUp=0", "--duration=0"]
RANGE = "--minShapes=input:1x3x8x8 --optShapes=input:4x3x8x8 --maxShapes=input:8x3x16x16"
PROTOTXT = """
input: "data"
input_shape { dim: 10 dim: 3 dim: 8 dim: 8 }
layer {
  name: "fc" type: "InnerProduct" bottom: "data" top: "fc" inner_product_param { num_output: 5 }
}
layer { name: "prob" type: "Softmax" bottom: "fc" top: "prob" }
"""


def convolution(name, shape):
    g = Graph()
    return g.model(output=g.Relu(g.Conv(g.input(name, shape), random(4, 3, 3, 3), name="conv1")))


def embedding():
    g = Graph()
    ids, mask = (g.input(name, ["b", "s"], np.int64) for name in ("input_ids", "attention_mask"))
    return g.model(logits=g.Gather(random(7, 4), g.Mul(ids, mask)))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exec")
    onnx.save(convolution("input", [1, 3, 8, 8]), folder / "model.onnx")
    onnx.save(convolution("input", ["n", 3, "h", "w"]), folder / "dynamic.onnx")
    onnx.save(convolution("Input:0", ["n", 3, 8, 8]), folder / "tf.onnx")
    g = Graph()
    expanded = g.Expand(g.input("x", [1]), g.input("sizes", [2], np.int64))
    onnx.save(g.model(y=expanded), folder / "expand.onnx")
    onnx.save(embedding(), folder / "bert.onnx")
    shapes = {"input": ((1, 3, 8, 8), (2, 3, 8, 8), (8, 3, 8, 8))}
    kiln.build(folder / "dynamic.onnx", device="cpu", shapes=shapes).save(folder / "model.trt")
    (folder / "deploy.prototxt").write_text(PROTOTXT)
    (folder / "calib.cache").write_text(
        "TRT-8601-EntropyCalibration2\ninput: 3c010a14\nconv1_output0: 3e000000\n"
    )
    random(1, 3, 8, 8).tofile(folder / "input.bin")
    return folder


@pytest.fixture
def trtexec(command, files, tmp_path, monkeypatch):
    shutil.copytree(files, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return lambda line, **options: command("exec", *QUICK, *shlex.split(line), **options)


def read_json(path):
    with open(path) as file:
        return json.load(file)


@pytest.mark.parametrize(
    ("line", "dimensions"),
    [
        ("--onnx=model.onnx", "1x4x6x6"),
        ("--onnx=model.onnx --saveEngine=new.engine --fp16", "1x4x6x6"),
        ("--onnx=model.onnx --explicitBatch --workspace=4096 --fp16 --verbose", "1x4x6x6"),
        ("--onnx=model.onnx --memPoolSize=workspace:4096MiB --bf16 --device=0", "1x4x6x6"),
        ("--onnx=model.onnx --best --useCudaGraph --useSpinWait --noDataTransfers", "1x4x6x6"),
        ("--onnx=model.onnx --int8 --calib=calib.cache", "1x4x6x6"),
        ("--onnx=model.onnx --int8 --fp16 --allowGPUFallback --sparsity=enable", "1x4x6x6"),
        ("--onnx=model.onnx --fp16 --sparsity=force", "1x4x6x6"),
        ("--onnx=model.onnx --stronglyTyped --noTF32 --builderOptimizationLevel=5", "1x4x6x6"),
        (
            "--onnx=model.onnx --timingCacheFile=timing.cache --tacticSources=+CUBLAS,-CUDNN",
            "1x4x6x6",
        ),
        (
            "--onnx=model.onnx --fp16 --inputIOFormats=fp16:chw --outputIOFormats=fp16:chw",
            "1x4x6x6",
        ),
        (
            "--onnx=model.onnx --fp16 --precisionConstraints=obey "
            "--layerPrecisions=*:fp16,conv1:fp32 --layerOutputTypes=conv1:fp32",
            "1x4x6x6",
        ),
        (
            "--onnx=model.onnx --dumpProfile --separateProfileRun --dumpLayerInfo --dumpOutput",
            "1x4x6x6",
        ),
        ("--onnx=model.onnx --nvtxMode=verbose --streams=2 --threads --avgRuns=5", "1x4x6x6"),
        ("--onnx=dynamic.onnx --shapes=input:2x3x5x7", "2x4x3x5"),
        ("--onnx=dynamic.onnx --optShapes=input:3x3x4x4", "3x4x2x2"),
        (f"--onnx=dynamic.onnx {RANGE} --fp16", "4x4x6x6"),
        (f"--onnx=dynamic.onnx {RANGE} --shapes=input:8x3x16x9 --infStreams=3", "8x4x14x7"),
        (
            f"--onnx=dynamic.onnx --profile=0 {RANGE} --profile=1 "
            "--optShapes=input:9x3x4x4 --useProfile=1",
            "9x4x2x2",
        ),
        ("--onnx=tf.onnx", "1x4x6x6"),
        ("--onnx=tf.onnx --shapes=\\'Input:0\\':5x3x8x8", "5x4x6x6"),
        ("--onnx=bert.onnx --shapes=input_ids:2x16,attention_mask:2x16", "2x16x4"),
        (
            "--onnx=bert.onnx --minShapes=*:1x1 --optShapes=*:1x8 "
            "--maxShapes=*:4x32 --shapes=*:3x5",
            "3x5x4",
        ),
        ("--loadEngine=model.trt --iterations=20 --percentile=50,99", "1x4x6x6"),
        ("--loadEngine=model.trt --optShapes=input:8x3x8x8 -v", "8x4x6x6"),
        ("--onnx=dynamic.onnx --minShapes=input:1x3x4x4 --maxShapes=input:5x3x4x4", "5x4x2x2"),
        ("--onnx=dynamic.onnx --optShapes=input:2x3x4x4 --maxShapes=input:5x3x4x4", "2x4x2x2"),
        ("--onnx=dynamic.onnx --maxShapes=input:5x3x4x4", "5x4x2x2"),
        ("--onnx=expand.onnx", "1x1"),
        ("--onnx=expand.onnx --shapes=sizes:3x8", "3x8"),
        (
            "--onnx=expand.onnx --minShapes=sizes:1x1 --maxShapes=sizes:4x9 --shapes=sizes:2x5",
            "2x5",
        ),
        ("--onnx=model.onnx --stronglyTyped --fp16 --int8 --refit", "1x4x6x6"),
        ("--onnx=model.onnx --precisionConstraints=obey --layerPrecisions=absent:fp32", "1x4x6x6"),
        ("--onnx=model.onnx --int8 --calib=calib.cache --inputIOFormats=int8:chw4", "1x4x6x6"),
        (f"--onnx=dynamic.onnx {RANGE} --inputIOFormats=fp16:hwc8 --shapes=*:2x3x8x9", "2x4x6x7"),
        ("--onnx=model.onnx --outputIOFormats=int8:chw32", "1x1x6x6x32"),
        ("--loadEngine=model.trt --shapes=input:1x3x8x8 --loadInputs=input:input.bin", "1x4x6x6"),
        ("--deploy=deploy.prototxt --output=prob --batch=4 --fp16", "4x5"),
        ("--deploy=deploy.prototxt --output=fc --maxBatch=8 --batch=2 --int8", "2x5"),
    ],
)
def test_command_lines(trtexec, device, line, dimensions):
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else None
    result = trtexec(f"{line} --exportOutput=out.json", env=environment)
    lines = result.stdout.splitlines()
    assert lines[0].startswith("&&&& RUNNING TensorRT.trtexec [TensorRT v101601] # kiln exec --")
    assert lines[-1] == lines[0].replace("RUNNING", "PASSED")
    assert "TensorKiln" in lines[1]
    assert ("Running on the CPU" in result.stderr) == (device == "cpu")
    assert float(re.search(r"Throughput: (\S+) qps", result.stdout)[1]) > 0
    assert read_json("out.json")[0]["dimensions"] == dimensions


def test_real_caffe_and_uff_models(trtexec, models):
    lenet = models / "caffe-lenet"
    (x,), (expected,) = (np.load(lenet / name).values() for name in ("inputs.npz", "outputs.npz"))
    x[:1].tofile("x.bin")
    files = f"--deploy={lenet}/model.prototxt --model={lenet}/model.caffemodel"
    trtexec(f"{files} --output=prob --noTF32 --loadInputs=data:x.bin --exportOutput=out.json")
    np.testing.assert_allclose(read_json("out.json")[0]["values"], expected[0].ravel(), atol=1e-4)

    policy = models / "uff-ppo-policy"
    name, x = next(iter(np.load(policy / "inputs.npz").items()))
    output, expected = next(iter(np.load(policy / "outputs.npz").items()))
    x[:1].tofile("x.bin")
    flags = f"--uffInput={name},{x.shape[1]},1,1 --output={output} --loadInputs={name}:x.bin"
    trtexec(f"--uff={policy}/model.uff {flags} --noTF32 --exportOutput=out.json")
    np.testing.assert_allclose(read_json("out.json")[0]["values"], expected[0].ravel(), atol=1e-4)


@pytest.mark.parametrize("sizes", ["3,4,5", "4,5,3 --uffNHWC"])
def test_uff_inputs_in_either_order(trtexec, tmp_path, sizes):
    u, x = Uff(), random(2, 4, 5, 3)
    u.Input(name="x", dtype=np.float32, shape=())
    (tmp_path / "m.uff").write_bytes(u.file(u.Activation("x", func="relu", name="y")))
    (x if "NHWC" in sizes else x.transpose(0, 3, 1, 2)).tofile("x.bin")
    trtexec(
        f"--uff=m.uff --uffInput=x,{sizes} --output=y --batch=2 "
        "--loadInputs=x:x.bin --exportOutput=y.json"
    )
    np.testing.assert_array_equal(np.float32(read_json("y.json")[0]["values"]), x.clip(0).ravel())


def test_the_summary_and_the_exports_agree(trtexec):
    exports = " ".join(
        f"--export{name}={name}.json" for name in ("Times", "Output", "Profile", "LayerInfo")
    )
    log = trtexec(
        f"--onnx=model.onnx --noTF32 --iterations=40 --loadInputs=input:input.bin {exports}"
    ).stdout
    summary = re.findall(r"^\[\d\d/\d\d/\d{4}-\d\d:\d\d:\d\d\] \[I\] (.*)", log, re.M)[-9:]
    assert [line.split(":")[0] for line in summary] == [
        "=== Performance summary ===",
        "Throughput",
        "Latency",
        "Enqueue Time",
        "H2D Latency",
        "GPU Compute Time",
        "D2H Latency",
        "Total Host Walltime",
        "Total GPU Compute Time",
    ]
    ms = sorted(run["latencyMs"] for run in read_json("Times.json"))
    assert len(ms) == 40
    assert {
        key: float(value) for key, value in re.findall(r"(\S+) = (\S+) ms", summary[2])
    } == pytest.approx(
        {
            "min": ms[0],
            "max": ms[-1],
            "mean": np.mean(ms),
            "median": np.median(ms),
            "percentile(90%)": ms[35],
            "percentile(95%)": ms[37],
            "percentile(99%)": ms[39],
        },
        rel=1e-4,
    )

    expected = onnxruntime_outputs("model.onnx", {"input": random(1, 3, 8, 8)})["output"]
    np.testing.assert_allclose(read_json("Output.json")[0]["values"], expected.ravel(), atol=1e-5)
    count, *layers = read_json("Profile.json")
    assert sum(layer["percentage"] for layer in layers) == pytest.approx(100, rel=1e-4)
    assert layers[0]["timeMs"] == pytest.approx(layers[0]["averageMs"] * count["count"], rel=1e-4)
    assert read_json("LayerInfo.json") == {
        "Layers": [layer["name"] for layer in layers],
        "Bindings": ["input", "output"],
    }


@pytest.mark.parametrize("flag", ["--skipInference", "--buildOnly"])
def test_a_saved_plan_has_what_the_flags_asked_for(trtexec, flag):
    types = "--inputIOFormats=uint8:chw --outputIOFormats=fp16:chw+hwc8"
    assert (
        "Throughput"
        not in trtexec(f"--onnx=dynamic.onnx {RANGE} {types} --saveEngine=a.plan {flag}").stdout
    )
    engine = kiln.load("a.plan")
    assert (engine.inputs["input"].dtype, engine.outputs["output"].dtype) == (np.uint8, np.float16)
    assert engine.describe()["precision"] == "tf32"
    assert engine.describe()["inputs"][0]["profiles"] == [
        {"min": [1, 3, 8, 8], "opt": [4, 3, 8, 8], "max": [8, 3, 16, 16]}
    ]


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_token_files_of_either_width(trtexec, dtype):
    np.array([6, 2], dtype).tofile("ids.bin")
    np.array([1, 1], dtype).tofile("mask.bin")
    trtexec(
        "--onnx=bert.onnx --shapes=*:1x2 --loadInputs=input_ids:ids.bin,attention_mask:mask.bin "
        "--dumpRawBindingsToFile"
    )
    np.testing.assert_array_equal(
        np.fromfile("logits.output.1.2.4.float32.raw", np.float32), random(7, 4)[[6, 2]].ravel()
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--onnx=model.onnx --fast", "Unknown option: --fast"),
        ("--onnx model.onnx", "--onnx=FILE"),
        ("--onnx=model.onnx --useDLACore=0", "--useDLACore"),
        ("--onnx=model.onnx --sparsity=on", "disable, enable or force"),
        ("--onnx=model.onnx --inputIOFormats=fp16:dla_hwc4", "dla_hwc4"),
        ("--onnx=model.onnx --iterations=many", "many"),
        ("--onnx=model.onnx --weightless", "not support"),
        ("--onnx=model.onnx --calib=calib.cache --outputIOFormats=int8:chw", "no scale"),
        ("--onnx=model.onnx --loadInputs=input:calib.cache", "768"),
        ("--onnx=absent.onnx", "absent.onnx"),
        ("--onnx=dynamic.onnx --shapes=images:1x3x8x8", '"input"'),
        ("--loadEngine=model.trt --shapes=input:9x3x8x8", "8x3x8x8"),
        ("--loadEngine=model.trt --saveEngine=b.trt", "together"),
        ("--onnx=model.onnx --saveEngine=./model.onnx", "overwrite"),
        ("--fp16", "--onnx"),
    ],
)
def test_failures(trtexec, line, message):
    result = trtexec(f"{line} --exportLayerInfo=layers.json", status=1)
    assert message in re.search(r"\[E\] (.*)", result.stderr)[1]
    assert result.stdout.splitlines()[-1].startswith("&&&& FAILED TensorRT.trtexec")
    assert not [name for name in os.listdir() if name.startswith("layers.json")]


def test_a_link_named_trtexec(build_dir, files, tmp_path):
    (tmp_path / "trtexec").symlink_to(build_dir / "kiln")
    log = subprocess.check_output(
        [tmp_path / "trtexec", f"--onnx={files}/model.onnx", *QUICK], text=True
    )
    assert "&&&& PASSED" in log
    assert "--saveEngine=FILE" in subprocess.check_output([tmp_path / "trtexec"], text=True)
