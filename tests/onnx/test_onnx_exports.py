"""Networks as PyTorch exports them agree with ONNX Runtime.

Pretrained ones run on the CPU, and seeded ones, which need no download, on CUDA. Exports are kept
in the folder that KILN_TEST_EXPORTS names, if it is set.
"""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import tensorkiln as kiln
from graphs import onnxruntime_outputs, random, relative_error

pytestmark = pytest.mark.slow

SENTENCES = [
    "A kiln.",
    "Clay turns to stone in the heat of the fire, and keeps its shape for good.",
]
ON_EACH_DEVICE = pytest.mark.parametrize(
    ("where", "pretrained"),
    [
        ("cpu", True),
        pytest.param("cuda", False, marks=pytest.mark.gpu),
    ],
)


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(scope="module")
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return Path(os.environ.get("KILN_TEST_EXPORTS") or tmp_path_factory.mktemp("exports"))


@pytest.fixture(scope="module")
def export(torch, folder):
    """Exports `forward(net, *inputs)`; `open_axes` names each input's open axes."""

    def run(name, make_net, forward, inputs, open_axes, dynamo=False):
        class Wrapped(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.net = make_net()

            def forward(self, *tensors):
                return forward(self.net, *tensors)

        path = folder / f"{name}.onnx"
        if not path.exists():
            torch.manual_seed(0)
            axes = tuple(open_axes.get(key, {}) for key in inputs)
            options = {"dynamic_shapes": (axes,)} if dynamo else {"dynamic_axes": open_axes}
            tensors = tuple(map(torch.from_numpy, inputs.values()))
            torch.onnx.export(
                Wrapped().eval(),
                tensors,
                path,
                input_names=list(inputs),
                opset_version=18,
                dynamo=dynamo,
                **options,
            )
        return path

    return run


def load(kind, name, config):
    """The pretrained network, or with a config a seeded one."""
    return lambda: kind(config) if config else kind.from_pretrained(name)


def assert_agrees(path, cases, where, error=1e-4, **options):
    engine = kiln.load(kiln.build(path, device=where, **options).to_bytes(), device=where)
    for inputs in cases:
        outputs = engine.run(inputs)
        for name, expected in onnxruntime_outputs(path, inputs).items():
            assert relative_error(outputs[name], expected) <= error, name


def tokens(batch, length):
    ids = np.random.default_rng(length).integers(1000, 30000, (batch, length))
    return {
        "input_ids": ids,
        "attention_mask": (np.arange(length) < length - np.arange(batch)[:, None]).astype(np.int64),
    }


def test_resnet50_on_a_photograph(export):
    timm, photographs = pytest.importorskip("timm"), pytest.importorskip("skimage.data")
    pixels = (photographs.chelsea()[38:262, 113:337] / 255 - [0.485, 0.456, 0.406]) / [
        0.229,
        0.224,
        0.225,
    ]
    inputs = {"images": pixels.transpose(2, 0, 1)[None].astype(np.float32, order="C")}
    path = export(
        "resnet50",
        lambda: timm.create_model("resnet50.a1_in1k", pretrained=True),
        lambda net, x: net(x),
        inputs,
        {},
    )
    assert_agrees(path, [inputs], "cpu")


def test_minilm_on_sentences_of_different_lengths(transformers):
    name = "Xenova/all-MiniLM-L6-v2"
    path = pytest.importorskip("huggingface_hub").hf_hub_download(name, "onnx/model.onnx")
    tokenize = transformers.AutoTokenizer.from_pretrained(name)
    batches = [SENTENCES[:1], SENTENCES[1:], SENTENCES]
    assert_agrees(
        path, [dict(tokenize(texts, padding=True, return_tensors="np")) for texts in batches], "cpu"
    )


@ON_EACH_DEVICE
@pytest.mark.parametrize("dynamo", [False, True])
def test_distilbert(export, transformers, where, pretrained, dynamo):
    net = load(
        transformers.DistilBertModel,
        "distilbert/distilbert-base-uncased",
        None if pretrained else transformers.DistilBertConfig(),
    )
    axes = {name: {0: "batch", 1: "length"} for name in tokens(2, 9)}
    path = export(
        f"distilbert-{where}-{dynamo}", net, lambda net, *x: net(*x)[0], tokens(2, 9), axes, dynamo
    )
    assert_agrees(path, [tokens(1, 5), tokens(3, 40)], where)


@ON_EACH_DEVICE
def test_gpt2_with_any_past_from_one_plan(export, transformers, where, pretrained):
    names = [f"past_{kind}_{layer}" for layer in range(12) for kind in ("key", "value")]

    def step(net, ids, mask, *past):
        cache = transformers.DynamicCache()
        for layer in range(12):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        logits = net(ids, attention_mask=mask, past_key_values=cache).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))

    def inputs(length, past):
        cache = {name: random(1, 12, past, 64, seed=i) for i, name in enumerate(names)}
        return {
            **tokens(1, length),
            "attention_mask": np.ones((1, past + length), np.int64),
            **cache,
        }

    net = load(
        transformers.GPT2LMHeadModel,
        "openai-community/gpt2",
        None if pretrained else transformers.GPT2Config(),
    )
    axes = {
        "input_ids": {1: "length"},
        "attention_mask": {1: "total"},
        **{name: {2: "past"} for name in names},
    }
    path = export(f"gpt2-{where}", net, step, inputs(3, 5), axes)
    shapes = {name: [(1, 12, past, 64) for past in (0, 32, 64)] for name in names}
    shapes |= {"input_ids": [(1, 1), (1, 1), (1, 16)], "attention_mask": [(1, 1), (1, 33), (1, 80)]}
    assert_agrees(
        path, [inputs(7, 0), inputs(1, 1), inputs(4, 23), inputs(1, 64)], where, shapes=shapes
    )


@ON_EACH_DEVICE
def test_whisper_encoder(export, transformers, where, pretrained):
    net = load(
        transformers.WhisperModel,
        "openai/whisper-tiny",
        None if pretrained else transformers.WhisperConfig(),
    )
    inputs = {"features": random(1, 80, 3000) / 2}
    assert_agrees(
        export(f"whisper-{where}", net, lambda net, x: net.encoder(x)[0], inputs, {}),
        [inputs],
        where,
    )


@ON_EACH_DEVICE
def test_detr(export, transformers, where, pretrained):
    def detect(net, images):
        found = net(images)
        return found.logits, found.pred_boxes

    backbone = transformers.ResNetConfig(out_features=["stage4"])
    net = load(
        transformers.DetrForObjectDetection,
        "facebook/detr-resnet-50",
        None if pretrained else transformers.DetrConfig(backbone_config=backbone),
    )
    cases = [{"images": random(1, 3, 256, 320)}, {"images": random(1, 3, 200, 170)}]
    path = export(f"detr-{where}", net, detect, cases[0], {"images": {2: "height", 3: "width"}})
    assert_agrees(path, cases, where)


def seeded_yolo(torch, name):
    """With batch norms that have statistics, and class scores that tell boxes apart."""
    torch.manual_seed(0)
    yolo = pytest.importorskip("ultralytics").YOLO(f"{name}.yaml")
    for layer in yolo.model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
            torch.nn.init.uniform_(layer.weight, 0.3, 0.7)
            torch.nn.init.normal_(layer.bias, 0.3, 0.1)
    for branch in yolo.model.model[-1].cv3:
        torch.nn.init.normal_(branch[-1].weight, 0, 0.3)
        torch.nn.init.constant_(branch[-1].bias, -5)
    with torch.no_grad():
        yolo.model.train()(torch.randn(4, 3, 256, 256))
    return yolo


@pytest.mark.parametrize(
    "where",
    ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)],
)
@pytest.mark.parametrize(
    ("name", "nms"),
    [("yolo11n-seg", False), ("yolo11n-pose", False), ("yolo11n", True), ("yolo11n-seg", True)],
)
def test_yolo11(torch, folder, tmp_path, monkeypatch, where, name, nms):
    for key, value in {
        "YOLO_OFFLINE": "true",
        "YOLO_AUTOINSTALL": "false",
        "YOLO_CONFIG_DIR": str(tmp_path),
    }.items():
        monkeypatch.setenv(key, value)
    monkeypatch.setenv(
        "CUDA_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES", "0")
    )  # an export may clear it
    monkeypatch.chdir(tmp_path)
    path = folder / f"{name}-{nms}.onnx"
    if not path.exists():
        shutil.move(
            seeded_yolo(torch, name).export(
                format="onnx", imgsz=256, dynamic=True, nms=nms, simplify=False
            ),
            path,
        )
    cases = [{"images": random(1, 3, 256, 256)}, {"images": random(1, 3, 160, 288)}]
    if nms:
        assert onnxruntime_outputs(path, cases[0])["output0"][0, :5, 4].all()
    assert_agrees(path, cases, where)
