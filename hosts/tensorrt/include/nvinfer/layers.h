/* The classes of layers. Each setting is an attribute of the layer's node, whose meaning is in
 * src/lower/tensorrt. */
#pragma once

#include "graph.h"

namespace nvinfer1 {

KILN_ENUM(ActivationType, kGELU_TANH, kRELU, kSIGMOID, kTANH, kLEAKY_RELU, kELU, kSELU, kSOFTSIGN,
          kSOFTPLUS, kCLIP, kHARD_SIGMOID, kSCALED_TANH, kTHRESHOLDED_RELU, kGELU_ERF, kGELU_TANH);
KILN_ENUM(BoundingBoxFormat, kCENTER_SIZES, kCORNER_PAIRS, kCENTER_SIZES);
KILN_ENUM(CumulativeOperation, kSUM, kSUM);
KILN_ENUM(ElementWiseOperation, kLESS, kSUM, kPROD, kMAX, kMIN, kSUB, kDIV, kPOW, kFLOOR_DIV, kAND,
          kOR, kXOR, kEQUAL, kGREATER, kLESS);
KILN_ENUM(FillOperation, kRANDOM_NORMAL, kLINSPACE, kRANDOM_UNIFORM, kRANDOM_NORMAL);
KILN_ENUM(GatherMode, kND, kDEFAULT, kELEMENT, kND);
KILN_ENUM(InterpolationMode, kCUBIC, kNEAREST, kLINEAR, kCUBIC);
KILN_ENUM(MatrixOperation, kVECTOR, kNONE, kTRANSPOSE, kVECTOR);
KILN_ENUM(PaddingMode, kCAFFE_ROUND_UP, kEXPLICIT_ROUND_DOWN, kEXPLICIT_ROUND_UP, kSAME_UPPER,
          kSAME_LOWER, kCAFFE_ROUND_DOWN, kCAFFE_ROUND_UP);
KILN_ENUM(PoolingType, kMAX_AVERAGE_BLEND, kMAX, kAVERAGE, kMAX_AVERAGE_BLEND);
KILN_ENUM(ReduceOperation, kAVG, kSUM, kPROD, kMAX, kMIN, kAVG);
KILN_ENUM(ResizeCoordinateTransformation, kHALF_PIXEL, kALIGN_CORNERS, kASYMMETRIC, kHALF_PIXEL);
KILN_ENUM(ResizeRoundMode, kCEIL, kHALF_UP, kHALF_DOWN, kFLOOR, kCEIL);
KILN_ENUM(ResizeSelector, kUPPER, kFORMULA, kUPPER);
KILN_ENUM(RNNDirection, kBIDIRECTION, kUNIDIRECTION, kBIDIRECTION);
KILN_ENUM(RNNGateType, kHIDDEN, kINPUT, kOUTPUT, kFORGET, kUPDATE, kRESET, kCELL, kHIDDEN);
KILN_ENUM(RNNInputMode, kSKIP, kLINEAR, kSKIP);
KILN_ENUM(RNNOperation, kGRU, kRELU, kTANH, kLSTM, kGRU);
KILN_ENUM(SampleMode, kREFLECT, kSTRICT_BOUNDS, kWRAP, kCLAMP, kFILL, kREFLECT,
          kDEFAULT = kSTRICT_BOUNDS);
KILN_ENUM(ScaleMode, kELEMENTWISE, kUNIFORM, kCHANNEL, kELEMENTWISE);
KILN_ENUM(ScatterMode, kND, kELEMENT, kND);
KILN_ENUM(TopKOperation, kMIN, kMAX, kMIN);
KILN_ENUM(UnaryOperation, kISNAN, kEXP, kLOG, kSQRT, kRECIP, kABS, kNEG, kSIN, kCOS, kTAN, kSINH,
          kCOSH, kASIN, kACOS, kATAN, kASINH, kACOSH, kATANH, kCEIL, kFLOOR, kERF, kNOT, kSIGN,
          kROUND, kISINF, kISNAN);
using ResizeMode = InterpolationMode;
using SliceMode = SampleMode;

struct Permutation {
    int32_t order[Dims::MAX_DIMS];
};

/* A getter and a setter for the attribute `key`. `initial` is what the getter gives until then. */
#define KILN_SETTING(Type, Name, key, initial)                                                     \
    void set##Name(Type value) noexcept { put(key, value); }                                       \
    KILN_GETTER(Type, Name, key, initial)
#define KILN_CHECKED_SETTING(Type, Name, key, initial)                                             \
    bool set##Name(Type value) noexcept { return put(key, value), true; }                          \
    KILN_GETTER(Type, Name, key, initial)
#define KILN_GETTER(Type, Name, key, initial)                                                      \
    Type get##Name() const noexcept { return get(key, static_cast<Type>(initial)); }               \
    static_assert(true, "")
#define KILN_WEIGHTS(Name, place)                                                                  \
    void set##Name(Weights weights) noexcept { put_weights(place, weights); }                      \
    Weights get##Name() const noexcept { return get_weights(place); }                              \
    static_assert(true, "")
/* The older name of a setting that ends in Nd. */
#define KILN_TWO_AXES(Name)                                                                        \
    void set##Name(DimsHW value) noexcept { set##Name##Nd(value); }                                \
    DimsHW get##Name() const noexcept {                                                            \
        return DimsHW(get##Name##Nd().d[0], get##Name##Nd().d[1]);                                 \
    }                                                                                              \
    static_assert(true, "")

namespace kiln {

class WindowLayer : public ILayer {
  public:
    KILN_SETTING(Dims, StrideNd, "stride", each_axis(1));
    KILN_SETTING(Dims, PrePadding, "pre_padding", each_axis(0));
    KILN_SETTING(Dims, PostPadding, "post_padding", each_axis(0));
    KILN_SETTING(PaddingMode, PaddingMode, "padding_mode", 0);
    void setPaddingNd(Dims padding) noexcept { setPrePadding(padding), setPostPadding(padding); }
    Dims getPaddingNd() const noexcept { return getPrePadding(); }
    KILN_TWO_AXES(Stride);
    KILN_TWO_AXES(Padding);

  protected:
    Dims each_axis(Size value) const {
        Dims dims = get(getType() == LayerType::kPOOLING ? "window_size" : "kernel_size", Dims());
        return std::fill(dims.d, dims.d + dims.nbDims, value), dims;
    }
};

class KernelLayer : public WindowLayer {
  public:
    KILN_SETTING(Size, NbOutputMaps, "num_output_maps", 0);
    KILN_SETTING(Size, NbGroups, "num_groups", 1);
    KILN_SETTING(Dims, KernelSizeNd, "kernel_size", no_dims());
    KILN_SETTING(Dims, DilationNd, "dilation", each_axis(1));
    KILN_TWO_AXES(KernelSize);
    KILN_TWO_AXES(Dilation);
    KILN_WEIGHTS(KernelWeights, 1);
    KILN_WEIGHTS(BiasWeights, 2);
};

class IndexingLayer : public ILayer {
  public:
    KILN_CHECKED_SETTING(DataType, IndicesType, "indices_type", DataType::kINT32);
};

} // namespace kiln

class IConvolutionLayer : public kiln::KernelLayer {};
class IDeconvolutionLayer : public kiln::KernelLayer {};

class IFullyConnectedLayer : public ILayer {
  public:
    KILN_SETTING(int32_t, NbOutputChannels, "num_output_channels", 0);
    KILN_WEIGHTS(KernelWeights, 1);
    KILN_WEIGHTS(BiasWeights, 2);
};

class IPoolingLayer : public kiln::WindowLayer {
  public:
    KILN_SETTING(PoolingType, PoolingType, "op", 0);
    KILN_SETTING(Dims, WindowSizeNd, "window_size", kiln::no_dims());
    KILN_SETTING(float, BlendFactor, "blend_factor", 0);
    KILN_SETTING(bool, AverageCountExcludesPadding, "average_count_excludes_padding", true);
    KILN_TWO_AXES(WindowSize);
};

class ILRNLayer : public ILayer {
  public:
    KILN_SETTING(kiln::Size, WindowSize, "window_size", 0);
    KILN_SETTING(float, Alpha, "alpha", 0);
    KILN_SETTING(float, Beta, "beta", 0);
    KILN_SETTING(float, K, "k", 0);
};

class IPaddingLayer : public ILayer {
  public:
    KILN_SETTING(Dims, PrePaddingNd, "pre_padding", kiln::no_dims());
    KILN_SETTING(Dims, PostPaddingNd, "post_padding", kiln::no_dims());
    KILN_TWO_AXES(PrePadding);
    KILN_TWO_AXES(PostPadding);
};

class IActivationLayer : public ILayer {
  public:
    KILN_SETTING(ActivationType, ActivationType, "op", 0);
    KILN_SETTING(float, Alpha, "alpha", 0);
    KILN_SETTING(float, Beta, "beta", 0);
};

class IElementWiseLayer : public ILayer {
  public:
    KILN_SETTING(ElementWiseOperation, Operation, "op", 0);
};

class IUnaryLayer : public ILayer {
  public:
    KILN_SETTING(UnaryOperation, Operation, "op", 0);
};

class IScaleLayer : public ILayer {
  public:
    KILN_SETTING(ScaleMode, Mode, "mode", 0);
    KILN_SETTING(int32_t, ChannelAxis, "channel_axis", channel_axis());
    KILN_WEIGHTS(Shift, 1);
    KILN_WEIGHTS(Scale, 2);
    KILN_WEIGHTS(Power, 3);
};

class IMatrixMultiplyLayer : public ILayer {
  public:
    void setOperation(int32_t index, MatrixOperation op) noexcept {
        put(index ? "op1" : "op0", op);
    }
    MatrixOperation getOperation(int32_t index) const noexcept {
        return get(index ? "op1" : "op0", MatrixOperation::kNONE);
    }
    void setTranspose(int32_t index, bool value) noexcept {
        setOperation(index, MatrixOperation(value));
    }
    bool getTranspose(int32_t index) const noexcept {
        return getOperation(index) == MatrixOperation::kTRANSPOSE;
    }
};

class IEinsumLayer : public ILayer {
  public:
    KILN_CHECKED_SETTING(const char *, Equation, "equation", "");
};

class ISoftMaxLayer : public ILayer {
  public:
    KILN_SETTING(uint32_t, Axes, "axes", 1 << channel_axis());
};

class IReduceLayer : public ILayer {
  public:
    KILN_SETTING(ReduceOperation, Operation, "op", 0);
    KILN_SETTING(uint32_t, ReduceAxes, "axes", 0);
    KILN_SETTING(bool, KeepDimensions, "keep_dims", true);
};

class ICumulativeLayer : public ILayer {
  public:
    KILN_CHECKED_SETTING(CumulativeOperation, Operation, "op", 0);
    KILN_SETTING(bool, Exclusive, "exclusive", false);
    KILN_SETTING(bool, Reverse, "reverse", false);
};

class INormalizationLayer : public ILayer {
  public:
    KILN_SETTING(uint32_t, Axes, "axes", 0);
    KILN_SETTING(float, Epsilon, "epsilon", 1e-5);
    KILN_SETTING(kiln::Size, NbGroups, "num_groups", 1);
    KILN_SETTING(DataType, ComputePrecision, "compute_precision",
                 DataType::kFLOAT); /* sums are FP32 */
};

class ICastLayer : public ILayer {
  public:
    KILN_SETTING(DataType, ToType, "to_type", DataType::kFLOAT);
};

class IQuantizeLayer : public ILayer {
  public:
    KILN_SETTING(int32_t, Axis, "axis", -1);
    KILN_SETTING(DataType, ToType, "to_type", DataType::kINT8);
};

class IDequantizeLayer : public ILayer {
  public:
    KILN_SETTING(int32_t, Axis, "axis", -1);
    KILN_SETTING(DataType, ToType, "to_type", DataType::kFLOAT);
};

class IConstantLayer : public ILayer {
  public:
    KILN_SETTING(Dims, Dimensions, "shape", kiln::no_dims());
    KILN_WEIGHTS(Weights, 0);
};

class IFillLayer : public ILayer {
  public:
    KILN_SETTING(Dims, Dimensions, "shape", kiln::no_dims());
    KILN_SETTING(FillOperation, Operation, "operation", 0);
    KILN_SETTING(DataType, ToType, "to_type", DataType::kFLOAT);
    KILN_SETTING(int64_t, AlphaInt64, "alpha", 0);
    KILN_SETTING(int64_t, BetaInt64, "beta", 1);
    void setAlpha(double alpha) noexcept { put_term("alpha", alpha); }
    void setBeta(double beta) noexcept { put_term("beta", beta); }
    double getAlpha() const noexcept { return term("alpha", 0); }
    double getBeta() const noexcept { return term("beta", 1); }

  private:
    /* A float would round a large integer. */
    void put_term(const char *key, double value) {
        value == std::floor(value) && std::fabs(value) < 1e18 ? put(key, int64_t(value))
                                                              : put(key, float(value));
    }
    double term(const char *key, double initial) const {
        const kiln::Setting *found = find(key);
        return !found                ? initial
               : found->ints.empty() ? double(found->floats[0])
                                     : double(found->ints[0]);
    }
};

class IShuffleLayer : public ILayer {
  public:
    KILN_SETTING(Dims, ReshapeDimensions, "reshape_dims", kiln::no_dims());
    KILN_SETTING(bool, ZeroIsPlaceholder, "zero_is_placeholder", true);
    void setFirstTranspose(Permutation order) noexcept { put_order("first_transpose", order); }
    void setSecondTranspose(Permutation order) noexcept { put_order("second_transpose", order); }
    Permutation getFirstTranspose() const noexcept { return order_of("first_transpose"); }
    Permutation getSecondTranspose() const noexcept { return order_of("second_transpose"); }

  private:
    void put_order(const char *key, const Permutation &given) {
        edit(key, KILN_ATTRIBUTE_INTS).ints.assign(given.order, given.order + Dims::MAX_DIMS);
    }
    Permutation order_of(const char *key) const {
        const kiln::Setting *found = find(key);
        Permutation result;
        for (size_t i = 0; i < Dims::MAX_DIMS; i++)
            result.order[i] = found ? int32_t(found->ints[i]) : int32_t(i);
        return result;
    }
};

class IConcatenationLayer : public ILayer {
  public:
    KILN_SETTING(int32_t, Axis, "axis", channel_axis());
};

class ISliceLayer : public ILayer {
  public:
    KILN_SETTING(Dims, Start, "start", kiln::no_dims());
    KILN_SETTING(Dims, Size, "shape", kiln::no_dims());
    KILN_SETTING(Dims, Stride, "stride", kiln::no_dims());
    KILN_SETTING(Dims, Axes, "axes", kiln::no_dims());
    KILN_SETTING(SampleMode, Mode, "mode", 0);
};

class IResizeLayer : public ILayer {
  public:
    KILN_SETTING(InterpolationMode, ResizeMode, "resize_mode", 0);
    KILN_SETTING(ResizeCoordinateTransformation, CoordinateTransformation,
                 "coordinate_transformation", 1);
    KILN_SETTING(ResizeSelector, SelectorForSinglePixel, "selector_for_single_pixel", 0);
    KILN_SETTING(ResizeRoundMode, NearestRounding, "nearest_rounding", ResizeRoundMode::kFLOOR);
    KILN_SETTING(float, CubicCoeff, "cubic_coeff", -0.75);
    KILN_SETTING(bool, ExcludeOutside, "exclude_outside", false);
    KILN_GETTER(Dims, OutputDimensions, "shape", kiln::no_dims());
    void setOutputDimensions(Dims dims) noexcept { forget("scales"), put("shape", dims); }
    void setScales(const float *scales, int32_t nbScales) noexcept {
        forget("shape");
        edit("scales", KILN_ATTRIBUTE_FLOATS)
            .floats.assign(scales, scales + (scales && nbScales > 0 ? nbScales : 0));
    }
    int32_t getScales(int32_t size, float *scales) const noexcept {
        const kiln::Setting *found = find("scales");
        if (!found || (scales && size < kiln::count(found->floats))) return -1;
        if (scales) std::copy(found->floats.begin(), found->floats.end(), scales);
        return kiln::count(found->floats);
    }
    void setAlignCorners(bool aligns) noexcept {
        setCoordinateTransformation(ResizeCoordinateTransformation(!aligns));
    }
    bool getAlignCorners() const noexcept {
        return getCoordinateTransformation() == ResizeCoordinateTransformation::kALIGN_CORNERS;
    }
};

class IGridSampleLayer : public ILayer {
  public:
    KILN_SETTING(InterpolationMode, InterpolationMode, "interpolation_mode",
                 InterpolationMode::kLINEAR);
    KILN_SETTING(bool, AlignCorners, "align_corners", false);
    KILN_CHECKED_SETTING(SampleMode, SampleMode, "sample_mode", SampleMode::kFILL);
};

class IGatherLayer : public ILayer {
  public:
    KILN_SETTING(int32_t, GatherAxis, "axis", 0);
    KILN_SETTING(int32_t, NbElementWiseDims, "num_elementwise_dims", 0);
    KILN_SETTING(GatherMode, Mode, "mode", 0);
};

class IScatterLayer : public ILayer {
  public:
    KILN_SETTING(int32_t, Axis, "axis", 0);
    KILN_SETTING(ScatterMode, Mode, "mode", 0);
};

class IOneHotLayer : public ILayer {
  public:
    KILN_SETTING(int32_t, Axis, "axis", -1);
};

class IReverseSequenceLayer : public ILayer {
  public:
    KILN_SETTING(int32_t, BatchAxis, "batch_axis", 1);
    KILN_SETTING(int32_t, SequenceAxis, "sequence_axis", 0);
};

class ITopKLayer : public kiln::IndexingLayer {
  public:
    KILN_SETTING(TopKOperation, Operation, "op", 0);
    KILN_SETTING(int32_t, K, "k", 0);
    KILN_SETTING(uint32_t, ReduceAxes, "axes", 0);
};

class INMSLayer : public kiln::IndexingLayer {
  public:
    KILN_SETTING(BoundingBoxFormat, BoundingBoxFormat, "bounding_box_format", 0);
    KILN_SETTING(int32_t, TopKBoxLimit, "topk_box_limit", 5000);
};

class IAssertionLayer : public ILayer {
  public:
    KILN_SETTING(const char *, Message, "message", "");
};

class IRNNv2Layer : public ILayer {
  public:
    KILN_GETTER(int32_t, LayerCount, "num_layers", 1);
    KILN_GETTER(int32_t, HiddenSize, "hidden_size", 0);
    KILN_GETTER(int32_t, MaxSeqLength, "max_seq_length", 0);
    KILN_GETTER(RNNOperation, Operation, "op", 0);
    KILN_SETTING(RNNInputMode, InputMode, "input_mode", 0);
    KILN_SETTING(RNNDirection, Direction, "direction", 0);
    void setOperation(RNNOperation op) noexcept {
        put("op", op), set_output_count(op == RNNOperation::kLSTM ? 3 : 2);
    }
    int32_t getDataLength() const noexcept {
        Dims dims = getInput(0)->getDimensions();
        return dims.nbDims > 0 ? int32_t(dims.d[dims.nbDims - 1]) : -1;
    }
    void setHiddenState(ITensor &hidden) noexcept { setInput(1, hidden); }
    void setCellState(ITensor &cell) noexcept { setInput(2, cell); }
    void setSequenceLengths(ITensor &lengths) noexcept { setInput(3, lengths); }
    ITensor *getHiddenState() const noexcept { return getInput(1); }
    ITensor *getCellState() const noexcept { return getInput(2); }
    ITensor *getSequenceLengths() const noexcept { return getInput(3); }
    void setWeightsForGate(int32_t layer, RNNGateType gate, bool isW, Weights weights) noexcept {
        put_weights(place(layer, gate, isW), weights);
    }
    void setBiasForGate(int32_t layer, RNNGateType gate, bool isW, Weights bias) noexcept {
        put_weights(place(layer, gate, isW) + 2, bias);
    }
    Weights getWeightsForGate(int32_t layer, RNNGateType gate, bool isW) const noexcept {
        return get_weights(place(layer, gate, isW));
    }
    Weights getBiasForGate(int32_t layer, RNNGateType gate, bool isW) const noexcept {
        return get_weights(place(layer, gate, isW) + 2);
    }

  private:
    static size_t place(int32_t layer, RNNGateType gate, bool isW) {
        return 4 + (size_t(uint16_t(layer)) * size_t(EnumMax<RNNGateType>()) + size_t(gate)) * 4 +
               !isW;
    }
};

class IPluginV2Layer : public ILayer {
  public:
    IPluginV2 &getPlugin() noexcept { return *plugin_.v2; }
};

class IPluginV3Layer : public ILayer {
  public:
    IPluginV3 &getPlugin() noexcept { return *plugin_.v3; }
};

class IIdentityLayer : public ILayer {};
class INonZeroLayer : public kiln::IndexingLayer {};
class IParametricReLULayer : public ILayer {};
class IRaggedSoftMaxLayer : public ILayer {};
class ISelectLayer : public ILayer {};
class IShapeLayer : public ILayer {};
class ISqueezeLayer : public ILayer {};
class IUnsqueezeLayer : public ILayer {};

} // namespace nvinfer1
