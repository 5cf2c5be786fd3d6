"""Lending arrays to a network."""

import ctypes
import itertools
from typing import Any

import numpy as np

from ._library import Handle, encode, library
from ._tensors import describe_array

_lent: dict[int, object] = {}
_keys = itertools.count(1)
_give_back = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(_lent.__delitem__)


def lend_constant(network: Handle, name: str, value: Any) -> None:
    """Adds or replaces a constant with no copy, unless `value` is not a dense array.

    The array is kept alive, and must not change, while the network or an engine built from it
    needs it.
    """
    array = np.asarray(value, order="C")
    tensor, key = describe_array(name, array), next(_keys)
    _lent[key] = array
    library.kiln_network_lend_constant(network, encode(name), tensor, _give_back, key)
