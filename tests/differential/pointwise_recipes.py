"""Recipes for operators that work element by element, and for reductions."""

import numpy as np
from growth import INTEGERS, fixed
from oracle import element_type
from recipe_book import recipe
from unspecified import demand, words

SMOOTH = sorted(
    words("""
    Asinh Atan Cos Cosh Erf Exp HardSwish Mish Reciprocal Sigmoid Sin Sinh Softplus Softsign Tan
    Tanh""")
)


@recipe(14)
def smooth(g):
    return g.node(g.choice(SMOOTH), g.pick())


@recipe(6)
def within_a_domain(g):
    operator, x = g.choice(["Sqrt", "Log", "Acosh", "Acos", "Asin", "Atanh"]), g.pick()
    if g.chance(0.8):
        x = g.Add(g.Abs(x), 1.0) if operator in ("Sqrt", "Log", "Acosh") else g.Mul(g.Sin(x), 0.75)
    return g.node(operator, x)


@recipe(12)
def exact(g):
    operator = g.choice(
        ["Abs", "Neg", "Sign", "Relu", "Relu", "Floor", "Ceil", "Round", "Identity"]
    )
    return g.node(operator, g.pick("fi", wild=True))


@recipe(12)
def activation(g):
    def some():
        return g.maybe(g.choice([0.25, 0.5, 1.0, 1.5, 0.1]), 0.8)

    x = g.pick()
    return g.choice(
        [
            lambda: g.node(
                g.choice(["Elu", "Celu", "LeakyRelu", "ThresholdedRelu"]), x, alpha=some()
            ),
            lambda: g.node(g.choice(["LeakyRelu", "Swish"]), x, alpha=some()),
            lambda: g.Selu(x, alpha=some(), gamma=some()),
            lambda: g.HardSigmoid(x, alpha=some(), beta=some()),
            lambda: g.Shrink(x, lambd=some(), bias=some()),
            lambda: g.Gelu(x, approximate=g.choice(["none", "tanh"])),
            lambda: (
                g.PRelu(x, g.data([size[0] if g.chance(0.5) else 1 for size in x.sizes], x.dtype))
                if all(size == fixed(size[0]) for size in x.sizes)
                else g.PRelu(x, g.data([1], x.dtype))
            ),
            lambda: g.Dropout(x),
            lambda: g.vendor(g.choice(["Gelu", "FastGelu"]), x),
            lambda: g.vendor("QuickGelu", x, alpha=some()),
        ]
    )()


@recipe(10)
def retired(g):
    demand(g.opset < 10)
    x, alpha, beta = g.pick(), g.choice([0.5, 2.0]), g.choice([0.25, 1.5])
    operator = g.choice(["Affine", "ParametricSoftplus", "ScaledTanh", "Scale"])
    if operator == "Scale":
        return g.Scale(x, scale=alpha)
    return g.node(operator, x, alpha=alpha, beta=beta)


@recipe(4)
def clip(g):
    x = g.pick("fiu")
    low, high = (np.array(n).astype(x.dtype) for n in g.choice([(0, 6), (0, 1), (1, 3), (2, 1)]))
    if x.dtype.kind != "u" and g.chance(0.4):
        low = -high
    if g.chance(0.2):
        high = g.fresh([], x.dtype)
    return g.Clip(x, min=g.maybe(low, 0.8), max=g.maybe(high, 0.8))


@recipe(36)
def arithmetic(g):
    operator = g.choice(["Add", "Add", "Add", "Mul", "Mul", "Sub", "Div"])
    x = g.pick("fiu", wild=True)
    return g.node(operator, *[x, g.partner(x)][:: g.choice([1, 1, -1])])


@recipe(3)
def remainder(g):
    x = g.pick(g.choice(["f", "iu", "iu"]))
    divisor = np.array(g.choice([2, 3, -3, 7, 4])).astype(x.dtype)
    if x.dtype.kind == "f":
        return g.Mod(x, divisor, fmod=1)
    return g.Mod(x, divisor, fmod=g.between(0, 1)) if g.chance(0.6) else g.Div(x, divisor)


@recipe(3)
def power(g):
    x = g.pick("fi")
    if x.dtype.kind == "f" and g.chance(0.3):
        return g.Pow(g.Add(g.Abs(x), 0.5), g.partner(x))
    exponents = [2, 2, 3, 1, 0] + [0.5, -1, -0.5, -2] * (x.dtype.kind == "f")
    return g.Pow(x, np.array(g.choice(exponents), x.dtype))


@recipe(6)
def variadic(g):
    x = g.pick("fiu")
    others = [g.partner(x) for _ in range(g.choice([0, 1, 1, 1, 2]))]
    return g.node(g.choice(["Max", "Min", "Max", "Min", "Sum", "Mean"]), x, *others)


@recipe(7)
def compare(g):
    x = g.pick("fiu", wild=True)
    operator = g.choice(["Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual"])
    return g.node(operator, x, g.partner(x))


@recipe(2)
def classify(g):
    x = g.pick()
    x = g.Div(x, g.Round(g.partner(x)))
    if g.chance(0.5):
        return g.IsNaN(x)
    return g.IsInf(x, detect_negative=g.between(0, 1), detect_positive=g.between(0, 1))


@recipe(4)
def logic(g):
    x, operator = g.pick("b"), g.choice(["And", "Or", "Xor", "Not"])
    return g.Not(x) if operator == "Not" else g.node(operator, x, g.partner(x))


@recipe(4)
def bits(g):
    operator = g.choice(["BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitwiseNot", "BitShift"])
    if operator == "BitShift":
        direction = g.choice(["LEFT", "RIGHT"])
        return g.BitShift(g.pick("u"), np.uint8(g.between(0, 7)), direction=direction)
    x = g.pick("iu")
    return g.BitwiseNot(x) if operator == "BitwiseNot" else g.node(operator, x, g.partner(x))


@recipe(1)
def bit_cast(g):
    x = g.Cast(g.pick("iub"), to=element_type(np.int8))
    return g.BitCast(x, to=element_type(np.uint8))


@recipe(6)
def where(g):
    x = g.pick("fiu", wild=True)
    condition = g.Less(x, g.partner(x)) if g.chance(0.5) else g.partner(x, bool)
    return g.Where(condition, *[x, g.partner(x)][:: g.choice([1, -1])])


@recipe(8)
def cast(g):
    x = g.pick("fiub")
    if g.chance(0.2):
        return g.CastLike(x, g.anything())
    return g.Cast(x, to=element_type(g.choice([g.float] * 6 + [np.float32, bool, *INTEGERS])))


@recipe(18)
def reduce(g):
    general = ["Sum", "Sum", "Max", "Min", "L1", "SumSquare"]
    x = g.pick("fi", range(1, 6))
    kind = g.choice(
        general + ["Mean", "Mean", "Prod", "L2", "LogSum", "LogSumExp"] * (x.dtype.kind == "f")
    )
    if kind == "LogSum":
        x = g.Abs(x)
    if kind == "Prod":
        x = g.Tanh(x)
    return g.node(f"Reduce{kind}", x, axes=g.maybe(g.axes(x), 0.9), keepdims=g.between(0, 1))


@recipe(4)
def arg_reduce(g):
    x, operator = g.pick("fiu", range(1, 6)), g.choice(["ArgMax", "ArgMin"])
    axis = g.axis(x)
    demand(min(x.sizes[axis]))
    last = g.between(0, 1)
    return g.node(operator, x, axis=axis, keepdims=g.between(0, 1), select_last_index=last)


@recipe(8)
def softmax(g):
    x = g.pick("f", range(1, 6))
    return g.node(g.choice(["Softmax", "Softmax", "LogSoftmax", "Hardmax"]), x, axis=g.axis(x))


@recipe(4)
def running(g):
    x, operator = (
        g.pick("fi", range(1, 6)),
        g.choice(["CumSum"] + ["CumProd"] * 2 * (g.opset >= 26)),
    )
    if operator == "CumProd":
        x = g.Tanh(x)
    return g.node(
        operator, x, np.array(g.axis(x)), exclusive=g.between(0, 1), reverse=g.between(0, 1)
    )


@recipe(4)
def top_k(g):
    x = g.pick("fi", range(1, 6))
    axis = g.axis(x)
    k = [g.between(1, min(x.sizes[axis]))] if g.chance(0.7) else g.size_of(x, axis)
    demand(g.opset >= 10)
    return g.TopK(x, k, axis=axis, largest=g.between(0, 1), outputs=2)


@recipe(3)
def loss(g):
    x = g.pick("f", range(2, 5))
    labels = g.indices([x.sizes[0], *x.sizes[2:]], x.sizes[1], negative=False)
    weights = g.maybe(g.given([x.sizes[1]], lambda shape, _: g.positive(shape, x.dtype)))
    operator = g.choice(["NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"])
    reduction = g.choice(["none", "sum", "mean"])
    return g.node(operator, x, labels, weights, reduction=reduction, ignore_index=g.maybe(1))
