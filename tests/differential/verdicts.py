"""Runs a case through Kiln, in a child process, and judges what comes back."""

import dataclasses
import warnings

import numpy as np
from child import Child, LostError
from onnx.reference import ReferenceEvaluator
from oracle import Interpreter, Session
from rounding import difference, rounding_decides_a_shape
from unspecified import UnspecifiedError

import tensorkiln as kiln

FAULTS = ("crash", "hang", "error", "difference")


@dataclasses.dataclass
class Verdict:
    """`kind` is one of FAULTS, or says why there is none.

    "agrees"; "unjudged" if there is no right answer; "settled" if ONNX Runtime differs, but Kiln
    agrees with the graph run node by node, or with ONNX's reference evaluator.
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


def _against(model, feed, actual, expected):
    try:
        found = difference(model, feed, actual, expected)
    except UnspecifiedError as reason:
        return Verdict("unjudged", str(reason))
    return Verdict("difference", found) if found else Verdict("agrees")


def compare(model, feed, actual, expected):
    """The verdict on one run. All of its outputs must agree with one and the same reference."""
    verdict = _against(model, feed, actual, expected)
    if verdict.kind == "agrees":
        return verdict
    try:
        by_node = Interpreter(model.opset_import[0].version).outputs(model.graph, feed)
    except UnspecifiedError:
        return verdict
    second = _against(model, feed, actual, by_node)
    if second.kind == "agrees":
        return Verdict("settled", verdict.detail)
    return verdict if verdict.kind == "difference" else second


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
            found = compare(case.model, feed, actual[run], expected[run])
            if found.kind != "agrees":
                verdict = Verdict(found.kind, f"in run {run}, {found.detail}")
            if found.kind == "difference":
                break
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

        if verdict.kind == "difference" and self(case, evaluate).kind in ("agrees", "settled"):
            return Verdict("settled", verdict.detail)
        return verdict
