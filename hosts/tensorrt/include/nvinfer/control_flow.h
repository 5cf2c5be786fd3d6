/* Loops and conditionals, which boundary layers outline. */
#pragma once

#include "layers.h"

namespace nvinfer1 {

KILN_ENUM(LoopOutput, kREVERSE, kLAST_VALUE, kCONCATENATE, kREVERSE);
KILN_ENUM(TripLimit, kWHILE, kCOUNT, kWHILE);

class IIfConditional;
class ILoop;

class ILoopBoundaryLayer : public ILayer {
  public:
    ILoop *getLoop() const noexcept { return static_cast<ILoop *>(scope_); }
};

class IRecurrenceLayer : public ILoopBoundaryLayer {};

class ITripLimitLayer : public ILoopBoundaryLayer {
  public:
    KILN_GETTER(TripLimit, TripLimit, "kind", 0);
};

class IIteratorLayer : public ILoopBoundaryLayer {
  public:
    KILN_SETTING(int32_t, Axis, "axis", 0);
    KILN_SETTING(bool, Reverse, "reverse", false);
};

class ILoopOutputLayer : public ILoopBoundaryLayer {
  public:
    KILN_GETTER(LoopOutput, LoopOutput, "kind", 0);
    KILN_SETTING(int32_t, Axis, "axis", 0);
};

class IIfConditionalBoundaryLayer : public ILayer {
  public:
    IIfConditional *getConditional() const noexcept {
        return static_cast<IIfConditional *>(scope_);
    }
};

class IConditionLayer : public IIfConditionalBoundaryLayer {};
class IIfConditionalInputLayer : public IIfConditionalBoundaryLayer {};
class IIfConditionalOutputLayer : public IIfConditionalBoundaryLayer {};

namespace kiln {

class Scope : public INoCopy {
  public:
    Scope(Graph &graph, const std::string &key) : graph_(graph), key_(key), name_(key) {}
    const char *getName() const noexcept { return name_.c_str(); }
    void setName(const char *name) noexcept { name_ = text(name); }

  protected:
    template <typename Layer>
    Layer *add(LayerType type, std::vector<ITensor *> inputs, size_t outputs, int32_t kind = 0) {
        Layer *layer = graph_.add<Layer>(type, std::move(inputs), outputs);
        ILayer &base = *layer;
        base.scope_ = this, base.put("scope", key_.c_str()), base.put("kind", kind);
        return layer;
    }

  private:
    Graph &graph_;
    std::string key_, name_;
};

} // namespace kiln

class ILoop : public kiln::Scope {
  public:
    using Scope::Scope;
    IRecurrenceLayer *addRecurrence(ITensor &initialValue) noexcept {
        return add<IRecurrenceLayer>(LayerType::kRECURRENCE, {&initialValue}, 1);
    }
    ITripLimitLayer *addTripLimit(ITensor &tensor, TripLimit limit) noexcept {
        return add<ITripLimitLayer>(LayerType::kTRIP_LIMIT, {&tensor}, 0, int32_t(limit));
    }
    IIteratorLayer *addIterator(ITensor &tensor, int32_t axis = 0, bool reverse = false) noexcept {
        auto *layer = add<IIteratorLayer>(LayerType::kITERATOR, {&tensor}, 1);
        return layer->setAxis(axis), layer->setReverse(reverse), layer;
    }
    ILoopOutputLayer *addLoopOutput(ITensor &tensor, LoopOutput outputKind,
                                    int32_t axis = 0) noexcept {
        auto *layer =
            add<ILoopOutputLayer>(LayerType::kLOOP_OUTPUT, {&tensor}, 1, int32_t(outputKind));
        return layer->setAxis(axis), layer;
    }
};

class IIfConditional : public kiln::Scope {
  public:
    using Scope::Scope;
    IConditionLayer *setCondition(ITensor &condition) noexcept {
        return add<IConditionLayer>(LayerType::kCONDITION, {&condition}, 0);
    }
    IIfConditionalInputLayer *addInput(ITensor &input) noexcept {
        return add<IIfConditionalInputLayer>(LayerType::kCONDITIONAL_INPUT, {&input}, 1);
    }
    IIfConditionalOutputLayer *addOutput(ITensor &ifTrue, ITensor &ifFalse) noexcept {
        return add<IIfConditionalOutputLayer>(LayerType::kCONDITIONAL_OUTPUT, {&ifTrue, &ifFalse},
                                              1);
    }
};

} // namespace nvinfer1
