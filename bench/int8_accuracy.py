"""INT8 error of pretrained networks beside ONNX Runtime's static quantiser, and the guard's work.

    python bench/int8_accuracy.py resnet50|resnet50-apart|minilm [--guard] [--device cuda]

Errors are relative L2 against FP32 on inputs that calibration did not see: other crops of the same
photographs, or for resnet50-apart, of other photographs. Needs timm, torch, scikit-image,
transformers and onnxruntime, and downloads the networks.
"""

import argparse
import bisect
import re
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray
from onnxruntime import quantization

import tensorkiln as kiln

Samples = list[dict[str, NDArray[Any]]]
PHOTOGRAPHS = ("astronaut", "chelsea", "coffee", "rocket", "immunohistochemistry", "retina")


def resnet50(folder: Path) -> tuple[Path, Samples, Samples]:
    from PIL import Image
    from skimage import data

    path = folder / "resnet50.onnx"
    if not path.exists():
        import timm
        import torch

        net = timm.create_model("resnet50.a1_in1k", pretrained=True).eval()
        torch.onnx.export(
            net, (torch.zeros(1, 3, 224, 224),), path, input_names=["x"], dynamo=False
        )
    rng, crops = np.random.default_rng(0), []
    for photograph in [getattr(data, name)() for name in PHOTOGRAPHS] * 8:
        side = int(min(photograph.shape[:2]) * rng.uniform(0.5, 1))
        top, left = (rng.integers(size - side + 1) for size in photograph.shape[:2])
        crop = Image.fromarray(photograph[top : top + side, left : left + side]).resize((224, 224))
        pixels = (np.asarray(crop) / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
        crops.append({"x": np.ascontiguousarray(pixels.transpose(2, 0, 1)[None], np.float32)})
    return path, crops[:24], crops[24:]


def resnet50_apart(folder: Path) -> tuple[Path, Samples, Samples]:
    path, first, second = resnet50(folder)
    crops = first + second
    return path, crops[1::2], crops[::2]


def minilm(folder: Path) -> tuple[Path, Samples, Samples]:
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    name, path = "Xenova/all-MiniLM-L6-v2", folder / "minilm.onnx"
    if not path.exists():  # per-channel quantisation needs opset 13
        model = onnx.load(hf_hub_download(name, "onnx/model.onnx"))
        onnx.save(onnx.version_converter.convert_version(model, 14), path)
    tokenizer = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    tokenizer.no_padding()
    prose = " ".join(" ".join(topics.values()).split())
    sentences = sorted(set(re.findall(r"[A-Z][a-z ,]{50,200}\.", prose)))
    samples = []
    for sentence in np.random.default_rng(0).permutation(sentences)[:128]:
        ids = np.array([tokenizer.encode(str(sentence)).ids])
        samples.append(
            {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
        )
    return path, samples[:64], samples[64:]


def outputs(runner: Any, samples: Samples) -> NDArray[Any]:
    if isinstance(runner, kiln.Engine):
        return np.concatenate([next(iter(runner.run(x).values())).ravel() for x in samples])
    session = onnxruntime.InferenceSession(runner, providers=["CPUExecutionProvider"])
    return np.concatenate([session.run(None, x)[0].ravel() for x in samples])


def error(runner: Any, samples: Samples, expected: NDArray[Any]) -> float:
    return float(np.linalg.norm(outputs(runner, samples) - expected) / np.linalg.norm(expected))


def int8_share(engine: kiln.Engine, samples: Samples) -> float:
    rows = [row for row in engine.profile(samples[0]) if re.search("conv|matmul", row.operations)]
    return sum(row.flops for row in rows if "int8" in row.precision) / sum(
        row.flops for row in rows
    )


def quantized_by_onnxruntime(path: Path, samples: Samples, **options: Any) -> Path:
    class Reader:
        remaining = iter(samples)

        def get_next(self) -> Any:
            return next(self.remaining, None)

    result = path.with_suffix(".int8.onnx")
    quantization.quantize_static(path, result, Reader(), **options)
    return result


def compare_guard(
    path: Path, seen: Samples, unseen: Samples, tolerance: float, **options: Any
) -> None:
    expected = outputs(path, seen)
    guarded = kiln.build(path, calibration=seen, tolerance=tolerance, **options)
    layers = [
        node.name
        for node in onnx.load(path).graph.node
        if node.op_type in ("Conv", "Gemm", "MatMul")
    ]

    def raising_first(count: int) -> kiln.Engine:
        return kiln.build(path, layer_precision=dict.fromkeys(layers[:count], "fp32"), **options)

    count = bisect.bisect(
        range(len(layers)),
        False,
        key=lambda n: error(raising_first(n), seen, expected) <= tolerance,
    )
    print(f"tolerance {tolerance:.4f}")
    for name, engine in (("the guard", guarded), ("network order", raising_first(count))):
        print(
            f"{name:16} samples {error(engine, seen, expected):.4f}, "
            f"held out {error(engine, unseen, outputs(path, unseen)):.4f}, "
            f"{int8_share(engine, seen):.0%} of multiply-adds in INT8"
        )


def main() -> None:
    networks = {"resnet50": resnet50, "resnet50-apart": resnet50_apart, "minilm": minilm}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("network", choices=networks)
    parser.add_argument(
        "--guard", action="store_true", help="ask for a third of the default method's error"
    )
    parser.add_argument("--device", default="cpu")
    parser.add_argument(
        "--folder", type=Path, default=Path(tempfile.gettempdir()), help="for exports"
    )
    arguments = parser.parse_args()
    path, seen, unseen = networks[arguments.network](arguments.folder)
    expected = outputs(path, unseen)
    options: dict[str, Any] = {
        "device": arguments.device,
        "precision": "int8",
        "optimization_level": 0,
    }

    if arguments.guard:
        with tempfile.TemporaryDirectory() as folder:
            options["calibration_cache"] = Path(folder, "ranges.cache")
            whole = error(kiln.build(path, calibration=seen, **options), unseen, expected)
            compare_guard(path, seen, unseen, whole / 3, **options)
        return
    for method in ("mse", "entropy", "minmax", "percentile"):
        engine = kiln.build(path, calibration=seen, calibration_method=method, **options)
        print(
            f"Kiln, {method:32} {error(engine, unseen, expected):.4f},",
            f"{int8_share(engine, seen):.0%} of multiply-adds in INT8",
            flush=True,
        )
    products = {"per_channel": True, "op_types_to_quantize": ["Conv", "Gemm", "MatMul"]}
    for name, settings in (
        ("defaults", {}),
        ("per channel", {"per_channel": True}),
        ("per channel, products", products),
    ):
        peer = quantized_by_onnxruntime(path, seen, **settings)
        print(f"ONNX Runtime, {name:24} {error(peer, unseen, expected):.4f}", flush=True)


if __name__ == "__main__":
    main()
