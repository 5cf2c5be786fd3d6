import numpy as np
import pytest

import tensorkiln as kiln
from graphs import Graph
from tensorkiln._fingerprint import Fingerprint
from tensorkiln._library import Allocation, library


@pytest.mark.parametrize("marks", [False, True])
def test_every_byte_counts_and_no_other(device, marks):
    g = Graph()
    engine = kiln.build(g.model(y=g.Neg(g.input("x", [1]))), device=device, optimization_level=0)
    data = np.random.default_rng(0).integers(0, 256, 70_000, np.uint8)
    memory = Allocation(engine._handle, data.nbytes)
    starts, sizes = [3, 50, 100, 101], [5, 0, 1, 69_800]
    addresses = [memory.address + start for start in starts]
    fingerprint = Fingerprint(addresses, sizes, {"device": device})

    def value(array):
        library.kiln_engine_copy(engine._handle, memory.address, array.ctypes.data, 70_000, None)
        if marks:
            fingerprint.mark(0)
            fingerprint.start_at_mark()
        else:
            fingerprint.start(0)
        return fingerprint.finish()

    first = value(data)
    inside = 3, 7, 100, 101, 111, 112, 30_000, 65_631, 65_636, 65_637, 69_900
    for place in (*inside, 2, 8, 50, 99, 69_901):
        changed = data.copy()
        changed[place] ^= 0x80
        assert (value(changed) != first) == (place in inside)
    swapped = data.copy()
    swapped[1024:1056] = np.roll(data[1024:1056], 16)
    assert value(swapped) != first
