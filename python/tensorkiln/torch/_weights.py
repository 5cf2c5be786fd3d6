"""Noticing that weights have changed, however they were written.

PyTorch knows nothing of a write through an address that was taken earlier, as by a CUDA graph's
replay, NumPy or another process. Only the bytes can tell, so every call hashes them where they lie.
"""

import hashlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from .._fingerprint import Fingerprint

_PIECE_BYTES = 4 << 20
_address = torch.Tensor.data_ptr


def _pieces(tensor: Any) -> Iterator[Any]:
    """Its bytes on the host, in the order of its elements."""
    flat = tensor.detach().resolve_neg().contiguous().view(-1)
    if flat.numel():
        whole = flat.as_strided(flat.shape, (1,)).view(torch.uint8)  # one element has any stride
        for first in range(0, len(whole), _PIECE_BYTES):
            yield whole[first : first + _PIECE_BYTES].cpu().numpy()


def _digest(data: Any) -> bytes:
    return hashlib.sha256(data).digest()


def digests(tensors: Sequence[Any]) -> list[bytes]:
    """These name the values in any process and on any device, as a fingerprint does not."""
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        found = [pool.map(_digest, _pieces(tensor)) for tensor in tensors]
        return [
            repr((tensor.dtype, tuple(tensor.shape))).encode() + _digest(b"".join(parts))
            for tensor, parts in zip(tensors, found, strict=True)
        ]


def _extent(tensor: Any) -> int:
    """The bytes from its first element to the end of its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    last = sum((size - 1) * stride for size, stride in steps)
    return int((last + 1) * tensor.element_size()) if tensor.numel() else 0


class Watch:
    """The values that some tensors had. It does not keep them alive."""

    def __init__(
        self, tensors: Sequence[Any], device: Any, options: Mapping[str, Any], *, is_trusting: bool
    ) -> None:
        self._gpu = device.index
        self._options = {"device": str(device), "threads": options.get("threads")}
        self._is_trusting = is_trusting or not tensors
        self._lock = threading.Lock()
        self._settled = self._survey(tensors)  # first, so that no write falls between the two
        self.digests = digests(tensors)

    def _stream(self) -> int:
        return 0 if self._gpu is None else int(torch._C._cuda_getCurrentRawStream(self._gpu))

    def _survey(self, tensors: Sequence[Any]) -> tuple[list[int], Fingerprint | None, int]:
        addresses = list(map(_address, tensors))
        if self._is_trusting:
            return addresses, None, 0
        fingerprint = Fingerprint(addresses, list(map(_extent, tensors)), self._options)
        fingerprint.start(self._stream())
        return addresses, fingerprint, fingerprint.finish()

    def is_unchanged(
        self, tensors: Sequence[Any], meanwhile: Callable[[], object] = lambda: None
    ) -> bool:
        """`meanwhile` has been called if it is true, and may have been if it is not."""
        addresses, fingerprint, value = self._settled
        if tensors and (_address(tensors[0]), _address(tensors[-1])) != (
            addresses[0],
            addresses[-1],
        ):
            return False  # as for another module of the same class, whose run would be wasted
        if fingerprint is None:
            meanwhile()
            return list(map(_address, tensors)) == addresses
        with self._lock:
            fingerprint.mark(self._stream())
            meanwhile()
            if list(map(_address, tensors)) != addresses:
                return False  # and the old memory may be gone
            fingerprint.start_at_mark()
            return fingerprint.finish() == value

    def changed(self, tensors: Sequence[Any]) -> list[int]:
        """Compares each one's values, and watches on if they have only moved."""
        survey = self._survey(tensors)
        pairs = zip(digests(tensors), self.digests, strict=True)
        changed = [index for index, (now, then) in enumerate(pairs) if now != then]
        if not changed:
            self._settled = survey
        return changed
