/* A plugin of any generation, and what a plan keeps of one. */
#pragma once

#include "plugins.h"

namespace nvinfer1 {
namespace kiln {

enum PluginKind { V2, V2_EXT, V2_IOEXT, V2_DYNAMIC, V3, STOCK };

inline PluginKind kind_of(const IPluginV2 &plugin) {
    return PluginKind(plugin.getTensorRTVersion() >> 24 & 7);
}

class Plugin {
  public:
    Plugin() = default;
    explicit Plugin(IPluginV3 *owned) : v3(owned) {}
    explicit Plugin(IPluginV2 *owned) {
        if (owned) v2.reset(owned, [](IPluginV2 *plugin) { plugin->destroy(); });
    }
    explicit operator bool() const { return v2 || v3; }
    PluginKind kind() const { return v3 ? V3 : kind_of(*v2); }
    Plugin clone() const { return v3 ? Plugin(v3->clone()) : Plugin(v2->clone()); }

    IPluginV2Ext &ext() const { return static_cast<IPluginV2Ext &>(*v2); }
    IPluginV2IOExt &io() const { return static_cast<IPluginV2IOExt &>(*v2); }
    IPluginV2DynamicExt &dynamic() const { return static_cast<IPluginV2DynamicExt &>(*v2); }
    IPluginV3OneCore *core() const { return part<IPluginV3OneCore>(PluginCapabilityType::kCORE); }
    IPluginV3OneBuild *build() const {
        return part<IPluginV3OneBuild>(PluginCapabilityType::kBUILD);
    }
    IPluginV3OneRuntime *runtime() const {
        return part<IPluginV3OneRuntime>(PluginCapabilityType::kRUNTIME);
    }
    bool can_build() const { return v2 || (v3 && core() && build() && runtime()); }
    int32_t output_count() const { return v3 ? build()->getNbOutputs() : v2->getNbOutputs(); }

    std::shared_ptr<IPluginV2> v2;
    std::shared_ptr<IPluginV3> v3;

  private:
    template <typename Part> Part *part(PluginCapabilityType type) const {
        return static_cast<Part *>(v3->getCapabilityInterface(type));
    }
};

inline IPluginCreator *as_v2_creator(IPluginCreatorInterface *creator) {
    bool is_v2 = creator && text(creator->getInterfaceInfo().kind) == "PLUGIN CREATOR_V1";
    return is_v2 ? static_cast<IPluginCreator *>(creator) : nullptr;
}

/* A field that owns its data. */
struct Field {
    std::string name;
    PluginFieldType type;
    int32_t length;
    std::string bytes;

    static size_t width(PluginFieldType type) {
        static const size_t widths[] = {2, 4, 8, 1, 2, 4, 1, sizeof(Dims), 1, 2, 8};
        return size_t(type) < sizeof widths / sizeof *widths ? widths[size_t(type)] : 1;
    }
    static Field of(const PluginField &field) {
        size_t size = field.data && field.length > 0 ? size_t(field.length) * width(field.type) : 0;
        if (field.type >= PluginFieldType::kINT4) size = (size + 1) / 2;
        return Field{text(field.name), field.type, field.length,
                     size ? std::string(static_cast<const char *>(field.data), size) : ""};
    }
    static std::vector<Field> all_of(const PluginFieldCollection *collection) {
        std::vector<Field> fields;
        for (int32_t i = 0; collection && i < collection->nbFields; i++)
            fields.push_back(of(collection->fields[i]));
        return fields;
    }
};

/* Fields as a creator takes them. It points into them. */
struct FieldView : INoCopy {
    explicit FieldView(const std::vector<Field> &fields) {
        for (const Field &field : fields)
            list.emplace_back(field.name.c_str(), field.bytes.data(), field.type, field.length);
        collection.nbFields = count(list), collection.fields = list.data();
    }
    std::vector<PluginField> list;
    PluginFieldCollection collection;
};

/* A plan's bytes for one plugin node: little-endian int64s, and strings led by their lengths. */
struct PluginRecord {
    int64_t kind, input_count, tactic;
    int64_t is_limited; /* its largest shapes were a guess, so a run must check them */
    std::string layer, serialized;
    std::vector<DynamicPluginTensorDesc> tensors; /* the inputs, then the outputs */
    std::vector<Field> fields;

    std::string write() {
        Stream out{true, "", 0, true};
        return code(out), out.bytes;
    }
    bool read(const void *data, size_t size) {
        Stream in{false, std::string(static_cast<const char *>(data), size), 0, true};
        return code(in), in.is_whole && input_count >= 0 && input_count <= count(tensors);
    }

  private:
    struct Stream {
        bool is_writing;
        std::string bytes;
        size_t place;
        bool is_whole;

        template <typename T> void number(T &field) {
            uint64_t value = is_writing ? uint64_t(field) : 0;
            is_whole = is_whole && (is_writing || bytes.size() - place >= 8);
            for (int shift = 0; is_whole && shift < 64; shift += 8) {
                if (is_writing) bytes += char(value >> shift);
                if (!is_writing) value |= uint64_t(uint8_t(bytes[place++])) << shift;
            }
            field = T(value);
        }
        template <typename List> void length(List &list) {
            size_t size = list.size();
            number(size);
            is_whole = is_whole && (is_writing || size <= bytes.size() - place);
            list.resize(is_whole ? size : 0);
        }
        void string(std::string &field) {
            length(field);
            if (is_writing) bytes += field;
            if (!is_writing) field = bytes.substr(place, field.size()), place += field.size();
        }
        void shape(Dims &dims) {
            number(dims.nbDims);
            is_whole = is_whole && is_valid(dims);
            for (int32_t axis = 0; is_whole && axis < dims.nbDims; axis++) number(dims.d[axis]);
        }
    };

    void code(Stream &s) {
        int64_t format = 1;
        s.number(format);
        s.is_whole = s.is_whole && format == 1;
        for (int64_t *field : {&kind, &input_count, &tactic, &is_limited}) s.number(*field);
        s.string(layer);
        s.string(serialized);
        s.length(tensors);
        for (DynamicPluginTensorDesc &tensor : tensors)
            for (Dims *dims : {&tensor.min, &tensor.opt, &tensor.max}) s.shape(*dims);
        s.length(fields);
        for (Field &field : fields) {
            s.string(field.name), s.number(field.type), s.number(field.length);
            s.string(field.bytes);
        }
    }
};

inline PluginTensorDesc describe_tensor(const Dims &dims, kiln_dtype dtype) {
    return PluginTensorDesc{dims, type_of(dtype), TensorFormat::kLINEAR, 1};
}

/* What a plugin allocates from: the program's own CUDA runtime. */
class PluginResources : public IPluginResourceContext, IGpuAllocator {
  public:
    static PluginResources &instance() {
        static PluginResources resources;
        return resources;
    }
    IGpuAllocator *getGpuAllocator() const override { return &instance(); }
    IErrorRecorder *getErrorRecorder() const override { return nullptr; }

  private:
#ifdef KILN_HAS_CUDA_RUNTIME
    void *allocate(uint64_t size, uint64_t, AllocatorFlags) override {
        void *memory = nullptr;
        return cudaMalloc(&memory, size) == cudaSuccess ? memory : nullptr;
    }
    bool deallocate(void *memory) override { return cudaFree(memory) == cudaSuccess; }
#else
    void *allocate(uint64_t, uint64_t, AllocatorFlags) override { return nullptr; }
    bool deallocate(void *) override { return false; }
#endif
};

} // namespace kiln
} // namespace nvinfer1
