"""Noticing that weights have changed, however they were written.

A tensor's version misses writes through `.data`, and tensors made in inference mode have none.
So the memory is marked copy-on-write instead, with no second owner: PyTorch then clears the mark,
and copies nothing, when anything asks to write there.
"""

import hashlib
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from ._network import bytes_of

_is_marked = torch._C._is_cow_tensor
_address = torch._C._data_address
_offset = torch.Tensor.storage_offset

_watches: "weakref.WeakSet[Watch]" = weakref.WeakSet()


def digest(tensor: Any) -> bytes:
    found = hashlib.sha256(repr((tensor.dtype, tuple(tensor.shape))).encode())
    found.update(bytes_of(tensor))
    return found.digest()


def mark(tensor: Any) -> bool:
    """False for memory that is not PyTorch's alone, such as a NumPy array's or a mapped file's."""
    if _is_marked(tensor):
        return True
    if not tensor.is_cuda and not tensor.untyped_storage().resizable():
        return False
    try:
        torch._lazy_clone(tensor.detach())
    except RuntimeError:
        return False
    address = _address(tensor)
    for watch in list(_watches):  # which can no longer see that the mark was gone
        if address in watch.addresses:
            watch.doubted.add(address)
    return bool(_is_marked(tensor))


def _places(tensors: Sequence[Any]) -> tuple[list[int], list[int]]:
    return list(map(_address, tensors)), list(map(_offset, tensors))


class Watch:
    """The values that some marked tensors had. It does not keep them alive."""

    def __init__(self, tensors: Sequence[Any]) -> None:
        self.digests = list(map(digest, tensors))
        self._settle(tensors)
        _watches.add(self)

    def _settle(self, tensors: Sequence[Any]) -> None:
        self._places = _places(tensors)
        self.addresses = set(self._places[0])
        self.doubted: set[int] = set()

    def is_untouched(self, tensors: Sequence[Any]) -> bool:
        return (
            all(map(_is_marked, tensors)) and _places(tensors) == self._places and not self.doubted
        )

    def changed(self, tensors: Sequence[Any]) -> list[int]:
        """Compares the values of those that were touched, and watches on if all are the same."""
        touched = [
            index
            for index, (tensor, *place) in enumerate(zip(tensors, *self._places, strict=True))
            if not _is_marked(tensor)
            or place != [_address(tensor), _offset(tensor)]
            or place[0] in self.doubted
        ]
        changed = [i for i in touched if digest(tensors[i]) != self.digests[i]]
        changed += [i for i in touched if not mark(tensors[i])]
        if not changed:
            self._settle(tensors)
        return changed
