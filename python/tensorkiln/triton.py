"""Kiln as a back end of Triton. `python -m tensorkiln.triton` prints the folder of back ends."""

from pathlib import Path

from ._library import find_built

__all__ = ["backend_directory"]


def backend_directory() -> Path:
    """What to give `tritonserver` as --backend-directory. It holds `kiln` and `tensorrt`."""
    return find_built("kiln-backends/kiln/libtriton_kiln.so").parents[1]


if __name__ == "__main__":
    print(backend_directory())
