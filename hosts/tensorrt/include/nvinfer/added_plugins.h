/* Plugins that a program adds to a network as objects. */
#pragma once

#include "registry.h"

#include <mutex>

namespace nvinfer1 {
namespace kiln {

/* Those of one name, version and namespace. A node's attribute "instance" says which is its own. */
class AddedPlugins : public INoCopy {
  public:
    explicit AddedPlugins(const Plugin &like)
        : name(text(like.v3 ? like.core()->getPluginName() : like.v2->getPluginType())),
          version(text(like.v3 ? like.core()->getPluginVersion() : like.v2->getPluginVersion())),
          name_space(
              text(like.v3 ? like.core()->getPluginNamespace() : like.v2->getPluginNamespace())),
          table(plugin_table(name.c_str(), version.c_str(), name_space.c_str())) {
        table.user = this;
        table.describe = [](kiln_plugin_node *node) {
            return contained("it threw an exception", [&] {
                return static_cast<AddedPlugins *>(node->user)->describe(node);
            });
        };
        table.attach = [](void *self, const void *fields, size_t size, void **state) {
            return contained("it threw an exception", [&] {
                return static_cast<AddedPlugins *>(self)->attach(fields, size, state);
            });
        };
    }

    const std::string name, version, name_space;
    kiln_plugin table;
    std::vector<const Plugin *> instances; /* the network's, and so not for after the build */

  private:
    IPluginCreatorInterface *creator() const {
        return ::getPluginRegistry()->getCreator(name.c_str(), version.c_str(), name_space.c_str());
    }

    const char *describe(kiln_plugin_node *node) {
        int64_t instance = int_attribute(*node->layer, "instance", -1);
        if (instance < 0 && (node->user = creator())) return describe_by_creator(node);
        if (!at(instances, instance)) return "no creator is registered for it";
        Plugin plugin = at(instances, instance)->clone();
        PluginBuild build(node, plugin, int32_t(int_attribute(*node->layer, "shape_inputs", 0)));
        const char *refusal = build.describe();
        if (refusal || build.saved.empty() || creator()) return refusal;
        std::lock_guard<std::mutex> lock(mutex_);
        return built_[build.saved] = plugin, nullptr;
    }

    const char *attach(const void *fields, size_t size, void **state) {
        std::lock_guard<std::mutex> lock(mutex_);
        auto found = built_.find(std::string(static_cast<const char *>(fields), size));
        if (found != built_.end())
            return PluginRun::create(nullptr, found->second, fields, size, state);
        return PluginRun::create(creator(), Plugin(), fields, size, state);
    }

    std::mutex mutex_;
    std::map<std::string, Plugin>
        built_; /* by their records, where no creator could restore them */
};

using PluginList = std::vector<std::unique_ptr<AddedPlugins>>;

} // namespace kiln
} // namespace nvinfer1
