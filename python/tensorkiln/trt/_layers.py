"""The classes of layers. Each setting is an attribute of the layer's node, whose meaning is in
src/lower/tensorrt. A class's own values are what the node assumes until they are set."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ._enums import (
    ActivationType,
    BoundingBoxFormat,
    CumulativeOperation,
    DataType,
    ElementWiseOperation,
    FillOperation,
    GatherMode,
    InterpolationMode,
    LayerType,
    MatrixOperation,
    PaddingMode,
    PoolingType,
    ReduceOperation,
    ResizeCoordinateTransformation,
    ResizeRoundMode,
    ResizeSelector,
    SampleMode,
    ScaleMode,
    ScatterMode,
    TopKOperation,
    UnaryOperation,
)
from ._graph import ILayer

Sizes = Sequence[int]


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


class IConvolutionLayer(_WindowLayer):
    type = LayerType.CONVOLUTION
    num_groups = 1
    _weights = (None, "kernel", "bias")

    def __init__(self, num_output_maps: int, kernel_shape: Sizes, kernel: Any, bias: Any) -> None:
        super().__init__(kernel_shape)
        self.num_output_maps = num_output_maps
        self.kernel_size_nd = kernel_shape
        self.dilation_nd: Sizes = (1,) * len(kernel_shape)
        self.kernel = kernel
        self.bias = bias


class IDeconvolutionLayer(IConvolutionLayer):
    type = LayerType.DECONVOLUTION


@dataclass(eq=False)
class IFullyConnectedLayer(ILayer):
    type = LayerType.FULLY_CONNECTED
    _weights = (None, "kernel", "bias")
    num_output_channels: int
    kernel: Any
    bias: Any


class IPoolingLayer(_WindowLayer):
    type = LayerType.POOLING
    average_count_excludes_padding = True
    blend_factor = 0.0

    def __init__(self, op: PoolingType, window_size: Sizes) -> None:
        super().__init__(window_size)
        self.op = op
        self.window_size_nd = window_size


@dataclass(eq=False)
class ILRNLayer(ILayer):
    type = LayerType.LRN
    window_size: int
    alpha: float
    beta: float
    k: float


@dataclass(eq=False)
class IPaddingLayer(ILayer):
    type = LayerType.PADDING
    pre_padding_nd: Sizes
    post_padding_nd: Sizes


@dataclass(eq=False)
class IActivationLayer(ILayer):
    type = LayerType.ACTIVATION
    op: ActivationType
    alpha: float | None = None
    beta: float | None = None


class IParametricReLULayer(ILayer):
    type = LayerType.PARAMETRIC_RELU


@dataclass(eq=False)
class IElementWiseLayer(ILayer):
    type = LayerType.ELEMENTWISE
    op: ElementWiseOperation


@dataclass(eq=False)
class IUnaryLayer(ILayer):
    type = LayerType.UNARY
    op: UnaryOperation


class ISelectLayer(ILayer):
    type = LayerType.SELECT


@dataclass(eq=False)
class IScaleLayer(ILayer):
    type = LayerType.SCALE
    _weights = (None, "shift", "scale", "power")
    mode: ScaleMode
    shift: Any
    scale: Any
    power: Any
    channel_axis: int | None = None


@dataclass(eq=False)
class IMatrixMultiplyLayer(ILayer):
    type = LayerType.MATRIX_MULTIPLY
    op0: MatrixOperation
    op1: MatrixOperation


@dataclass(eq=False)
class IEinsumLayer(ILayer):
    type = LayerType.EINSUM
    equation: str


class ISoftMaxLayer(ILayer):
    type = LayerType.SOFTMAX
    axes = 0


class IRaggedSoftMaxLayer(ILayer):
    type = LayerType.RAGGED_SOFTMAX


@dataclass(eq=False)
class IReduceLayer(ILayer):
    type = LayerType.REDUCE
    op: ReduceOperation
    axes: int
    keep_dims: bool


@dataclass(eq=False)
class ICumulativeLayer(ILayer):
    type = LayerType.CUMULATIVE
    op: CumulativeOperation
    exclusive: bool
    reverse: bool


@dataclass(eq=False)
class INormalizationLayer(ILayer):
    type = LayerType.NORMALIZATION
    axes: int
    epsilon: float = 1e-5
    num_groups: int = 1
    compute_precision: DataType = DataType.FLOAT  # sums are always FP32


@dataclass(eq=False)
class ICastLayer(ILayer):
    type = LayerType.CAST
    to_type: DataType | None

    def set_output_type(self, index: int, dtype: DataType) -> None:
        self.to_type = dtype


class IIdentityLayer(ICastLayer):
    type = LayerType.IDENTITY

    def set_output_type(self, index: int, dtype: DataType) -> None:
        """INT8 asks for quantised values, which is no cast to integers."""
        if dtype is DataType.INT8:
            self.precision = dtype
        self.to_type = None if dtype is DataType.INT8 else dtype


class IQuantizeLayer(ICastLayer):
    type = LayerType.QUANTIZE
    axis = 0


class IDequantizeLayer(ICastLayer):
    type = LayerType.DEQUANTIZE
    axis = 0


@dataclass(eq=False)
class IConstantLayer(ILayer):
    type = LayerType.CONSTANT
    _weights = ("weights",)
    shape: Sizes
    weights: Any


class IFillLayer(ICastLayer):
    type = LayerType.FILL
    alpha: float = 0
    beta: float = 1

    def __init__(self, shape: Sizes, operation: FillOperation, to_type: DataType | None) -> None:
        self.shape, self.operation, self.to_type = shape, operation, to_type


class IShapeLayer(ILayer):
    type = LayerType.SHAPE


class IShuffleLayer(ILayer):
    type = LayerType.SHUFFLE
    first_transpose: Sizes | None = None
    reshape_dims: Sizes | None = None
    second_transpose: Sizes | None = None
    zero_is_placeholder = True


class ISqueezeLayer(ILayer):
    type = LayerType.SQUEEZE


class IUnsqueezeLayer(ILayer):
    type = LayerType.UNSQUEEZE


class IConcatenationLayer(ILayer):
    type = LayerType.CONCATENATION
    axis: int | None = None


@dataclass(eq=False)
class ISliceLayer(ILayer):
    type = LayerType.SLICE
    start: Sizes
    shape: Sizes
    stride: Sizes
    mode: SampleMode = SampleMode.STRICT_BOUNDS
    axes: Sizes | None = None


class IResizeLayer(ILayer):
    type = LayerType.RESIZE
    shape: Sizes = ()
    resize_mode = InterpolationMode.NEAREST
    coordinate_transformation = ResizeCoordinateTransformation.ASYMMETRIC
    selector_for_single_pixel = ResizeSelector.FORMULA
    nearest_rounding = ResizeRoundMode.FLOOR
    cubic_coeff = -0.75
    exclude_outside = 0

    @property
    def scales(self) -> list[float]:
        return list(vars(self).get("scales") or ())

    @scales.setter
    def scales(self, scales: Sequence[float]) -> None:
        vars(self)["scales"] = [float(scale) for scale in scales] or None


class IGridSampleLayer(ILayer):
    type = LayerType.GRID_SAMPLE
    interpolation_mode = InterpolationMode.LINEAR
    align_corners = False
    sample_mode = SampleMode.FILL


@dataclass(eq=False)
class IGatherLayer(ILayer):
    type = LayerType.GATHER
    axis: int
    mode: GatherMode = GatherMode.DEFAULT
    num_elementwise_dims: int = 0


@dataclass(eq=False)
class IScatterLayer(ILayer):
    type = LayerType.SCATTER
    mode: ScatterMode
    axis: int = 0


@dataclass(eq=False)
class IOneHotLayer(ILayer):
    type = LayerType.ONE_HOT
    axis: int


class IReverseSequenceLayer(ILayer):
    type = LayerType.REVERSE_SEQUENCE
    batch_axis = 1
    sequence_axis = 0


@dataclass(eq=False)
class ITopKLayer(ILayer):
    type = LayerType.TOPK
    num_outputs = 2
    op: TopKOperation
    k: int
    axes: int
    indices_type: DataType


@dataclass(eq=False)
class INonZeroLayer(ILayer):
    type = LayerType.NON_ZERO
    indices_type: DataType


@dataclass(eq=False)
class INMSLayer(ILayer):
    type = LayerType.NMS
    num_outputs = 2
    indices_type: DataType
    bounding_box_format: BoundingBoxFormat = BoundingBoxFormat.CORNER_PAIRS
    topk_box_limit: int = 5000


@dataclass(eq=False)
class IAssertionLayer(ILayer):
    type = LayerType.ASSERTION
    num_outputs = 0
    message: str
