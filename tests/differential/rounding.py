"""What "no difference beyond rounding" means, with no tolerance chosen for a graph.

A sound implementation of a node gives nearly the right result for nearly the right operands. So the
reference is run again with a few units of noise in the last place of each inexact node's operands
and results (Monte Carlo arithmetic). An element may differ by a small multiple of how far that
moves it. Cancellation and ties thus excuse just the elements that they reach, and comparisons and
movement that no rounding reaches must be exact.
"""

import numpy as np
from oracle import Interpreter, RefusedError
from unspecified import MOVES, UnspecifiedError, demand, words

NOISE = {"float16": 2, "float32": 8, "float64": 8}  # in units of the type's epsilon
MARGIN = 4
TRIALS = 64  # noise breaks a tie each way half the time, so this many miss none

EXACT = MOVES | words("""
    Abs ArgMax ArgMin BitCast Ceil Clip Constant ConstantOfShape Equal EyeLike Floor
    GlobalMaxPool Greater GreaterOrEqual Hardmax IsInf IsNaN Less LessOrEqual Max MaxPool
    MaxRoiPool MaxUnpool Min Neg NonZero OneHot Range ReduceMax ReduceMin Relu Round Scatter
    Sign ThresholdedRelu TopK Unique""")

# Exact on numbers of few bits, so that ties among those are judged.
ARITHMETIC = words("""
    Add Cast CastLike CumSum DequantizeLinear Div Mod Mul QuantizeLinear ReduceSum
    ScatterElements ScatterND Sub Sum""")

# Usually computed as a difference of terms near 1, so the error does not shrink with the result.
ABSOLUTE = words("""
    AffineGrid Attention BiasGelu BlackmanWindow Celu Elu FastGelu GRU Gelu GroupQueryAttention
    HammingWindow HannWindow LSTM LogSoftmax Mish MultiHeadAttention ParametricSoftplus
    QuickGelu RNN ReduceLogSumExp Selu Sigmoid SoftmaxCrossEntropyLoss Softplus SwiGLU Swish
    CausalConvWithState GatedRMSNorm ScaledSiLU""")

# Transforms, interpolation and sums of scaled integers err in proportion to the largest element.
NORMWISE = words("""
    Conv CropAndResize DFT DeformConv Det DynamicQuantizeMatMul FusedConv GridSample
    MatMulIntegerToFloat QGemm Resize RoiAlign STFT Upsample""")

# The other operands are parameters, such as scales that decide a shape.
ONLY_FIRST_OPERAND = words("Pow Resize Upsample")


def _is_float(x):
    return isinstance(x, np.ndarray) and x.dtype.kind == "f" and x.size > 0


def _underflow(dtype):
    limits = np.finfo(dtype)
    return float(limits.smallest_subnormal if dtype == np.float16 else limits.tiny)


class NoisyInterpreter(Interpreter):
    def __init__(self, opset):
        super().__init__(opset)
        self.random = np.random.default_rng(0)
        self.keeps_ties = False
        self.first_orders, self.comparisons = {}, 0

    def trials(self, graph, feed):
        """Yields the graph's values again and again, or the UnspecifiedError that stopped a run."""
        for trial in range(TRIALS):
            self.keeps_ties = trial % 2  # a kernel usually rounds equal numbers alike
            self.comparisons = 0
            try:
                yield self.values(graph, feed)
            except UnspecifiedError as reason:
                yield reason

    def disturb(self, x, operator, least=0.0, growth=1.0, is_unrounded=True):
        if not _is_float(x):
            return x
        wide = x.astype(np.float64)
        noise = self.random.uniform(-1, 1, x.shape)
        if self.keeps_ties:
            noise = np.ravel(noise)[np.unique(wide, return_inverse=True)[1]].reshape(x.shape)
        size = NOISE[x.dtype.name] * float(np.finfo(x.dtype).eps) * growth * (np.abs(wide) + least)
        size += _underflow(x.dtype) * (wide != 0)
        exact = ~np.isfinite(wide)
        if operator in ARITHMETIC:
            exact |= (np.frexp(wide)[0] * 256 % 1 == 0) & is_unrounded
        moved = np.where(exact, wide, wide + noise * size)
        return np.where(moved == 0, 0 * noise, moved).astype(x.dtype)  # a zero has either sign

    def unrounded(self, node, arguments, index, y):
        """Where a result is what FP32 gives too. One in eight has few bits by FP16's rounding."""
        halves = [getattr(x, "dtype", None) == np.float16 for x in arguments]
        if node.op_type not in ARITHMETIC or y.dtype != np.float16 or not halves[0]:
            return True
        wide = [
            x.astype(np.float32) if half else x for x, half in zip(arguments, halves, strict=True)
        ]
        return super().compute(node, wide)[index] == y

    def as_at_first(self, order):
        """What this comparison gave in the first trial."""
        self.comparisons += 1
        return self.first_orders.setdefault((self.comparisons, order.shape), order)

    def compute(self, node, arguments):
        operator = node.op_type
        # Noise seldom lands on equality, but numbers that it swaps could have met.
        if operator == "Equal" and _is_float(arguments[0]):
            a, b = arguments
            order = np.sign(a.astype(np.float64) - b)
            return [np.asarray((a == b) | (order * self.as_at_first(order) < 0))]
        if operator == "Unique" and _is_float(arguments[0]):
            order = np.argsort(arguments[0], None, "stable")
            demand(np.array_equal(order, self.as_at_first(order)), "a shape changes")
        if operator in EXACT:
            return super().compute(node, arguments)
        count = 1 if operator in ONLY_FIRST_OPERAND else len(arguments)
        # These may add a zero point of up to 256 steps before they round to a step.
        growth = 256 if operator.startswith("QLinear") else 1
        operands = [self.disturb(x, operator, growth=growth) for x in arguments[:count]]
        operands += arguments[count:]
        results = super().compute(node, operands)
        for i, y in enumerate(results):
            if not _is_float(y):
                continue
            least = np.abs(y).max() if operator in NORMWISE else operator in ABSOLUTE
            # The error of a long sum grows as a random walk; 16-bit sums are kept in 32 bits.
            terms = np.size(arguments[0]) / y.size if arguments and y.itemsize > 2 else 1
            if operator == "CumSum" and y.itemsize > 2:
                terms = y.shape[arguments[1].item()]
            growth, is_unrounded = max(1, terms**0.5 / 8), self.unrounded(node, operands, i, y)
            results[i] = self.disturb(y, operator, float(least), growth, is_unrounded)
        return results


def distance(a, b):
    """By element: 0 between equal things, NaN among them, and infinite between unlike ones."""
    same = (a == b) | ((a != a) & (b != b))
    gap = np.abs(a.astype(np.float64) - b.astype(np.float64))
    gap = np.maximum(gap, a.dtype.kind != "f")
    return np.where(same, 0, np.where(np.isnan(gap), np.inf, gap))


def _last_place(x):
    if x.dtype.kind != "f":
        return np.zeros(x.shape)
    size = np.where(np.isfinite(x), np.abs(x), 0).astype(np.float64)
    return size * float(np.finfo(x.dtype).eps) + _underflow(x.dtype)


def _first_difference(names, actual, expected, allowed):
    for name, got, wanted, limit in zip(names, actual, expected, allowed, strict=True):
        if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
            return f"{name} is {got.dtype}{list(got.shape)}, not {wanted.dtype}{list(wanted.shape)}"
        # Beside a pole, where noise leaves no digit of a large result, one may land on the pole.
        on_pole = np.isinf(got) & (limit > np.abs(wanted)) & (np.abs(wanted) > 1)
        wrong = np.argwhere((distance(got, wanted) > limit) & ~on_pole)
        if len(wrong):
            at = tuple(wrong[0].tolist())
            return (
                f"{name}{list(at)} is {got[at]!s}, not {wanted[at]!s} within {limit[at]:.2g}"
                f" ({len(wrong)} of {got.size} differ)"
            )
    return None


@np.errstate(all="ignore")
def difference(model, feed, actual, expected):
    """Describes a difference beyond rounding between two lists of outputs, or returns None.

    Raises UnspecifiedError if rounding can change a shape, or make the reference fail.
    """
    names = [each.name for each in model.graph.output]
    allowed = [_last_place(x) for x in expected]
    found = _first_difference(names, actual, expected, allowed)
    if not found:
        return None
    opset = model.opset_import[0].version
    calm, noisy = Interpreter(opset).values(model.graph, feed), NoisyInterpreter(opset)
    doubt = None
    for moved in noisy.trials(model.graph, feed):
        if isinstance(moved, UnspecifiedError):
            doubt = f"within rounding, {moved}"
            continue
        pairs = zip(names, expected, strict=True)
        if not all(moved[name].shape == calm[name].shape == y.shape for name, y in pairs):
            doubt = "within rounding, a shape changes"
            continue
        for i, name in enumerate(names):
            allowed[i] = np.maximum(allowed[i], MARGIN * distance(moved[name], calm[name]))
        found = _first_difference(names, actual, expected, allowed)
        if not found:
            return None
    demand(not doubt, doubt)
    return found


@np.errstate(all="ignore")
def rounding_decides_a_shape(model, feed):
    """If so, another implementation may rightly fail, as on operands that no longer broadcast."""

    def shapes(values):
        return {name: x.shape for name, x in values.items() if isinstance(x, np.ndarray)}

    opset = model.opset_import[0].version
    calm = shapes(Interpreter(opset).values(model.graph, feed))
    return any(
        isinstance(moved, RefusedError) or (isinstance(moved, dict) and shapes(moved) != calm)
        for moved in NoisyInterpreter(opset).trials(model.graph, feed)
    )
