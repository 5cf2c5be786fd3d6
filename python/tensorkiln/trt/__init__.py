"""TensorRT 10's Python API over Kiln: `import tensorkiln.trt as trt`."""

from ._basics import Dims, IHostMemory, ILogger, Logger, Weights, nptype, volume
from ._builder import Builder, IBuilderConfig, IOptimizationProfile, IProgressMonitor, ITimingCache
from ._calibration import (
    IInt8Calibrator,
    IInt8EntropyCalibrator,
    IInt8EntropyCalibrator2,
    IInt8LegacyCalibrator,
    IInt8MinMaxCalibrator,
)
from ._context import IExecutionContext, IOutputAllocator, IProfiler, Profiler
from ._data_layers import (
    ICastLayer,
    IConcatenationLayer,
    IConstantLayer,
    IGatherLayer,
    IIdentityLayer,
    IPaddingLayer,
    IResizeLayer,
    IShapeLayer,
    IShuffleLayer,
    ISliceLayer,
    ISqueezeLayer,
    IUnsqueezeLayer,
)
from ._enums import (
    ActivationType,
    BuilderFlag,
    CalibrationAlgoType,
    DataType,
    DeviceType,
    ElementWiseOperation,
    EngineCapability,
    ErrorCode,
    ExecutionContextAllocationStrategy,
    GatherMode,
    HardwareCompatibilityLevel,
    InterpolationMode,
    LayerInformationFormat,
    LayerType,
    MatrixOperation,
    MemoryPoolType,
    NetworkDefinitionCreationFlag,
    OnnxParserFlag,
    PaddingMode,
    PluginFieldType,
    PoolingType,
    PreviewFeature,
    ProfilingVerbosity,
    QuantizationFlag,
    ReduceOperation,
    ResizeCoordinateTransformation,
    ResizeRoundMode,
    ResizeSelector,
    SampleMode,
    ScaleMode,
    TacticSource,
    TensorFormat,
    TensorIOMode,
    TensorLocation,
    TopKOperation,
    UnaryOperation,
)
from ._graph import ILayer, ITensor
from ._math_layers import (
    IActivationLayer,
    IConvolutionLayer,
    IDeconvolutionLayer,
    IDequantizeLayer,
    IEinsumLayer,
    IElementWiseLayer,
    ILRNLayer,
    IMatrixMultiplyLayer,
    INormalizationLayer,
    IParametricReLULayer,
    IPoolingLayer,
    IQuantizeLayer,
    IReduceLayer,
    IScaleLayer,
    ISelectLayer,
    ISoftMaxLayer,
    ITopKLayer,
    IUnaryLayer,
)
from ._network import INetworkDefinition, OnnxParser, ParserError
from ._plugins import (
    IPluginCreator,
    IPluginRegistry,
    PluginField,
    PluginFieldCollection,
    get_plugin_registry,
    init_libnvinfer_plugins,
)
from ._runtime import EngineInspector, ICudaEngine, Runtime

__version__ = "10.16.1"

Dims2 = Dims3 = Dims4 = DimsHW = Permutation = Dims
ResizeMode, SliceMode = InterpolationMode, SampleMode

float32, float16, bfloat16, fp8 = DataType.FLOAT, DataType.HALF, DataType.BF16, DataType.FP8
int4, int8, int32, int64 = DataType.INT4, DataType.INT8, DataType.INT32, DataType.INT64
uint8, bool = DataType.UINT8, DataType.BOOL
