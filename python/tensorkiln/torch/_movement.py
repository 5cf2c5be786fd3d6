"""Converters of the operators that make, view, join and index tensors."""

from typing import Any

import torch

from ._convert import converts, fixed, require
from ._network import Network, Value, is_open

_END = 2**63 - 1


@converts("alias clone detach lift_fresh_copy _to_copy prims.convert_element_type")
def _same(n: Network, y: Value, x: Value, *_: Any) -> str:
    return n.cast(x, y.dtype)


@converts("copy")
def _copy(n: Network, y: Value, _target: Value, x: Any, *_: Any) -> str:
    return n.expand(n.cast(x, y.dtype), y.shape)


@converts("view.default _unsafe_view squeeze unsqueeze")
def reshaped(n: Network, y: Value, x: Value, *_: Any) -> str:
    x = n.sources.get(x.name, x)
    if x.shape == y.shape:
        return x.name
    result = n.reshape(x, y.shape)
    n.sources[result] = x
    return result


@converts("expand")
def _expand(n: Network, y: Value, x: Value, *_: Any) -> str:
    return x.name if x.shape == y.shape else n.expand(x, y.shape)


@converts("permute")
def _permute(n: Network, y: Value, x: Value, axes: list[int]) -> str:
    return n.add("Transpose", x, perm=[axis % x.rank for axis in axes]) if axes else x.name


@converts("full.default full_like fill.Scalar")
def _full(n: Network, y: Value, _: Any, value: Any, *_options: Any) -> str:
    return n.expand(n.cast(value, y.dtype), y.shape)


@converts("empty.memory_format empty_strided empty_permuted empty_like")
def _empty(n: Network, y: Value, *_: Any) -> str:
    return _full(n, y, None, 0)


@converts("scalar_tensor")
def _scalar(n: Network, y: Value, value: Any, *_: Any) -> str:
    return n.cast(value, y.dtype)


def _count(n: Network, size: Any) -> str:
    return n.add("Range", n.constant(0), n.cast(size, torch.int64), n.constant(1))


@converts("arange.start_step")
def _range(n: Network, y: Value, start: Any, _end: Any, step: Any, *_: Any) -> str:
    wide = torch.promote_types(y.dtype, torch.float32) if y.dtype.is_floating_point else torch.int64
    result = n.convert(_count(n, y.shape[0]), wide)
    if step != 1:
        result = n.add("Mul", result, n.cast(step, wide))
    if start != 0:
        result = n.add("Add", result, n.cast(start, wide))
    return n.convert(result, y.dtype)


@converts("prims.iota")
def _iota(n: Network, y: Value, _length: Any, start: Any, step: Any, *_: Any) -> str:
    return _range(n, y, start, None, step)


@converts("slice.Tensor")
def _slice(n: Network, y: Any, x: Value | str, axis: int, start: Any, end: Any, step: Any) -> str:
    fixed(step)
    bounds = n.size(start or 0), n.size(_END if end is None else end)
    return n.add("Slice", x, *bounds, n.size(axis), n.size(step))


@converts("select.int")
def _select(n: Network, y: Value, x: Value, axis: int, index: Any) -> str:
    return n.add("Gather", x, n.cast(index, torch.int64), axis=axis)


@converts("split_with_sizes split.Tensor")
def _split(n: Network, y: list[Value], x: Value, _: Any, axis: int) -> list[str]:
    return n.add_many("Split", len(y), x, n.sizes(part.shape[axis] for part in y), axis=axis)


@converts("cat")
def _concatenate(n: Network, y: Value, parts: list[Value], axis: int) -> str:
    names = [n.cast(x, y.dtype) for x in parts if x.rank == y.rank and x.shape[axis] != 0]
    return n.add("Concat", *names, axis=axis) if names else _empty(n, y)


@converts("repeat")
def _repeat(n: Network, y: Value, x: Value, counts: list[Any]) -> str:
    return n.add("Tile", n.reshape(x, (1,) * (y.rank - x.rank) + x.shape), n.sizes(counts))


@converts("flip")
def _flip(n: Network, y: Value, x: Value, axes: list[int]) -> str:
    if not axes or not x.rank:
        return x.name
    back, end = n.constant([-1] * len(axes)), n.constant([-_END] * len(axes))
    return n.add("Slice", x, back, end, n.constant(axes), back)


@converts("roll")
def _roll(n: Network, y: Value, x: Value, shifts: list[Any], axes: list[int]) -> str:
    result = x.name if axes else n.reshape(x, [-1])
    for shift, axis in zip(shifts, axes or [0], strict=True):
        length = n.add("Gather", n.add("Shape", result), n.size(axis))
        cut = n.add("Mod", n.size(-shift), n.add("Max", length, n.size(1)))
        tail = n.add("Slice", result, cut, n.size(_END), n.size(axis))
        head = n.add("Slice", result, n.size(0), cut, n.size(axis))
        result = n.add("Concat", tail, head, axis=axis)
    return n.reshape(result, y.shape)


def _pad(n: Network, x: Value, amounts: list[Any], mode: str, *value: str) -> str:
    rest = [0] * (x.rank - len(amounts) // 2)
    pads = [*rest, *amounts[-2::-2], *rest, *amounts[::-2]]
    return n.add("Pad", x, n.sizes(pads), *value, mode=mode)


@converts("constant_pad_nd")
def _pad_constant(n: Network, y: Value, x: Value, amounts: list[Any], value: Any) -> str:
    return _pad(n, x, list(amounts), "constant", n.cast(value, y.dtype))


@converts("embedding")
def _embedding(n: Network, y: Value, table: Value, indices: Value, *_: Any) -> str:
    return _index_select(n, y, table, 0, indices)


def _unwrapped(n: Network, indices: Value) -> str:
    """A negative index is an error here, so it is put out of range rather than counted back."""
    is_negative = n.add("Less", indices, n.cast(0, indices.dtype))
    return n.add("Where", is_negative, n.cast(2**31 - 1, indices.dtype), indices)


@converts("index_select")
def _index_select(n: Network, y: Value, x: Value, axis: int, indices: Value) -> str:
    require(x.rank, "its input has no axes")
    return n.reshape(n.add("Gather", x, _unwrapped(n, indices), axis=axis), y.shape)


@converts("gather")
def _gather(n: Network, y: Value, x: Value, axis: int, indices: Value, _: bool) -> str:
    require(x.rank and indices.rank, "its input has no axes")
    return n.add("GatherElements", x, _unwrapped(n, indices), axis=axis)


@converts("scatter.src scatter.value")
def _scatter(n: Network, y: Value, x: Value, axis: int, at: Value, new: Any, **how: Any) -> str:
    require(x.rank and at.rank, "its input has no axes")
    if isinstance(new, Value):
        updates = n.add("Slice", new, n.constant([0] * at.rank), n.sizes(at.shape))
    else:
        updates = n.expand(n.cast(new, y.dtype), at.shape)
    return n.add("ScatterElements", x, _unwrapped(n, at), updates, axis=axis, **how)


@converts("scatter_add")
def _scatter_add(n: Network, *arguments: Any) -> str:
    return _scatter(n, *arguments, reduction="add")


@converts("slice_scatter")
def _slice_scatter(
    n: Network, y: Value, x: Value, new: Value, axis: int, start: Any, end: Any, step: Any
) -> str:
    updates = n.cast(new, y.dtype)
    if new.shape == y.shape:
        return updates
    if step == 1 and not is_open(start) and not is_open(end) and new.shape[axis] != 0:
        before = [_slice(n, y, x, axis, 0, start, 1)] if start else []
        after = [] if end in (None, _END) else [_slice(n, y, x, axis, end, None, 1)]
        return n.add("Concat", *before, updates, *after, axis=axis)
    places = _slice(n, y, _count(n, x.shape[axis]), 0, start, end, step)
    places = n.reshape(places, [-1] + [1] * (x.rank - 1 - axis % x.rank))
    return n.add("ScatterElements", x, n.expand(places, new.shape), updates, axis=axis)


@converts("select_scatter")
def _select_scatter(n: Network, y: Value, x: Value, new: Value, axis: int, index: Any) -> str:
    shape = list(x.shape)
    shape[axis] = 1
    places = n.expand(n.cast(index, torch.int64), shape)
    return n.add("ScatterElements", x, places, n.reshape(n.cast(new, y.dtype), shape), axis=axis)


class _Indexing:
    """NumPy's indexing by tensors, as rows of coordinates into `x` with those axes moved first."""

    def __init__(self, x: Value, indices: list[Value | None]) -> None:
        self.indices = [index for index in indices if index is not None]
        self.axes = [axis for axis, index in enumerate(indices) if index is not None]
        is_mask = any(index.dtype in (torch.bool, torch.uint8) for index in self.indices)
        require(not is_mask, "a size depends on the data")
        self.rest = [axis for axis in range(x.rank) if axis not in self.axes]
        rank = max(index.rank for index in self.indices)
        self.padded = [(1,) * (rank - index.rank) + index.shape for index in self.indices]
        self.shape = [
            next((size for size in sizes if size != 1), 1)
            for sizes in zip(*self.padded, strict=True)
        ]
        self.is_adjacent = self.axes[-1] - self.axes[0] == len(self.axes) - 1
        before = self.axes[0] if self.is_adjacent else 0
        # The result's axes, among those of GatherND's.
        self.order = [
            *range(rank, rank + before),
            *range(rank),
            *range(rank + before, rank + len(self.rest)),
        ]

    def is_grid(self) -> bool:
        """Whether each index varies only along an axis of its own."""
        return (
            self.is_adjacent
            and len(self.shape) == len(self.axes)
            and all(
                size == 1 or axis == which
                for which, shape in enumerate(self.padded)
                for axis, size in enumerate(shape)
            )
        )

    def rows(self, n: Network) -> str:
        columns = [n.expand(n.cast(index, torch.int64), self.shape) for index in self.indices]
        return n.add("Concat", *(n.reshape(c, [*self.shape, 1]) for c in columns), axis=-1)


def inverse(order: list[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def transposed(n: Network, x: Value | str, order: list[int]) -> str:
    return n.add("Identity", x) if order == sorted(order) else n.add("Transpose", x, perm=order)


@converts("index.Tensor _unsafe_index.Tensor")
def _index(n: Network, y: Value, x: Value, indices: list[Value | None]) -> str:
    at = _Indexing(x, indices)
    if len(at.axes) == 1:
        return n.add("Gather", x, at.indices[0], axis=at.axes[0])
    if at.is_grid():
        result = x.name
        for axis, index in zip(at.axes, at.indices, strict=True):
            result = n.add("Gather", result, n.reshape(index, [-1]), axis=axis)
        return result
    gathered = n.add("GatherND", transposed(n, x, at.axes + at.rest), at.rows(n))
    return transposed(n, gathered, at.order)


@converts("index_put _unsafe_index_put")
def _index_put(n: Network, y: Value, x: Value, indices: Any, new: Value, adds: bool) -> str:
    updates, last = n.cast(new, y.dtype), indices[-1]
    is_one_mask = last and last.dtype == torch.bool and not any(indices[:-1])
    if is_one_mask and not new.rank and not adds:
        mask = n.reshape(last, last.shape + (1,) * (x.rank - last.rank - len(indices) + 1))
        return n.add("Where", mask, updates, x)
    at = _Indexing(x, indices)
    shape = at.shape + [x.shape[axis] for axis in at.rest]
    require(new.rank <= len(shape), "its values have more axes than their place")
    updates = transposed(n, n.expand(updates, [shape[i] for i in at.order]), inverse(at.order))
    moved = transposed(n, x, at.axes + at.rest)
    result = n.add("ScatterND", moved, at.rows(n), updates, reduction="add" if adds else "none")
    return transposed(n, result, inverse(at.axes + at.rest))


@converts("unfold")
def _unfold(n: Network, y: Value, x: Value, axis: int, size: Any, step: Any) -> str:
    require(x.rank, "its input has no axes")
    axis %= x.rank
    starts = n.add("Mul", n.reshape(_count(n, y.shape[axis]), [-1, 1]), n.size(step))
    windows = n.add("Gather", x, n.add("Add", starts, _count(n, size)), axis=axis)
    return transposed(n, windows, [*range(axis + 1), *range(axis + 2, y.rank), axis + 1])
