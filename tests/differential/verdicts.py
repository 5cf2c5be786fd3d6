"""Runs a case through Kiln, in a child process, and judges what comes back."""

import dataclasses
import warnings

import numpy as np
from child import Child, LostError
from onnx.reference import ReferenceEvaluator
from oracle import Session
from rounding import difference, rounding_decides_a_shape
from unspecified import UnspecifiedError

import tensorkiln as kiln

FAULTS = ("crash", "hang", "error", "difference")


@dataclasses.dataclass
class Verdict:
    """`kind` is one of FAULTS, or says why there is none.

    "agrees"; "unjudged" if there is no right answer; "settled" if ONNX's reference evaluator sides
    with Kiln against ONNX Runtime.
    """

    kind: str
    detail: str = ""


def run_in_kiln(device, model, feeds, shapes, reloaded, threads, level):
    """Each run's outputs, or an error's message."""
    options = {"device": device, "threads": threads}
    try:
        engine = kiln.build(
            model, shapes=shapes, optimization_level=level, timing_cache="none", **options
        )
        if reloaded:
            engine = kiln.load(engine.to_bytes(), **options)
        return [list(engine.run(feed).values()) for feed in feeds]
    except kiln.Error as failure:
        return str(failure)


class Judge:
    def __init__(self, device, seconds):
        self.device, self.kiln = device, Child(run_in_kiln, seconds)

    def _outputs(self, case):
        arguments = case.model.SerializeToString(), case.feeds, case.shapes()
        level = 3 if case.tuned and self.device == "cpu" else 0
        return self.kiln(self.device, *arguments, case.reloaded, case.threads, level)

    def __call__(self, case, reference=None):
        reference = reference or Session(case.model).run
        try:
            expected = [reference(feed) for feed in case.feeds]
        except UnspecifiedError as reason:
            return Verdict("unjudged", str(reason))
        try:
            actual = self._outputs(case)
        except LostError as loss:
            return Verdict(loss.kind, str(loss))
        if isinstance(actual, str):
            # The remedy for an open size that must be fixed, such as a kernel's, is to give shapes.
            if "must be known when the engine is built" in actual:
                if case.with_ranges:
                    return Verdict("unjudged", f"past a stated limit: {actual}")
                return self(dataclasses.replace(case, with_ranges=True), reference)
            self.kiln.stop()  # a failed kernel spoils its process's CUDA context
            if any(rounding_decides_a_shape(case.model, feed) for feed in case.feeds):
                return Verdict("unjudged", f"within rounding, a shape changes: {actual}")
            return Verdict("error", actual)
        verdict = Verdict("agrees")
        for run, feed in enumerate(case.feeds):
            try:
                found = difference(case.model, feed, actual[run], expected[run])
            except UnspecifiedError as reason:
                verdict = Verdict("unjudged", str(reason))
                continue
            if found:
                return Verdict("difference", f"in run {run}, {found}")
        return verdict

    def appeal(self, case, verdict):
        """Asks ONNX's reference evaluator about a difference."""

        @np.errstate(all="ignore")
        def evaluate(feed):
            try:
                with warnings.catch_warnings(action="ignore"):
                    return list(map(np.asarray, ReferenceEvaluator(case.model).run(None, feed)))
            except Exception as failure:
                raise UnspecifiedError(str(failure)) from None

        if verdict.kind == "difference" and self(case, evaluate).kind == "agrees":
            return Verdict("settled", verdict.detail)
        return verdict
