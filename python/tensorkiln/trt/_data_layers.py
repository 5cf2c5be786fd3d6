"""The layers that make, convert and move data."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._library import Error
from ._basics import flat_array
from ._enums import (
    KILN_TYPES,
    DataType,
    GatherMode,
    InterpolationMode,
    LayerType,
    ResizeCoordinateTransformation,
    ResizeRoundMode,
    ResizeSelector,
    SampleMode,
)
from ._graph import ILayer, Writer

Sizes = Sequence[int]

_ROUNDING = {
    ResizeRoundMode.HALF_UP: "round_prefer_ceil",
    ResizeRoundMode.HALF_DOWN: "round_prefer_floor",
    ResizeRoundMode.FLOOR: "floor",
    ResizeRoundMode.CEIL: "ceil",
}


def sizes_from(onnx: Writer, tensor: str | None, setting: Sizes = ()) -> str:
    """Sizes as int64: a tensor if one is given, and otherwise the layer's setting."""
    if tensor:
        return onnx("Cast", tensor, to=KILN_TYPES[DataType.INT64])
    return onnx.constant(np.array(setting, np.int64))


@dataclass(eq=False)
class IConstantLayer(ILayer):
    type = LayerType.CONSTANT
    shape: Sizes
    weights: Any

    def _write(self, onnx: Writer, *inputs: Any) -> str:
        return onnx.constant(flat_array(self.weights).reshape(tuple(self.shape)))


@dataclass(eq=False)
class ICastLayer(ILayer):
    type = LayerType.CAST
    to_type: DataType | None

    def set_output_type(self, index: int, dtype: DataType) -> None:
        self.to_type = dtype

    def _write(self, onnx: Writer, *inputs: Any) -> Any:
        return onnx("Cast", *inputs, to=KILN_TYPES[self.to_type]) if self.to_type else inputs[0]


class IIdentityLayer(ICastLayer):
    type = LayerType.IDENTITY

    def set_output_type(self, index: int, dtype: DataType) -> None:
        """INT8 asks for quantised values, which is no cast to integers."""
        if dtype is DataType.INT8:
            self.precision = dtype
        self.to_type = None if dtype is DataType.INT8 else dtype


class IShapeLayer(ILayer):
    type = LayerType.SHAPE

    def _write(self, onnx: Writer, *inputs: Any) -> str:
        return onnx("Shape", *inputs)


class IShuffleLayer(ILayer):
    type = LayerType.SHUFFLE
    first_transpose: Sizes | None = None
    reshape_dims: Sizes | None = None
    second_transpose: Sizes | None = None
    zero_is_placeholder = True

    def _write(self, onnx: Writer, *inputs: Any) -> Any:
        x, shape = (*inputs, None)[:2]
        if self.first_transpose:
            x = onnx("Transpose", x, perm=self.first_transpose)
        if shape or self.reshape_dims is not None:
            shape = sizes_from(onnx, shape, self.reshape_dims or ())
            x = onnx("Reshape", x, shape, allowzero=not self.zero_is_placeholder)
        return onnx("Transpose", x, perm=self.second_transpose) if self.second_transpose else x


class ISqueezeLayer(ILayer):
    type = LayerType.SQUEEZE

    def _write(self, onnx: Writer, *inputs: Any) -> str:
        return onnx(self.type.name.title(), inputs[0], sizes_from(onnx, inputs[1]))


class IUnsqueezeLayer(ISqueezeLayer):
    type = LayerType.UNSQUEEZE


class IConcatenationLayer(ILayer):
    type = LayerType.CONCATENATION
    axis: int | None = None

    def _write(self, onnx: Writer, *inputs: Any) -> str:
        axis = max(len(onnx.shape(inputs[0])) - 3, 0) if self.axis is None else self.axis
        return onnx("Concat", *inputs, axis=axis)


@dataclass(eq=False)
class ISliceLayer(ILayer):
    type = LayerType.SLICE
    start: Sizes
    shape: Sizes
    stride: Sizes
    mode: SampleMode = SampleMode.STRICT_BOUNDS
    axes: Sizes | None = None

    def _write(self, onnx: Writer, *inputs: Any) -> str:
        x, (*tensors, fill, axes_tensor) = inputs[0], (*inputs, *[None] * 5)[1:6]
        if fill and self.mode is not SampleMode.FILL:
            raise Error("a fill value needs the mode SampleMode.FILL")
        axes = onnx.known(axes_tensor) if axes_tensor else self.axes
        if axes_tensor and axes is None:
            raise Error("the axes must come from a constant layer")
        rank = len(onnx.shape(x))
        axes = list(range(rank)) if axes is None else [int(a) + rank * (a < 0) for a in axes]
        start, shape, stride = (
            sizes_from(onnx, *pair)
            for pair in zip(tensors, (self.start, self.shape, self.stride), strict=True)
        )
        if any(onnx.shape(sizes) != (len(axes),) for sizes in (start, shape, stride)):
            raise Error(f"start, shape and stride must each have {len(axes)} values")
        steps = onnx.known(tensors[2]) if tensors[2] else self.stride
        if self.mode is SampleMode.STRICT_BOUNDS and steps is not None and all(steps):
            return _view(onnx, x, axes, start, shape, stride)
        fill = onnx.like(x, fill or np.float32(0))
        for place, axis in enumerate(axes):
            first, count, step = (onnx("Gather", sizes, place) for sizes in (start, shape, stride))
            index = onnx("Add", onnx("Mul", onnx("Range", 0, count, 1), step), first)
            x = _sample(onnx, x, axis, index, self.mode, fill)
        return str(x)


def _size(onnx: Writer, x: str, axis: Any) -> str:
    return onnx("Gather", onnx("Shape", x), axis)


def _view(onnx: Writer, x: str, axes: list[int], start: str, shape: str, stride: str) -> str:
    end = onnx("Add", start, onnx("Mul", shape, stride))
    # To ONNX a negative place counts from the far side, and one outside is clamped. So a slice
    # that starts outside is made empty, and Reshape refuses any that comes out short.
    end = onnx("Where", onnx("Less", end, 0), np.iinfo(np.int64).min, end)
    is_inside = _is_inside(onnx, start, 0, onnx("Gather", onnx("Shape", x), axes))
    part = onnx("Slice", x, start, onnx("Where", is_inside, end, start), axes, stride)
    sizes = [
        onnx("Gather", shape, [axes.index(i)]) if i in axes else _size(onnx, x, [i])
        for i in range(len(onnx.shape(x)))
    ]
    return onnx("Reshape", part, onnx("Concat", *sizes, axis=0), allowzero=True) if sizes else x


def _is_inside(onnx: Writer, index: str, low: Any, end: str) -> str:
    return onnx("And", onnx("GreaterOrEqual", index, low), onnx("Less", index, end))


def _with_trailing_axes(onnx: Writer, x: str, count: int) -> str:
    return onnx("Unsqueeze", x, list(range(-count, 0))) if count else x


def _sample(onnx: Writer, x: str, axis: int, index: str, mode: SampleMode, fill: str) -> str:
    """Reads `x` along one axis, where `mode` says what lies outside it."""
    size = _size(onnx, x, axis)
    last = onnx("Sub", size, 1)
    if mode is SampleMode.STRICT_BOUNDS:
        place = onnx("Where", onnx("Less", index, 0), size, index)  # which Gather refuses
    elif mode is SampleMode.WRAP:
        place = onnx("Mod", index, size)
    elif mode is SampleMode.REFLECT:
        period = onnx("Max", onnx("Mul", last, 2), 1)
        place = onnx("Mod", index, period)
        place = onnx("Min", place, onnx("Sub", period, place))
    else:
        place = onnx("Max", onnx("Min", index, last), 0)
    part = onnx("Gather", x, place, axis=axis)
    if mode is not SampleMode.FILL:
        return part
    is_inside = _is_inside(onnx, index, 0, size)
    is_inside = _with_trailing_axes(onnx, is_inside, len(onnx.shape(x)) - 1 - axis)
    return onnx("Where", is_inside, part, fill)


@dataclass(eq=False)
class IPaddingLayer(ILayer):
    type = LayerType.PADDING
    pre_padding_nd: Sizes
    post_padding_nd: Sizes

    def _write(self, onnx: Writer, *inputs: Any) -> str:
        pads, axes = (
            [*self.pre_padding_nd, *self.post_padding_nd],
            range(-len(self.pre_padding_nd), 0),
        )
        return onnx("Pad", *inputs, pads, None, list(axes))


@dataclass(eq=False)
class IGatherLayer(ILayer):
    type = LayerType.GATHER
    axis: int
    mode: GatherMode = GatherMode.DEFAULT
    num_elementwise_dims: int = 0

    def _write(self, onnx: Writer, *inputs: Any) -> str:
        """An index out of range gives zero, where in ONNX it is an error."""
        x, index = inputs[0], sizes_from(onnx, inputs[1])
        shape, batch = onnx.shape(x), self.num_elementwise_dims
        if self.mode is GatherMode.ND:
            axes: Any = list(range(batch, batch + onnx.shape(index)[-1]))
            operator, attributes = "GatherND", {"batch_dims": batch}
            trailing = len(shape) - batch - len(axes)
        elif batch:
            raise Error("num_elementwise_dims is supported only with GatherMode.ND")
        else:
            axes = self.axis + len(shape) * (self.axis < 0)
            operator = "GatherElements" if self.mode is GatherMode.ELEMENT else "Gather"
            attributes = {"axis": axes}
            trailing = 0 if self.mode is GatherMode.ELEMENT else len(shape) - 1 - axes
        size = _size(onnx, x, axes)
        is_inside = _is_inside(onnx, index, onnx("Neg", size), size)
        found = onnx(operator, x, onnx("Where", is_inside, index, 0), **attributes)
        if self.mode is GatherMode.ND:
            is_inside = onnx("ReduceMin", is_inside, [-1], keepdims=0)
        is_inside = _with_trailing_axes(onnx, is_inside, trailing)
        return onnx("Where", is_inside, found, onnx.like(x, np.float32(0)))


class IResizeLayer(ILayer):
    type = LayerType.RESIZE
    shape: Sizes = ()
    scales: Sequence[float] = ()
    resize_mode = InterpolationMode.NEAREST
    coordinate_transformation = ResizeCoordinateTransformation.ASYMMETRIC
    nearest_rounding = ResizeRoundMode.FLOOR
    cubic_coeff = -0.75
    exclude_outside = 0
    selector_for_single_pixel = ResizeSelector.FORMULA

    def _write(self, onnx: Writer, *inputs: Any) -> str:
        x, shape = (*inputs, None)[:2]
        by_scales = not shape and len(self.scales)
        transformation = self.coordinate_transformation.name.lower()
        if self.selector_for_single_pixel is ResizeSelector.UPPER:
            transformation = transformation.replace("half_pixel", "pytorch_half_pixel")
        return onnx(
            "Resize",
            x,
            None,
            np.array(self.scales, np.float32) if by_scales else None,
            None if by_scales else sizes_from(onnx, shape, self.shape),
            mode=self.resize_mode.name.lower(),
            coordinate_transformation_mode=transformation,
            nearest_mode=_ROUNDING[self.nearest_rounding],
            cubic_coeff_a=float(self.cubic_coeff),
            exclude_outside=self.exclude_outside,
        )
