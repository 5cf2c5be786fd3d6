"""Exports zoo cases for the GPU benchmarks: the model, its inputs, and PyTorch's FP32 output.

python bench/gpu_cases.py FOLDER resnet50:1 bert-base:32 bert-base:dynamic bert-base-pruned:32
"""

import multiprocessing
import sys
import warnings
from pathlib import Path

import numpy as np
import torch
import zoo


def export_dynamic_bert(folder: Path) -> None:
    net, inputs = zoo.load("bert-base", 2)
    torch.onnx.export(
        net,
        tuple(inputs.values()),
        folder / "bert-base-dynamic.onnx",
        input_names=list(inputs),
        output_names=["output"],
        dynamic_axes={name: {0: "batch", 1: "length"} for name in [*inputs, "output"]},
        opset_version=18,
        dynamo=False,
    )


def export_pruned(name: str, batch: int, folder: Path) -> tuple[Path, torch.nn.Module, zoo.Inputs]:
    """Keeps the two largest of each four weights along the input channels."""
    net, inputs = zoo.load(name, batch)
    for layer in net.modules():
        is_product = isinstance(layer, torch.nn.Linear | torch.nn.Conv2d)
        if is_product and layer.weight.shape[1] % 4 == 0:
            fours = layer.weight.unflatten(1, (-1, 4))
            fours.scatter_(2, fours.abs().topk(2, dim=2, largest=False).indices, 0)
    path = folder / f"{name}-pruned-b{batch}.onnx"
    names = {"input_names": list(inputs), "output_names": ["output"]}
    torch.onnx.export(net, tuple(inputs.values()), path, opset_version=18, dynamo=False, **names)
    return path, net, inputs


def export(folder: Path, case: str) -> None:
    name, batch = case.split(":")
    torch.set_num_threads(2)
    warnings.simplefilter("ignore")
    if case == "bert-base:dynamic":
        export_dynamic_bert(folder)
        return
    if name.endswith("-pruned"):
        path, net, inputs = export_pruned(name.removesuffix("-pruned"), int(batch), folder)
    else:
        path = zoo.export(name, int(batch), folder)
        net, inputs = zoo.load(name, int(batch))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.backends.cudnn.allow_tf32 = False
    with torch.no_grad():
        reference = net.to(device)(*(tensor.to(device) for tensor in inputs.values()))
    arrays = {key: tensor.numpy() for key, tensor in inputs.items()}
    np.savez(path.with_suffix(".npz"), reference=reference.cpu().numpy(), **arrays)


def main(folder: Path, cases: list[str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with multiprocessing.get_context("fork").Pool(maxtasksperchild=1) as pool:
        pool.starmap(export, [(folder, case) for case in cases], chunksize=1)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
