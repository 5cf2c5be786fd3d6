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
from ._control_flow import (
    IConditionLayer,
    IIfConditional,
    IIfConditionalBoundaryLayer,
    IIfConditionalInputLayer,
    IIfConditionalOutputLayer,
    IIteratorLayer,
    ILoop,
    ILoopBoundaryLayer,
    ILoopOutputLayer,
    IRecurrenceLayer,
    ITripLimitLayer,
)
from ._enums import (
    ActivationType,
    BoundingBoxFormat,
    BuilderFlag,
    CalibrationAlgoType,
    CumulativeOperation,
    DataType,
    DeviceType,
    DimensionOperation,
    ElementWiseOperation,
    EngineCapability,
    ErrorCode,
    ExecutionContextAllocationStrategy,
    FillOperation,
    GatherMode,
    HardwareCompatibilityLevel,
    InterpolationMode,
    LayerInformationFormat,
    LayerType,
    LoopOutput,
    MatrixOperation,
    MemoryPoolType,
    NetworkDefinitionCreationFlag,
    OnnxParserFlag,
    PaddingMode,
    PluginCapabilityType,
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
    ScatterMode,
    TacticSource,
    TensorFormat,
    TensorIOMode,
    TensorLocation,
    TensorRTPhase,
    TopKOperation,
    TripLimit,
    UnaryOperation,
    WeightsRole,
)
from ._graph import ILayer, ITensor
from ._layers import (
    IActivationLayer,
    IAssertionLayer,
    ICastLayer,
    IConcatenationLayer,
    IConstantLayer,
    IConvolutionLayer,
    ICumulativeLayer,
    IDeconvolutionLayer,
    IDequantizeLayer,
    IEinsumLayer,
    IElementWiseLayer,
    IFillLayer,
    IGatherLayer,
    IGridSampleLayer,
    IIdentityLayer,
    ILRNLayer,
    IMatrixMultiplyLayer,
    INMSLayer,
    INonZeroLayer,
    INormalizationLayer,
    IOneHotLayer,
    IPaddingLayer,
    IParametricReLULayer,
    IPoolingLayer,
    IQuantizeLayer,
    IRaggedSoftMaxLayer,
    IReduceLayer,
    IResizeLayer,
    IReverseSequenceLayer,
    IScaleLayer,
    IScatterLayer,
    ISelectLayer,
    IShapeLayer,
    IShuffleLayer,
    ISliceLayer,
    ISoftMaxLayer,
    ISqueezeLayer,
    ITopKLayer,
    IUnaryLayer,
    IUnsqueezeLayer,
)
from ._network import INetworkDefinition, OnnxParser, ParserError
from ._plugin_bridge import IDimensionExpr, IExprBuilder, IPluginV2Layer, IPluginV3Layer
from ._plugins import (
    DimsExprs,
    DynamicPluginTensorDesc,
    IPluginCreator,
    IPluginCreatorInterface,
    IPluginCreatorV3One,
    IPluginRegistry,
    IPluginV2DynamicExt,
    IPluginV3,
    IPluginV3OneBuild,
    IPluginV3OneCore,
    IPluginV3OneRuntime,
    PluginField,
    PluginFieldCollection,
    PluginTensorDesc,
    get_plugin_registry,
    init_libnvinfer_plugins,
)
from ._refit import OnnxParserRefitter, Refitter
from ._runtime import EngineInspector, ICudaEngine, Runtime

__version__ = "10.16.1"

Dims2 = Dims3 = Dims4 = DimsHW = Permutation = Dims
ResizeMode, SliceMode = InterpolationMode, SampleMode

float32, float16, bfloat16, fp8 = DataType.FLOAT, DataType.HALF, DataType.BF16, DataType.FP8
int4, int8, int32, int64 = DataType.INT4, DataType.INT8, DataType.INT32, DataType.INT64
uint8, bool = DataType.UINT8, DataType.BOOL
