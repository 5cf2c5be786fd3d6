"""The layers that compute."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from .._library import Error
from ._basics import flat_array
from ._data_layers import Sizes, sizes_from
from ._enums import (
    KILN_TYPES,
    ActivationType,
    DataType,
    ElementWiseOperation,
    LayerType,
    MatrixOperation,
    PaddingMode,
    PoolingType,
    ReduceOperation,
    ScaleMode,
    TopKOperation,
    UnaryOperation,
)
from ._graph import ILayer, Writer


def axes_in(mask: int) -> list[int]:
    return [axis for axis in range(mask.bit_length()) if mask >> axis & 1]


def _one_axis(mask: int) -> int:
    if mask.bit_count() != 1:
        raise Error(f"axes must have exactly one bit set, and is {mask:#b}")
    return mask.bit_length() - 1


def _onnx_name(member: Any, **exceptions: str) -> str:
    return exceptions.get(member.name, member.name.title().replace("_", ""))


def _old_name_for(name: str) -> property:
    return property(
        lambda self: getattr(self, name), lambda self, value: setattr(self, name, value)
    )


class _WindowLayer(ILayer):
    padding_mode = PaddingMode.EXPLICIT_ROUND_DOWN

    def __init__(self, window: Sizes) -> None:
        self.stride_nd: Sizes = (1,) * len(window)
        self.padding_nd = (0,) * len(window)

    @property
    def padding_nd(self) -> Sizes:
        return self.pre_padding

    @padding_nd.setter
    def padding_nd(self, padding: Sizes) -> None:
        self.pre_padding = self.post_padding = padding

    stride, padding, dilation = map(_old_name_for, ("stride_nd", "padding_nd", "dilation_nd"))

    def _window(self) -> dict[str, Any]:
        if self.padding_mode in (PaddingMode.SAME_UPPER, PaddingMode.SAME_LOWER):
            return {"strides": self.stride_nd, "auto_pad": self.padding_mode.name}
        after = np.add(self.post_padding, self._slack())
        return {"strides": self.stride_nd, "pads": [*self.pre_padding, *after]}

    def _slack(self) -> Any:
        """The padding that makes a size round up. ONNX's ceil_mode would drop a last window that
        starts past the input, and TensorRT keeps it."""
        rounds_up = self.padding_mode is PaddingMode.EXPLICIT_ROUND_UP
        return np.subtract(self.stride_nd, 1) * rounds_up


class IConvolutionLayer(_WindowLayer):
    type = LayerType.CONVOLUTION
    num_groups = 1

    def __init__(self, num_output_maps: int, kernel_shape: Sizes, kernel: Any, bias: Any) -> None:
        super().__init__(kernel_shape)
        self.num_output_maps = num_output_maps
        self.kernel_size_nd = kernel_shape
        self.dilation_nd: Sizes = (1,) * len(kernel_shape)
        self.kernel = kernel
        self.bias = bias

    def _write(self, onnx: Writer, *inputs: Any) -> str:
        x, kernel, bias, *_ = [*inputs, "", ""]
        is_transposed = self.type is LayerType.DECONVOLUTION
        maps = self.num_output_maps
        channels = (-1, maps // self.num_groups) if is_transposed else (maps, -1)
        kernel = kernel or onnx.like(
            x, flat_array(self.kernel).reshape(*channels, *self.kernel_size_nd)
        )
        if not bias and flat_array(self.bias).size:
            bias = onnx.like(x, flat_array(self.bias))
        operator = "ConvTranspose" if is_transposed else "Conv"
        return onnx(
            operator,
            x,
            kernel,
            bias,
            group=self.num_groups,
            dilations=self.dilation_nd,
            **self._window(),
        )


class IDeconvolutionLayer(IConvolutionLayer):
    type = LayerType.DECONVOLUTION

    def _window(self) -> dict[str, Any]:
        before, after = self.pre_padding, self.post_padding
        if self.padding_mode in (PaddingMode.SAME_UPPER, PaddingMode.SAME_LOWER):
            # Unlike ONNX's, a kernel shorter than the stride does not grow the output.
            sizes = zip(self.kernel_size_nd, self.dilation_nd, self.stride_nd, strict=True)
            totals = [max((k - 1) * dilation + 1 - stride, 0) for k, dilation, stride in sizes]
            before, after = [n // 2 for n in totals], [n - n // 2 for n in totals]
            if self.padding_mode is PaddingMode.SAME_LOWER:
                before, after = after, before
        return {"strides": self.stride_nd, "pads": [*before, *after]}


class IPoolingLayer(_WindowLayer):
    type = LayerType.POOLING
    average_count_excludes_padding = True

    def __init__(self, kind: PoolingType, window_size: Sizes) -> None:
        super().__init__(window_size)
        self._operation = kind
        self.window_size_nd = window_size

    def _write(self, onnx: Writer, *inputs: Any) -> str:
        window = {**self._window(), "kernel_shape": self.window_size_nd}
        (x,), slack = inputs, self._slack()
        if self._operation is PoolingType.MAX:
            return onnx("MaxPool", x, **window)
        counts_padding = not self.average_count_excludes_padding
        if counts_padding and slack.any():  # the padding counts, and the slack does not
            axes = list(range(-len(slack), 0))
            x = onnx("Pad", x, [*self.pre_padding, *self.post_padding], None, axes)
            window["pads"], counts_padding = [*0 * slack, *slack], False
        return onnx("AveragePool", x, count_include_pad=counts_padding, **window)


class IActivationLayer(ILayer):
    type = LayerType.ACTIVATION
    alpha: float | None = None
    beta: float | None = None

    def __init__(self, kind: ActivationType) -> None:
        self._operation = kind

    def _write(self, onnx: Writer, *inputs: Any) -> str:
        (x,) = inputs
        alpha, beta = (None if v is None else np.float32(v) for v in (self.alpha, self.beta))
        match self._operation:
            case ActivationType.CLIP:
                return onnx(
                    "Clip", x, *(v if v is None else onnx.like(x, v) for v in (alpha, beta))
                )
            case ActivationType.SOFTPLUS | ActivationType.SCALED_TANH:
                outer, inner = (onnx.like(x, 1.0 if v is None else v) for v in (alpha, beta))
                operator = _onnx_name(self._operation, SCALED_TANH="Tanh")
                return onnx("Mul", onnx(operator, onnx("Mul", x, inner)), outer)
            case ActivationType.GELU_ERF | ActivationType.GELU_TANH:
                is_exact = self._operation is ActivationType.GELU_ERF
                return onnx("Gelu", x, approximate="none" if is_exact else "tanh")
            case ActivationType.SELU:
                return onnx("Selu", x, alpha=alpha, gamma=beta)
        return onnx(_onnx_name(self._operation), x, alpha=alpha, beta=beta)


@dataclass(eq=False)
class IElementWiseLayer(ILayer):
    type = LayerType.ELEMENTWISE
    op: ElementWiseOperation

    def _write(self, onnx: Writer, *inputs: Any) -> str:
        if self.op is not ElementWiseOperation.FLOOR_DIV:
            return onnx(_onnx_name(self.op, SUM="Add", PROD="Mul"), *inputs)
        x, y = inputs
        if onnx.dtype(x).kind in "iu":
            return onnx("Div", onnx("Sub", x, onnx("Mod", x, y)), y)
        return onnx("Floor", onnx("Div", x, y))


@dataclass(eq=False)
class IUnaryLayer(ILayer):
    type = LayerType.UNARY
    op: UnaryOperation

    def _write(self, onnx: Writer, *inputs: Any) -> str:
        return onnx(_onnx_name(self.op, RECIP="Reciprocal", ISINF="IsInf", ISNAN="IsNaN"), *inputs)


@dataclass(eq=False)
class IMatrixMultiplyLayer(ILayer):
    type = LayerType.MATRIX_MULTIPLY
    op0: MatrixOperation
    op1: MatrixOperation

    def _write(self, onnx: Writer, *inputs: Any) -> str:
        operands, vector_axes = [], []
        for x, op, axis in zip(inputs, (self.op0, self.op1), (-2, -1), strict=True):
            if op is MatrixOperation.TRANSPOSE:
                rank = len(onnx.shape(x))
                x = onnx("Transpose", x, perm=[*range(rank - 2), rank - 1, rank - 2])
            elif op is MatrixOperation.VECTOR:
                x = onnx("Unsqueeze", x, [axis])
                vector_axes.append(axis)
            operands.append(x)
        product = onnx("MatMul", *operands)
        return onnx("Squeeze", product, vector_axes) if vector_axes else product


@dataclass(eq=False)
class IScaleLayer(ILayer):
    type = LayerType.SCALE
    mode: ScaleMode
    shift: Any
    scale: Any
    power: Any
    channel_axis: int | None = None

    def _write(self, onnx: Writer, *inputs: Any) -> str:
        x: str = inputs[0]
        shape = onnx.shape(x)
        first = max(len(shape) - 3, 0) if self.channel_axis is None else self.channel_axis
        inner = shape[first + 1 :]
        layout = (-1, *inner) if self.mode is ScaleMode.ELEMENTWISE else (-1, *(1 for _ in inner))
        for operator, weights, neutral in (
            ("Mul", self.scale, 1),
            ("Add", self.shift, 0),
            ("Pow", self.power, 1),
        ):
            if np.any(flat_array(weights) != neutral):
                x = onnx(operator, x, onnx.like(x, flat_array(weights).reshape(layout)))
        return x


class ISoftMaxLayer(ILayer):
    type = LayerType.SOFTMAX
    axes = 0

    def _write(self, onnx: Writer, *inputs: Any) -> str:
        axis = _one_axis(self.axes) if self.axes else max(len(onnx.shape(inputs[0])) - 3, 0)
        return onnx("Softmax", *inputs, axis=axis)


@dataclass(eq=False)
class IReduceLayer(ILayer):
    type = LayerType.REDUCE
    op: ReduceOperation
    axes: int
    keep_dims: bool

    def _write(self, onnx: Writer, *inputs: Any) -> str:
        if not self.axes:
            raise Error("axes must have a bit set")
        operator = "Reduce" + _onnx_name(self.op, AVG="Mean")
        return onnx(operator, *inputs, axes_in(self.axes), keepdims=self.keep_dims)


@dataclass(eq=False)
class ITopKLayer(ILayer):
    type = LayerType.TOPK
    num_outputs = 2
    op: TopKOperation
    k: int
    axes: int

    def _write(self, onnx: Writer, *inputs: Any) -> list[str]:
        k = onnx("Reshape", sizes_from(onnx, inputs[1]), [1]) if inputs[1:] else [self.k]
        largest = self.op is TopKOperation.MAX
        values, indices = onnx.several(
            2, "TopK", inputs[0], k, axis=_one_axis(self.axes), largest=largest
        )
        return [values, onnx("Cast", indices, to=KILN_TYPES[DataType.INT32])]


@dataclass(eq=False)
class INormalizationLayer(ILayer):
    type = LayerType.NORMALIZATION
    axes: int
    epsilon: float = 1e-5
    num_groups: int = 1
    compute_precision: DataType = DataType.FLOAT

    def _write(self, onnx: Writer, *inputs: Any) -> str:
        x, scale, bias = inputs
        axes, epsilon = axes_in(self.axes), float(self.epsilon)
        if self.num_groups > 1:
            grouped = onnx("Reshape", x, [0, self.num_groups, -1])
            factors = (onnx("Reshape", value, [1, self.num_groups, -1]) for value in (scale, bias))
            ones = onnx.like(x, np.ones(1, np.float32))
            normal = onnx("LayerNormalization", grouped, ones, axis=2, epsilon=epsilon)
            scaled = onnx("Add", onnx("Mul", normal, next(factors)), next(factors))
            return onnx("Reshape", scaled, onnx("Shape", x))
        centred = onnx("Sub", x, onnx("ReduceMean", x, axes))
        variance = onnx("ReduceMean", onnx("Mul", centred, centred), axes)
        normal = onnx("Div", centred, onnx("Sqrt", onnx("Add", variance, onnx.like(x, epsilon))))
        return onnx("Add", onnx("Mul", normal, scale), bias)


@dataclass(eq=False)
class ILRNLayer(ILayer):
    type = LayerType.LRN
    window_size: int
    alpha: float
    beta: float
    k: float

    def _write(self, onnx: Writer, *inputs: Any) -> str:
        factors = {"alpha": float(self.alpha), "beta": float(self.beta), "bias": float(self.k)}
        return onnx("LRN", *inputs, size=self.window_size, **factors)


@dataclass(eq=False)
class IEinsumLayer(ILayer):
    type = LayerType.EINSUM
    equation: str

    def _write(self, onnx: Writer, *inputs: Any) -> str:
        return onnx("Einsum", *inputs, equation=self.equation)


@dataclass(eq=False)
class IQuantizeLayer(ILayer):
    type = LayerType.QUANTIZE
    to_type: DataType
    axis: int = 0

    def _write(self, onnx: Writer, *inputs: Any) -> str:
        dtype = KILN_TYPES[self.to_type]
        zero = [onnx("Cast", x, to=dtype) for x in inputs[2:]]
        return onnx("QuantizeLinear", *inputs[:2], *zero, axis=self.axis, output_dtype=dtype)


@dataclass(eq=False)
class IDequantizeLayer(ILayer):
    type = LayerType.DEQUANTIZE
    to_type: DataType
    axis: int = 0

    def _write(self, onnx: Writer, *inputs: Any) -> str:
        zero = [onnx.like(inputs[0], x) for x in inputs[2:]]
        values = onnx("DequantizeLinear", *inputs[:2], *zero, axis=self.axis)
        return onnx("Cast", values, to=KILN_TYPES[self.to_type])


class IParametricReLULayer(ILayer):
    type = LayerType.PARAMETRIC_RELU

    def _write(self, onnx: Writer, *inputs: Any) -> str:
        return onnx("PRelu", *inputs)


class ISelectLayer(ILayer):
    type = LayerType.SELECT

    def _write(self, onnx: Writer, *inputs: Any) -> str:
        return onnx("Where", *inputs)
