/* The plugin registry. Its entries are kept by the C library, so that one registry serves every
 * library and language in the process. */
#pragma once

#include "plugin_build.h"
#include "plugin_run.h"

namespace nvinfer1 {
namespace kiln {

/* Marks the registry's entries whose `user` is a creator of this version's. */
inline const char *creator_tag() {
    return NV_TENSORRT_MAJOR >= 10  ? "nvinfer1 10"
           : NV_TENSORRT_MAJOR >= 8 ? "nvinfer1 8"
                                    : "nvinfer1 7";
}

inline kiln_plugin plugin_table(const char *name, const char *version, const char *name_space) {
    kiln_plugin table = kiln_plugin();
    table.struct_size = sizeof table;
    table.name = name, table.version = version, table.name_space = name_space;
    table.run_cpu = table.run_cuda = PluginRun::run;
    table.destroy = PluginRun::destroy;
    return table;
}

/* A stock plugin is only its fields, which become the attributes of a built-in operator. */
class StockPlugin final : public IPluginV2Ext {
  public:
    StockPlugin(const char *type, int32_t outputs, std::vector<Field> given)
        : fields(std::move(given)), type_(type), outputs_(outputs) {}
    int32_t getTensorRTVersion() const override {
        return STOCK << 24 | int32_t(NV_TENSORRT_VERSION);
    }
    const char *getPluginType() const override { return type_; }
    const char *getPluginVersion() const override { return "1"; }
    const char *getPluginNamespace() const override { return ""; }
    void setPluginNamespace(const char *) override {}
    int32_t getNbOutputs() const override { return outputs_; }
    IPluginV2Ext *clone() const override { return new StockPlugin(*this); }
    void destroy() override { delete this; }

    /* It cannot be used outside a network. */
    Dims getOutputDimensions(int32_t, const Dims *, int32_t) override { return no_dims(); }
    DataType getOutputDataType(int32_t, const DataType *, int32_t) const override {
        return DataType::kFLOAT;
    }
    bool isOutputBroadcastAcrossBatch(int32_t, const bool *, int32_t) const override {
        return false;
    }
    bool canBroadcastInputAcrossBatch(int32_t) const override { return false; }
    KILN_REPLACED_FORMAT_METHODS;
    int32_t initialize() override { return 1; }
    void terminate() override {}
    size_t getWorkspaceSize(int32_t) const override { return 0; }
    int32_t enqueue(int32_t, const void *const *, OutputAddresses, void *, cudaStream_t) override {
        return 1;
    }
    size_t getSerializationSize() const override { return 0; }
    void serialize(void *) const override {}

    std::vector<Field> fields;

  private:
    const char *type_;
    int32_t outputs_;
};

class StockCreator final : public IPluginCreator {
  public:
    StockCreator(const char *type, int32_t version, int32_t outputs)
        : type_(type), version_(std::to_string(version)), outputs_(outputs) {}
    const char *getPluginName() const override { return type_; }
    const char *getPluginVersion() const override { return version_.c_str(); }
    const char *getPluginNamespace() const override { return ""; }
    void setPluginNamespace(const char *) override {}
    const PluginFieldCollection *getFieldNames() override { return &no_fields_; }
    IPluginV2 *createPlugin(const char *, const PluginFieldCollection *fc) override {
        return new StockPlugin(type_, outputs_, Field::all_of(fc));
    }
    IPluginV2 *deserializePlugin(const char *, const void *, size_t) override { return nullptr; }

    static std::vector<StockCreator> &all() {
        static std::vector<StockCreator> creators = [] {
            std::vector<StockCreator> list;
            int32_t version, outputs;
            while (const char *type = kiln_trt_stock_plugin(list.size(), &version, &outputs))
                list.emplace_back(type, version, outputs);
            return list;
        }();
        return creators;
    }

  private:
    const char *type_;
    std::string version_;
    int32_t outputs_;
    PluginFieldCollection no_fields_ = PluginFieldCollection();
};

} // namespace kiln

class IPluginRegistry : public kiln::Reporter {
  public:
    using PluginLibraryHandle = void *;
    IPluginRegistry() : Reporter(static_cast<ILogger *>(nullptr)) {}

    bool registerCreator(IPluginCreatorInterface &creator, const char *pluginNamespace) noexcept {
        IPluginCreator *v2 = kiln::as_v2_creator(&creator);
        auto *v3 = v2 ? nullptr : static_cast<IPluginCreatorV3One *>(&creator);
        kiln_plugin table = kiln::plugin_table(v2 ? v2->getPluginName() : v3->getPluginName(),
                                               v2 ? v2->getPluginVersion() : v3->getPluginVersion(),
                                               pluginNamespace);
        table.user = &creator, table.user_type = kiln::creator_tag();
        table.describe = [](kiln_plugin_node *node) {
            return kiln::contained("it threw an exception",
                                   [&] { return kiln::describe_by_creator(node); });
        };
        table.attach = [](void *user, const void *fields, size_t size, void **state) {
            return kiln::contained("it threw an exception", [&] {
                return kiln::PluginRun::create(static_cast<IPluginCreatorInterface *>(user),
                                               kiln::Plugin(), fields, size, state);
            });
        };
        if (kiln_plugin_register(&table, nullptr) != KILN_OK) return false;
        const kiln_plugin *entry = entry_of(creator);
        if (v2 && entry) v2->setPluginNamespace(entry->name_space); /* plugins keep the pointer */
        return true;
    }
    bool deregisterCreator(const IPluginCreatorInterface &creator) noexcept {
        const kiln_plugin *entry = entry_of(creator);
        return kiln_plugin_deregister(entry), entry != nullptr;
    }

    IPluginCreatorInterface *getCreator(const char *pluginName, const char *pluginVersion,
                                        const char *pluginNamespace = "") noexcept {
        std::string name = kiln::text(pluginName), version = kiln::text(pluginVersion);
        const kiln_plugin *entry;
        for (size_t i = 0; (entry = kiln_plugin_registered(i)); i++)
            if (is_creator(*entry) && name == entry->name && version == entry->version &&
                kiln::text(pluginNamespace) == entry->name_space)
                return static_cast<IPluginCreatorInterface *>(entry->user);
        for (kiln::StockCreator &stock : kiln::StockCreator::all())
            if (name == stock.getPluginName() && version == stock.getPluginVersion()) return &stock;
        return nullptr;
    }
    IPluginCreator *getPluginCreator(const char *pluginName, const char *pluginVersion,
                                     const char *pluginNamespace = "") noexcept {
        return kiln::as_v2_creator(getCreator(pluginName, pluginVersion, pluginNamespace));
    }

    IPluginCreatorInterface *const *getAllCreators(int32_t *numCreators) const noexcept {
        static thread_local std::vector<IPluginCreatorInterface *> list;
        list.clear();
        const kiln_plugin *entry;
        for (size_t i = 0; (entry = kiln_plugin_registered(i)); i++)
            if (is_creator(*entry))
                list.push_back(static_cast<IPluginCreatorInterface *>(entry->user));
        for (kiln::StockCreator &stock : kiln::StockCreator::all()) list.push_back(&stock);
        if (numCreators) *numCreators = kiln::count(list);
        return list.data();
    }
    IPluginCreatorInterface *const *getAllCreatorsRecursive(int32_t *numCreators) noexcept {
        return getAllCreators(numCreators);
    }
    IPluginCreator *const *getPluginCreatorList(int32_t *numCreators) const noexcept {
        static thread_local std::vector<IPluginCreator *> list;
        list.clear();
        int32_t total;
        IPluginCreatorInterface *const *all = getAllCreators(&total);
        for (int32_t i = 0; i < total; i++)
            if (IPluginCreator *v2 = kiln::as_v2_creator(all[i])) list.push_back(v2);
        if (numCreators) *numCreators = kiln::count(list);
        return list.data();
    }

    /* Takes the creators that the library registers as it loads, and those of its `getCreators`. */
    PluginLibraryHandle loadLibrary(const char *pluginPath) noexcept {
        void *function = nullptr;
        kiln_error error;
        if (kiln_plugin_open_library(pluginPath, "getCreators", &function, &error) != KILN_OK) {
            if (ILogger *logger = ::getLogger())
                logger->log(ILogger::Severity::kERROR, error.message);
            return nullptr;
        }
        IPluginCreatorInterface *const *(*getCreators)(int32_t &);
        std::memcpy(&getCreators, &function, sizeof function);
        int32_t total = 0;
        IPluginCreatorInterface *const *creators = function ? getCreators(total) : nullptr;
        for (int32_t i = 0; i < total; i++) {
            IPluginCreator *v2 = kiln::as_v2_creator(creators[i]);
            std::string name_space = kiln::text(
                v2 ? v2->getPluginNamespace()
                   : static_cast<IPluginCreatorV3One *>(creators[i])->getPluginNamespace());
            registerCreator(*creators[i], name_space.c_str());
        }
        return function ? function : this;
    }
    /* A library stays loaded, since engines may use it. */
    void deregisterLibrary(PluginLibraryHandle) noexcept {}
    bool isParentSearchEnabled() const { return true; }
    void setParentSearchEnabled(bool) {}

  private:
    static bool is_creator(const kiln_plugin &entry) {
        return entry.user_type && !std::strcmp(entry.user_type, kiln::creator_tag());
    }
    static const kiln_plugin *entry_of(const IPluginCreatorInterface &creator) {
        const kiln_plugin *entry;
        for (size_t i = 0; (entry = kiln_plugin_registered(i)) && entry->user != &creator;) i++;
        return entry;
    }
};

} // namespace nvinfer1

extern "C" inline nvinfer1::IPluginRegistry *getPluginRegistry() noexcept {
    static nvinfer1::IPluginRegistry registry;
    return &registry;
}

namespace nvinfer1 {

inline IPluginRegistry *getBuilderPluginRegistry(EngineCapability) noexcept {
    return ::getPluginRegistry();
}

template <typename T> class PluginRegistrar {
  public:
    PluginRegistrar() { ::getPluginRegistry()->registerCreator(instance_, ""); }
    ~PluginRegistrar() { ::getPluginRegistry()->deregisterCreator(instance_); }

  private:
    T instance_{};
};

} // namespace nvinfer1

#define REGISTER_TENSORRT_PLUGIN(name)                                                             \
    static nvinfer1::PluginRegistrar<name> pluginRegistrar##name {}
