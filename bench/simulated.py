"""The error of a quantisation by itself, to hold an 8-bit engine's error against."""

from pathlib import Path

import numpy as np
from gpu_case import error

import tensorkiln as kiln


def simulated_error(
    model: Path, precision: str, inputs: dict[str, np.ndarray], reference: np.ndarray
) -> float:
    """zoo.error with the same scales and the same layers rounded, but all sums in FP32."""
    engine = kiln.build(
        model,
        device="cuda",
        precision=precision,
        calibration=[inputs],
        simulate_quantization=True,
        optimization_level=0,
    )
    return error(engine.run(inputs)["output"], reference)
