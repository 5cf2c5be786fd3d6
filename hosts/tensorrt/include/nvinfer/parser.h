/* What the parsers share: they give a network the model that the C library has read. */
#pragma once

#include "network.h"

namespace nvinfer1 {
namespace kiln {

class Parser : public INoCopy {
  protected:
    /* With `marks_outputs` false, the program chooses them. */
    static bool adopt(Graph &graph, NetworkHandle model, bool marks_outputs) {
        if (!graph.tensors_.empty())
            return graph.refuse("parsing a model into a network that is not empty");
        graph.handle_ = std::move(model);
        const kiln_network *network = graph.handle_.get();
        kiln_tensor signature;
        const char *name;
        for (size_t i = 0; (name = kiln_network_input(network, i, &signature)); i++) {
            ITensor *input = graph.tensor_named(name);
            graph.inputs_.push_back(input), input->declared_ = signature;
            for (int32_t axis = 0; axis < signature.rank; axis++)
                if (const char *size = kiln_network_size_name(network, i, axis))
                    input->size_names_[axis] = size;
        }
        for (size_t i = 0; marks_outputs && (name = kiln_network_output(network, i)); i++)
            graph.outputs_.push_back(graph.tensor_named(name));
        while (const kiln_network_layer *node = kiln_network_layer_at(network, graph.node_count_))
            add_layer(graph, *node);
        return true;
    }

    /* A Caffe or UFF input, whose first axis is the batch. */
    static bool declare(ITensor &input, const Dims &with_batch) {
        Dims dims = with_batch;
        if (input.graph_.batch_axes_ && dims.nbDims > 0)
            std::copy(dims.d + 1, dims.d + dims.nbDims--, dims.d);
        return input.declare(input.declared_.dtype, dims);
    }
    static Dims declared(const ITensor &input) { return dims_of(input.declared_); }

    static ITensor *find(const Graph &graph, const std::string &name) {
        auto found = graph.by_key_.find(name);
        return found == graph.by_key_.end() ? nullptr : found->second;
    }

    /* Such programs pass and expect 32 bits, where TensorRT had no wider type. */
    static void narrow_ports(Graph &graph) {
        for (auto *ports : {&graph.inputs_, &graph.outputs_})
            for (ITensor *port : *ports) {
                kiln_tensor signature;
                if (NV_TENSORRT_MAJOR < 10 && graph.infer(*port, signature) &&
                    signature.dtype == KILN_INT64)
                    port->outer_ = KILN_INT32;
            }
    }

  private:
    static void add_layer(Graph &graph, const kiln_network_layer &node) {
        std::string kind = kiln_trt_layer_kind(node.type);
        int32_t type = 0;
        while (type + 1 < EnumMax<LayerType>() && node_type_of(LayerType(type)) != kind) type++;
        auto layer = std::make_shared<ILayer>();
        layer->graph_ = &graph, layer->type_ = LayerType(type), layer->name_ = node.name;
        layer->is_parsed_ = true, layer->index_ = graph.layers_.size(),
        layer->node_ = graph.node_count_++;
        for (size_t i = 0; i < node.input_count; i++)
            layer->inputs_.push_back(*node.inputs[i] ? graph.tensor_named(node.inputs[i])
                                                     : nullptr);
        for (size_t i = 0; i < node.output_count; i++)
            if (*node.outputs[i]) layer->outputs_.push_back(graph.tensor_named(node.outputs[i]));
        graph.owned_.push_back(layer), graph.layers_.push_back(layer.get());
    }
};

} // namespace kiln
} // namespace nvinfer1
