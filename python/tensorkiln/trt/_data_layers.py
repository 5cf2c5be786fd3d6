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

    def _write(self, onnx: Writer, *inputs: Any) -> str:
        x, *tensors = (*inputs, None, None, None)[:4]
        start, shape, stride = (
            sizes_from(onnx, *pair)
            for pair in zip(tensors, (self.start, self.shape, self.stride), strict=True)
        )
        end = onnx("Add", start, onnx("Mul", shape, stride))
        if min(self.stride, default=0) < 0 or tensors[2]:
            # To ONNX, a negative end counts from the far side rather than lying before the start.
            end = onnx("Where", onnx("Less", end, 0), np.iinfo(np.int64).min, end)
        part = onnx("Slice", x, start, end, None, stride)
        return onnx("Reshape", part, shape, allowzero=True)  # refuses a slice that is out of bounds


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
        if self.mode is GatherMode.ND:
            return onnx("GatherND", *inputs, batch_dims=self.num_elementwise_dims)
        if self.num_elementwise_dims:
            raise Error("num_elementwise_dims is supported only with GatherMode.ND")
        operator = "GatherElements" if self.mode is GatherMode.ELEMENT else "Gather"
        return onnx(operator, *inputs, axis=self.axis)


class IResizeLayer(ILayer):
    type = LayerType.RESIZE
    shape: Sizes = ()
    scales: Sequence[float] = ()
    resize_mode = InterpolationMode.NEAREST
    coordinate_transformation = ResizeCoordinateTransformation.ASYMMETRIC
    nearest_rounding = ResizeRoundMode.FLOOR
    cubic_coeff = -0.75
    exclude_outside = 0

    def _write(self, onnx: Writer, *inputs: Any) -> str:
        x, shape = (*inputs, None)[:2]
        by_scales = not shape and len(self.scales)
        return onnx(
            "Resize",
            x,
            None,
            np.array(self.scales, np.float32) if by_scales else None,
            None if by_scales else sizes_from(onnx, shape, self.shape),
            mode=self.resize_mode.name.lower(),
            coordinate_transformation_mode=self.coordinate_transformation.name.lower(),
            nearest_mode=_ROUNDING[self.nearest_rounding],
            cubic_coeff_a=float(self.cubic_coeff),
            exclude_outside=self.exclude_outside,
        )
