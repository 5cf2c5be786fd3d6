// The card, its context, memory and modules.
#include "api.h"

#include <algorithm>
#include <cstring>
#include <set>

std::recursive_mutex driver_lock;
bool is_spoilt;

namespace {

constexpr size_t PAGE = 4096, ALIGNMENT = 256;
constexpr char POISON = '\xFF';

std::string last_reason = "no error";
thread_local std::vector<void *> contexts;
std::map<const char *, size_t, std::greater<>> allocations;
size_t allocated_bytes;
std::set<u64> loaded_modules;
u64 module_count;

int setting(const char *name, int otherwise) {
    const char *value = getenv(name);
    return value ? atoi(value) : otherwise;
}

size_t card_bytes() { return size_t(setting("KILN_DOUBLE_MEGABYTES", 16384)) << 20; }

size_t round_up(size_t size, size_t step) { return (size + step - 1) / step * step; }

// An allocation ends as close to an unmapped page as its alignment allows.
size_t lead_of(size_t size) { return PAGE + round_up(size, PAGE) - round_up(size, ALIGNMENT); }

bool is_poison(const char *start, const char *end) {
    return std::all_of(start, end, [](char c) { return c == POISON; });
}

} // namespace

const Card &card() {
    static const int sm = setting("KILN_DOUBLE_SM", 90);
    static const int kibibytes = sm == 75                ? 64
                                 : sm == 80 || sm == 87  ? 163
                                 : sm == 90 || sm == 100 ? 227
                                                         : 99;
    static const Card only = {setting("KILN_DOUBLE_DRIVER", 13000), sm,
                              setting("KILN_DOUBLE_MULTIPROCESSORS", 132), kibibytes << 10};
    return only;
}

int refuse(int code, const std::string &reason) {
    if (!is_spoilt) last_reason = reason;
    return code;
}

int check_context() {
    if (is_spoilt) return LAUNCH_FAILED;
    return contexts.empty() ? refuse(INVALID_CONTEXT, "no context is current") : 0;
}

bool is_loaded(u64 module) { return loaded_modules.count(module); }

bool is_allocated(const void *start, size_t size) {
    auto found = allocations.lower_bound(static_cast<const char *>(start));
    return found != allocations.end() &&
           static_cast<const char *>(start) + size <= found->first + found->second;
}

bool stays_in_allocation(const void *start, size_t size) {
    return !is_allocated(start, 1) || is_allocated(start, size);
}

EXPORT int cuDriverGetVersion(int *version) { return *version = card().driver, 0; }
EXPORT int cuInit(unsigned) { return card().sm ? 0 : refuse(NO_DEVICE, "no device"); }
EXPORT int cuGetErrorString(int, const char **text) { return *text = last_reason.c_str(), 0; }
EXPORT int cuDeviceGetCount(int *count) { return *count = 1, 0; }
EXPORT int cuDeviceGet(int *device, int ordinal) {
    return *device = 0, ordinal ? INVALID_DEVICE : 0;
}
EXPORT int cuDeviceGetName(char *name, int size, int) {
    return snprintf(name, size, "Test double"), 0;
}

EXPORT int cuDeviceGetAttribute(int *value, int attribute, int) {
    const std::map<int, int> values = {{16, card().multiprocessors},
                                       {38, 50 << 20},
                                       {75, card().sm / 10},
                                       {76, card().sm % 10},
                                       {97, card().shared_bytes}};
    REQUIRE(values.count(attribute));
    return *value = values.at(attribute), 0;
}

EXPORT int cuDevicePrimaryCtxRetain(void **context, int) { return *context = &allocations, 0; }
EXPORT int cuCtxGetCurrent(void **context) {
    return *context = contexts.empty() ? nullptr : contexts.back(), 0;
}
EXPORT int cuCtxGetDevice(int *device) {
    return *device = 0, contexts.empty() ? INVALID_CONTEXT : 0;
}
EXPORT int cuCtxPushCurrent_v2(void *context) { return contexts.push_back(context), 0; }

EXPORT int cuCtxPopCurrent_v2(void **context) {
    if (contexts.empty()) return INVALID_CONTEXT;
    cuCtxGetCurrent(context);
    return contexts.pop_back(), 0;
}

EXPORT int cuMemAlloc_v2(char **pointer, size_t size) {
    ENTER();
    UNSAFE();
    REQUIRE(size > 0);
    if (size > card_bytes() - allocated_bytes) return refuse(OUT_OF_MEMORY, "out of memory");
    size_t usable = round_up(size, PAGE);
    char *start = map_pages(usable + 2 * PAGE);
    if (!start) return refuse(OUT_OF_MEMORY, "out of memory");
    protect_pages(start, PAGE, false);
    protect_pages(start + PAGE + usable, PAGE, false);
    memset(start + PAGE, POISON, usable);
    *pointer = start + lead_of(size);
    allocations[*pointer] = size;
    allocated_bytes += size;
    return 0;
}

// Nobody looks at what a free returns, so a write beside an allocation ends the process.
EXPORT int cuMemFree_v2(char *pointer) {
    ENTER();
    UNSAFE();
    REQUIRE(allocations.count(pointer));
    size_t size = allocations[pointer], usable = round_up(size, PAGE);
    char *start = pointer - lead_of(size);
    if (!is_poison(start + PAGE, pointer) || !is_poison(pointer + size, start + PAGE + usable)) {
        fprintf(stderr, "CUDA double: a write beside an allocation of %zu bytes\n", size);
        abort();
    }
    allocations.erase(pointer);
    allocated_bytes -= size;
    return unmap_pages(start, usable + 2 * PAGE), 0;
}

EXPORT int cuMemGetInfo_v2(size_t *unused, size_t *total) {
    ENTER();
    return *total = card_bytes(), *unused = *total - allocated_bytes, 0;
}

EXPORT int cuPointerGetAttribute(int *value, int attribute, const void *pointer) {
    enum { DEVICE_ORDINAL = 9 };
    std::lock_guard held(driver_lock);
    REQUIRE(attribute == DEVICE_ORDINAL && is_allocated(pointer, 1));
    return *value = 0, 0;
}

EXPORT int cuMemHostAlloc(char **pointer, size_t size, unsigned) {
    return cuMemAlloc_v2(pointer, size);
}
EXPORT int cuMemFreeHost(char *pointer) { return cuMemFree_v2(pointer); }

EXPORT int cuModuleLoadData(Module **module, const HostImage *image) {
    ENTER();
    if (memcmp(image->magic, HOST_IMAGE_MAGIC, sizeof image->magic) != 0)
        return refuse(INVALID_IMAGE, "the double runs only what NVRTC's double compiled");
    auto folder = make_own_folder(std::filesystem::temp_directory_path());
    auto path = folder / ("kernel-" + std::to_string(++module_count) + ".image");
    std::ofstream(path, std::ios::binary)
        .write(reinterpret_cast<const char *>(image + 1), std::streamsize(image->size));
    void *library = open_library(path);
    std::error_code is_in_use;
    std::filesystem::remove_all(folder, is_in_use);
    if (!library) return refuse(INVALID_IMAGE, "the module's library does not load");
    auto attach = reinterpret_cast<size_t (*)(HostMachine *)>(find_symbol(library, "host_attach"));
    auto enter = reinterpret_cast<void (*)(const void *)>(find_symbol(library, "host_enter"));
    *module = new Module{library, is_in_use ? folder : "", enter, attach(&machine), module_count};
    loaded_modules.insert(module_count);
    return 0;
}

EXPORT int cuModuleUnload(Module *module) {
    ENTER();
    UNSAFE();
    loaded_modules.erase(module->number);
    close_library(module->library);
    if (!module->folder.empty()) std::filesystem::remove_all(module->folder);
    delete module;
    return 0;
}

EXPORT int cuModuleGetFunction(Module **function, Module *module, const char *name) {
    *function = module;
    return strcmp(name, "kernel") == 0 ? 0 : NOT_FOUND;
}

EXPORT int cuFuncSetAttribute(Module *function, int attribute, int value) {
    enum { DYNAMIC_SHARED_BYTES = 8, CARVEOUT = 9, LARGE_CLUSTERS = 14 };
    ENTER();
    REQUIRE(attribute == DYNAMIC_SHARED_BYTES || attribute == CARVEOUT ||
            attribute == LARGE_CLUSTERS);
    REQUIRE(value <= card().shared_bytes);
    if (attribute == DYNAMIC_SHARED_BYTES) function->most_shared_bytes = value;
    if (attribute == CARVEOUT) function->carveout = value;
    if (attribute == LARGE_CLUSTERS) function->largest_cluster = 16;
    return 0;
}
