"""Building: TensorRT's config and profiles as Kiln's options."""

import contextlib
import functools
import logging
from collections.abc import Sequence
from typing import Any

from .._config import Config
from .._engine import open_plan
from .._library import Error, encode, library
from .._plans import build_plan
from ._basics import Dims, Flags, IHostMemory, Reporter, Scoped, fails_with
from ._calibration import IInt8Calibrator, scale_in, set_calibrator, stated_scales, with_scales
from ._enums import (
    KILN_TYPES,
    BuilderFlag,
    DataType,
    DeviceType,
    EngineCapability,
    HardwareCompatibilityLevel,
    MemoryPoolType,
    NetworkDefinitionCreationFlag,
    PreviewFeature,
    ProfilingVerbosity,
    QuantizationFlag,
    TensorLocation,
)
from ._formats import Layout
from ._graph import Graph, ITensor
from ._network import INetworkDefinition
from ._runtime import ICudaEngine

_LAYER_PRECISIONS = {
    DataType.FLOAT: "fp32",
    DataType.HALF: "fp16",
    DataType.BF16: "bf16",
    DataType.INT8: "int8",
    DataType.FP8: "fp8",
}


class IOptimizationProfile:
    def __init__(self) -> None:
        self._shapes: dict[str, list[Dims]] = {}
        self._values: dict[str, list[Dims]] = {}

    def set_shape(
        self, input: str, min: Sequence[int], opt: Sequence[int], max: Sequence[int]
    ) -> None:
        low, usual, high = shapes = [Dims(min), Dims(opt), Dims(max)]
        if not len(low) == len(usual) == len(high) or not all(
            0 <= a <= b <= c for a, b, c in zip(*shapes, strict=True)
        ):
            raise RuntimeError(
                f'the shapes of "{input}" must have one rank, and 0 <= min <= opt <= max, '
                f"but are {low}, {usual} and {high}"
            )
        self._shapes[input] = shapes

    def get_shape(self, input: str) -> list[Dims]:
        return self._shapes.get(input, [])

    def set_shape_input(
        self, input: str, min: Sequence[int], opt: Sequence[int], max: Sequence[int]
    ) -> None:
        """Only recorded: Kiln needs no bounds on the values in a shape tensor."""
        self._values[input] = [Dims(min), Dims(opt), Dims(max)]

    def get_shape_input(self, input: str) -> list[Dims]:
        return self._values.get(input, [])


class ITimingCache(Scoped):
    def __init__(self, content: bytes) -> None:
        self._content = content

    def serialize(self) -> IHostMemory:
        return IHostMemory(self._content)

    def combine(self, input_cache: "ITimingCache", ignore_mismatch: bool) -> bool:
        """A cache is a heading and then a line for each timing. Another builder's is left out."""
        ours = [
            c._content for c in (self, input_cache) if c._content.startswith(b"kiln timing cache")
        ]
        self._content = b"".join(dict.fromkeys(b"".join(ours).splitlines(keepends=True)))
        return True

    def reset(self) -> bool:
        self._content = b""
        return True


class IProgressMonitor:
    def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
        pass

    def step_complete(self, phase_name: str, step: int) -> bool:
        return True

    def phase_finish(self, phase_name: str) -> None:
        pass


class _Phases:
    """Tells a monitor of Kiln's stages."""

    def __init__(self, monitor: IProgressMonitor) -> None:
        self._monitor = monitor
        self._stage: str | None = None

    def __call__(self, stage: str, done: int, total: int) -> None:
        if stage != self._stage:
            self.finish()
            self._stage = stage
            self._monitor.phase_start(stage, None, total)
        if done and not self._monitor.step_complete(stage, done - 1):
            raise Error("the progress monitor cancelled the build")

    def finish(self) -> None:
        if self._stage is not None:
            self._monitor.phase_finish(self._stage)


class IBuilderConfig(Scoped, Flags):
    """Settings that only steer TensorRT's own search are kept and have no effect."""

    flags = 1 << int(BuilderFlag.TF32)
    builder_optimization_level = 3
    int8_calibrator: IInt8Calibrator | None = None
    progress_monitor: IProgressMonitor | None = None
    default_device_type = DeviceType.GPU
    DLA_core = -1
    profiling_verbosity = ProfilingVerbosity.LAYER_NAMES_ONLY
    engine_capability = EngineCapability.STANDARD
    hardware_compatibility_level = HardwareCompatibilityLevel.NONE
    avg_timing_iterations = 1
    max_aux_streams = -1

    def __init__(self) -> None:
        self._profiles: list[IOptimizationProfile] = []
        self._calibration_profile: IOptimizationProfile | None = None
        self._timing_cache: ITimingCache | None = None
        self._unused: dict[object, Any] = {}

    @property
    def num_optimization_profiles(self) -> int:
        return len(self._profiles)

    def add_optimization_profile(self, profile: IOptimizationProfile) -> int:
        self._profiles.append(profile)
        return len(self._profiles) - 1

    def set_calibration_profile(self, profile: IOptimizationProfile) -> bool:
        self._calibration_profile = profile
        return True

    def get_calibration_profile(self) -> IOptimizationProfile | None:
        return self._calibration_profile

    def create_timing_cache(self, serialized_timing_cache: Any) -> ITimingCache:
        return ITimingCache(bytes(serialized_timing_cache))

    def set_timing_cache(self, cache: ITimingCache, ignore_mismatch: bool) -> bool:
        self._timing_cache = cache
        return True

    def get_timing_cache(self) -> ITimingCache | None:
        return self._timing_cache

    def set_memory_pool_limit(self, pool: MemoryPoolType, pool_size: int) -> None:
        self._unused[pool] = pool_size

    def get_memory_pool_limit(self, pool: MemoryPoolType) -> int:
        return int(self._unused.get(pool, 0))

    def set_tactic_sources(self, tactic_sources: int) -> bool:
        self._unused["tactic sources"] = tactic_sources
        return True

    def get_tactic_sources(self) -> int:
        return int(self._unused.get("tactic sources", 0))

    def set_preview_feature(self, feature: PreviewFeature, enable: bool) -> None:
        self._unused[feature] = enable

    def get_preview_feature(self, feature: PreviewFeature) -> bool:
        return bool(self._unused.get(feature))

    def set_quantization_flag(self, flag: QuantizationFlag) -> None:
        self._unused[flag] = True

    def get_quantization_flag(self, flag: QuantizationFlag) -> bool:
        return flag in self._unused


def _precision(network: INetworkDefinition, config: IBuilderConfig) -> str:
    floats = "tf32" if config.get_flag(BuilderFlag.TF32) else "fp32"
    if network.get_flag(NetworkDefinitionCreationFlag.STRONGLY_TYPED):
        return floats
    if config.get_flag(BuilderFlag.FP16):
        floats = "fp16"
    elif config.get_flag(BuilderFlag.BF16):
        floats = "bf16"
    if config.get_flag(BuilderFlag.INT8):
        return f"{floats}+int8"
    has_scales = network._graph.has_own_scales or stated_scales(network._graph)
    is_fp8 = config.get_flag(BuilderFlag.FP8) and (has_scales or config.int8_calibrator)
    return f"{floats}+fp8" if is_fp8 else floats


def _lay_out_edges(graph: Graph) -> None:
    """Linear where that is allowed."""
    for tensor in graph.inputs + graph.outputs:
        library.kiln_trt_set_format(graph.handle, encode(tensor.name), _format_of(tensor))
        if tensor.location is not TensorLocation.DEVICE:
            raise Error(f'"{tensor.name}" can only be in device memory; leave its location')


def _format_of(tensor: ITensor) -> int:
    return (tensor.allowed_formats & -tensor.allowed_formats).bit_length() - 1


def _stored_shapes(graph: Graph, profile: IOptimizationProfile) -> dict[str, list[Dims]]:
    formats = {tensor.name: _format_of(tensor) for tensor in graph.inputs}
    return {
        name: [Layout.for_shape(formats.get(name, 0), shape).stored(shape) for shape in shapes]
        for name, shapes in profile._shapes.items()
    }


class _CalibratedError(Exception):
    """Stops a build that was begun only to calibrate."""


def _options(network: INetworkDefinition, config: IBuilderConfig) -> dict[str, Any]:
    if config.default_device_type is DeviceType.DLA:
        raise Error("Kiln does not run on the DLA; leave default_device_type as GPU")
    options: dict[str, Any] = {
        "precision": _precision(network, config),
        "shapes": [_stored_shapes(network._graph, profile) for profile in config._profiles],
        "optimization_level": config.builder_optimization_level,
    }
    flags = ("REFIT", "REFIT_IDENTICAL", "REFIT_INDIVIDUAL", "STRIP_PLAN")
    options["refittable"] = any(config.get_flag(BuilderFlag[flag]) for flag in flags)
    constraints = BuilderFlag.OBEY_PRECISION_CONSTRAINTS, BuilderFlag.PREFER_PRECISION_CONSTRAINTS
    if any(map(config.get_flag, constraints)):
        options["layer_precision"] = {
            layer.name: _LAYER_PRECISIONS[layer.precision]
            for layer in network._graph.layers
            if layer.precision in _LAYER_PRECISIONS
        }
    if config.get_flag(BuilderFlag.SPARSE_WEIGHTS):
        options["sparsity"] = "enable"
    if config.get_flag(BuilderFlag.DISABLE_TIMING_CACHE):
        options["timing_cache"] = "none"
    return options


class Builder(Reporter):
    platform_has_fast_fp16 = True
    platform_has_fast_int8 = True
    platform_has_tf32 = True
    num_DLA_cores = 0  # noqa: N815
    max_threads: int | None = None
    _network_class = INetworkDefinition
    _engine_class = ICudaEngine

    def create_network(self, flags: int = 0) -> INetworkDefinition:
        return self._network_class(int(flags))

    def create_builder_config(self) -> IBuilderConfig:
        return IBuilderConfig()

    def create_optimization_profile(self) -> IOptimizationProfile:
        return IOptimizationProfile()

    @fails_with(False)
    def is_network_supported(self, network: INetworkDefinition, config: IBuilderConfig) -> bool:
        library.kiln_network_infer(network._graph.finished(), None, None)
        return True

    @fails_with(None)
    def build_serialized_network(
        self, network: INetworkDefinition, config: IBuilderConfig
    ) -> IHostMemory:
        return self._build(network, config)

    @fails_with(None)
    def build_engine_with_config(
        self, network: INetworkDefinition, config: IBuilderConfig
    ) -> ICudaEngine:
        """By way of a plan, since the caller may change its weights once the build is over."""
        settings = Config({}, self._log)
        for supplier in network._graph.suppliers.values():
            library.kiln_config_add_plugin(settings, supplier.table)
        plan = open_plan(self._build(network, config), settings)
        return self._engine_class(plan, self.logger, network._graph.suppliers)

    def _build(self, network: INetworkDefinition, config: IBuilderConfig) -> IHostMemory:
        self._log(logging.INFO, f"Building with TensorKiln {library.kiln_version().decode()}")
        graph = network._graph
        _lay_out_edges(graph)
        options = {**_options(network, config), "threads": self.max_threads}
        has_eight_bits = "+" in options["precision"]
        if config.get_flag(BuilderFlag.FP8) and not has_eight_bits and not graph.has_own_scales:
            self._log(logging.WARNING, "FP8 needs Q/DQ layers, dynamic ranges or a calibrator")
        edges = graph.quantized_edges(config.get_flag(BuilderFlag.INT8))
        phases = _Phases(config.progress_monitor) if config.progress_monitor else None
        settings = Config(options, self._log, phases)
        scales = b""
        if has_eight_bits and config.int8_calibrator:
            scales = self._calibrate(graph, config, options, edges)
        if (stated := stated_scales(graph)) or scales:
            scales = with_scales(scales, stated)
            if has_eight_bits:
                settings.set_cache(library.kiln_config_set_calibration_cache, scales)
        handle = graph.finished()
        for tensor in edges:
            scale = scale_in(scales, tensor.name)
            library.kiln_network_set_scale(handle, encode(tensor.name), scale)
        if (cache := config._timing_cache) is not None:
            keep = functools.partial(setattr, cache, "_content")
            settings.set_cache(library.kiln_config_set_timing_cache, cache._content, keep)
        plan = build_plan(handle, settings, IHostMemory)
        if phases:
            phases.finish()
        return plan

    def _calibrate(
        self,
        graph: Graph,
        config: IBuilderConfig,
        options: dict[str, Any],
        edges: list[ITensor],
    ) -> bytes:
        """The calibrator's cache, made now if it has none. That comes before the build proper,
        since stated ranges override it, and INT8 inputs and outputs take their scales from it."""
        calibrator = config.int8_calibrator
        assert calibrator
        if cache := bytes(calibrator.read_calibration_cache() or b""):
            return cache
        if graph.has_own_scales:
            self._log(logging.WARNING, "the model has its own scales, so it is not calibrated")
            return b""
        phases = _Phases(config.progress_monitor or IProgressMonitor())
        made: list[bytes] = []

        def stop_when_done(stage: str, done: int, total: int) -> None:
            if made:
                raise _CalibratedError
            phases(stage, done, total)

        settings = Config(options, self._log, stop_when_done)
        settings.set_cache(library.kiln_config_set_calibration_cache, b"", made.append)
        profile = config._calibration_profile or next(iter(config._profiles), None)
        set_calibrator(settings, calibrator, _stored_shapes(graph, profile) if profile else {})
        handle = graph.finished()
        for tensor in set(edges).intersection(graph.inputs):  # batches hold real values
            library.kiln_network_convert_input(
                handle, encode(tensor.name), KILN_TYPES[DataType.FLOAT]
            )
        with contextlib.suppress(_CalibratedError):
            settings.make_engine(library.kiln_build, handle)
        phases.finish()
        for cache in made:
            calibrator.write_calibration_cache(memoryview(cache))
        return cache
