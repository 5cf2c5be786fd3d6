"""Where there is no right answer to compare with: ONNX gives none, or ONNX Runtime's is wrong."""

import numpy as np
from onnx import helper


class UnspecifiedError(Exception):
    """There is no right answer, so the node or the graph is not used."""


def demand(condition, reason="the operands do not suit"):
    if not condition:
        raise UnspecifiedError(reason)


def words(text):
    return frozenset(text.split())


MOVES = words("""
    CenterCropPad Compress Concat ConcatFromSequence DepthToSpace Dropout Expand Flatten Gather
    GatherElements GatherND Identity Optional OptionalGetElement OptionalHasElement Pad Reshape
    ReverseSequence SequenceAt SequenceConstruct SequenceErase SequenceInsert SequenceLength Shape
    Size Slice SpaceToDepth Split SplitToSequence Squeeze TensorScatter Tile Transpose Trilu
    Unsqueeze Where Crop DynamicSlice""")

# ONNX does not say what a maximum, a sort or a conversion to integers makes of NaN.
TAKES_NAN = MOVES | words("""
    Abs Add Ceil Div Equal Floor Greater IsInf IsNaN Less Mul Neg Reciprocal Sqrt Sub""")

LARGEST = {"float16": 1e3, "float32": 1e6, "float64": 1e6, "int32": 2**15, "int64": 2**15}


def is_tame(array):
    """Finite, and so small that a product of two cannot overflow."""
    limit = LARGEST.get(array.dtype.name)
    return not limit or not array.size or bool(np.abs(array).max() <= limit)


def attribute(node, name, default=None):
    found = [helper.get_attribute_value(each) for each in node.attribute if each.name == name]
    return found[0] if found else default


def _cast(node, x, like=None):
    to = helper.tensor_dtype_to_np_dtype(attribute(node, "to")) if like is None else like.dtype
    if x.dtype.kind == "f" and to.kind in "iu" and x.size:
        limits = np.iinfo(to)
        demand(limits.min <= x.min() and x.max() <= limits.max, "a float is out of range")


def _divide(node, a, b):
    demand(b.dtype.kind == "f" or b.all(), "an integer is divided by zero")


def _mean(node, x, *_):
    demand(x.size, "ONNX leaves the mean of nothing undefined")


def _loss(node, scores, labels, *_):
    if attribute(node, "reduction", b"mean") == b"mean":
        _mean(node, labels[labels != attribute(node, "ignore_index")])


def _slice(node, x, starts=None, ends=None, axes=None, steps=None):
    backwards_to_the_end = steps is not None and ((steps < 0) & (ends >= 2**31 - 1)).any()
    demand(not backwards_to_the_end, "ONNX Runtime takes the largest end for the least")


def _affine_grid(node, theta, sizes):
    has_corners = not attribute(node, "align_corners") or sizes[2:].min() > 1
    demand(has_corners, "ONNX, ONNX Runtime and PyTorch each put a lone corner elsewhere")


def _instance_norm(node, x, *_):
    demand(x.size and x[0, 0].size > 1, "ONNX Runtime crashes on no pixels, and cancels on one")


def _not_empty(node, *operands):
    demand(all(x.size for x in operands), "ONNX Runtime can crash on an empty operand")


def _not_in_double(node, x, *_):
    demand(x.dtype != np.float64, "ONNX Runtime computes part of this operator in FP32")


RULES = {
    "AffineGrid": _affine_grid,
    "Attention": _not_in_double,
    "Cast": _cast,
    "CastLike": _cast,
    "DFT": _not_in_double,
    "Div": _divide,
    "Einsum": _not_empty,
    "FastGelu": _not_in_double,
    "Gelu": _not_in_double,
    "GroupNormalization": _not_in_double,
    "HardSwish": _not_in_double,
    "InstanceNormalization": _instance_norm,
    "Mod": _divide,
    "NegativeLogLikelihoodLoss": _loss,
    "ReduceMean": _mean,
    "STFT": _not_in_double,
    "Shrink": _not_in_double,
    "Slice": _slice,
    "SoftmaxCrossEntropyLoss": _loss,
}


def demand_specified(node, arguments):
    operator = node.op_type
    if operator not in MOVES:
        for x in arguments:
            if isinstance(x, np.ndarray) and not (operator in TAKES_NAN and x.dtype.kind == "f"):
                demand(is_tame(x), "an operand is NaN, infinite or near to overflow")
    if operator in RULES:
        RULES[operator](node, *arguments)


# From tame operands, these give NaN or the least float only for the reason given.
WILD_RESULTS = {
    "MaxPool": "a window holds nothing but padding",
    "MeanVarianceNormalization": "ONNX Runtime's variance of equal numbers can be negative",
}


def demand_specified_results(node, results):
    if node.op_type in WILD_RESULTS:
        demand(is_tame(results[0]), WILD_RESULTS[node.op_type])
