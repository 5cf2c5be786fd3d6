"""Builds with `verify_tactics`, which runs every candidate kernel against the reference."""

import logging

import numpy as np

import tensorkiln as kiln
from graphs import onnxruntime_outputs, relative_error

PRECISIONS = ["fp32", "tf32", "fp16", "bf16"]
ERRORS = {"fp32": 2e-5, "tf32": 3e-3, "fp16": 5e-3, "bf16": 4e-2}


class TacticLog(logging.Logger):
    """Collects the tactics that were run or, for a card that is absent, only compiled."""

    def __init__(self):
        super().__init__("tactics")
        self.tactics = {"verified": set(), "compiled": set()}

    def handle(self, record):
        *_, tactic, outcome = ["", *record.getMessage().split(": ")]
        self.tactics.get(outcome, set()).add(tactic)


def build_verified(model, **options):
    log = TacticLog()
    return kiln.build(model, verify_tactics=True, logger=log, **options), log.tactics


def verify(model, inputs, device, precision="fp32", **options):
    """Checks every candidate, then the engine against ONNX Runtime. Returns the tactics tried."""
    engine, tactics = build_verified(model, device=device, precision=precision, **options)
    assert tactics["verified"]
    outputs = engine.run(inputs)
    for name, wanted in onnxruntime_outputs(model, inputs).items():
        if wanted.dtype.kind == "f":
            assert relative_error(outputs[name], wanted) <= ERRORS[precision], name
        elif precision == "fp32":
            np.testing.assert_array_equal(outputs[name], wanted, name, strict=True)
    return tactics["verified"]
