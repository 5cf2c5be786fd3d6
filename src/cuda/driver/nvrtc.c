#include "cuda/driver/nvrtc.h"

#include "base/os.h"
#include "base/text.h"

#include <dlfcn.h>
#include <glob.h>
#include <stdlib.h>
#include <string.h>

enum { OLDEST_NVRTC = 11080 };

static const char *const sonames[] = {"libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so.11.2"};

typedef struct {
    kiln_arena *arena;
    const kiln_target *target;
    kiln_text refusals;
    kiln_nvrtc found;
} search;

typedef KILN_LIST(const char *) path_list;

/* Matches of `pattern` under a folder whose own name is taken literally. */
static path_list matches(kiln_arena *arena, const char *folder, const char *pattern) {
    kiln_text escaped = {.arena = arena};
    for (const char *at = folder; *at; at++)
        kiln_append(&escaped, "%s%c", strchr("*?[{,}\\", *at) ? "\\" : "", *at);
    kiln_append(&escaped, "/%s", pattern);
    glob_t *listing = KILN_NEW(arena, glob_t, 1);
    path_list paths = {0};
    if (glob(escaped.data, GLOB_BRACE, NULL, listing)) return paths;
    kiln_arena_defer(arena, (void (*)(void *))globfree, listing);
    return (path_list){(const char **)listing->gl_pathv, listing->gl_pathc};
}

static const char *folder_of(kiln_arena *arena, const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? kiln_string(arena, path, (size_t)(slash - path)) : ".";
}

static bool resolve(void *library, const char *name, void *slot) {
    void *address = dlsym(library, name);
    memcpy(slot, &address, sizeof address);
    return address;
}

static bool knows_card(const search *state, const kiln_nvrtc *nvrtc) {
    int count = 0;
    nvrtc->nvrtcGetNumSupportedArchs(&count);
    int *known = KILN_NEW(state->arena, int, (size_t)count);
    nvrtc->nvrtcGetSupportedArchs(known);
    while (count--)
        if (known[count] == state->target->sm) return true;
    return false;
}

/* NULL, or why the library will not do. */
static const char *inspect(const search *state, void *library, kiln_nvrtc *nvrtc) {
#define RESOLVE(type, name, parameters)                                                            \
    if (!resolve(library, #name, (void *)&nvrtc->name)) return "lacks " #name;
    KILN_NVRTC_ENTRY_POINTS(RESOLVE)
    int major = 0, minor = 0, driver = state->target->driver_version;
    nvrtc->nvrtcVersion(&major, &minor);
    nvrtc->version = 1000 * major + 10 * minor;
    if (nvrtc->version < OLDEST_NVRTC) return "is older than CUDA 11.8";
    if (driver && major > driver / 1000) return "is too new for the driver";
    return knows_card(state, nvrtc) ? NULL : "does not know the card";
}

/* NVRTC asks for its built-ins by bare name, which finds them once they are loaded. */
static void load_builtins(const search *state, const kiln_nvrtc *nvrtc) {
    dlopen(kiln_format(state->arena, "%s/libnvrtc-builtins.so.%d.%d",
                       folder_of(state->arena, nvrtc->path), nvrtc->version / 1000,
                       nvrtc->version % 1000 / 10),
           RTLD_NOW | RTLD_LOCAL);
}

/* The chosen library stays loaded, as other threads may be using it. */
static bool try_library(search *state, const char *path) {
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!library) {
        if (strchr(path, '/')) kiln_append(&state->refusals, "\n  %s", dlerror());
        return false;
    }
    kiln_nvrtc nvrtc = {0};
    const char *refusal = inspect(state, library, &nvrtc);
    Dl_info place;
    if (refusal) {
        dlclose(library);
        kiln_append(&state->refusals, "\n  %s %s", path, refusal);
        return false;
    }
    nvrtc.path = dladdr(dlsym(library, "nvrtcVersion"), &place) ? place.dli_fname : path;
    load_builtins(state, &nvrtc);
    state->found = nvrtc;
    return true;
}

static bool try_under(search *state, const char *root, const char *folders) {
    for (size_t i = 0; root && i < KILN_COUNT(sonames); i++) {
        path_list paths =
            matches(state->arena, root, kiln_format(state->arena, "%s/%s", folders, sonames[i]));
        while (paths.count) /* the newest version sorts last */
            if (try_library(state, paths.items[--paths.count])) return true;
    }
    return false;
}

#define WHEEL "nvidia/{cuda_nvrtc,cu13}/lib"
#define PYTHON_WHEEL "lib/python3*/{dist,site}-packages/" WHEEL
#define TOOLKIT "{lib,lib64}"

/* Beside Kiln's own wheel. */
static bool try_near_kiln(search *state) {
    Dl_info place;
    return dladdr((const void *)sonames, &place) &&
           try_under(state, folder_of(state->arena, place.dli_fname), "{../..,..}/" WHEEL);
}

/* Each Python on the PATH may have wheels, active environments coming first. */
static bool try_along_path(search *state) {
    const char *list = kiln_environment("PATH");
    while (list && *list) {
        size_t length = strcspn(list, ":");
        if (*list == '/' &&
            try_under(state, kiln_string(state->arena, list, length), "../" PYTHON_WHEEL))
            return true;
        list += length + (list[length] == ':');
    }
    return false;
}

static bool try_loader(search *state) {
    for (size_t i = 0; i < KILN_COUNT(sonames); i++)
        if (try_library(state, sonames[i])) return true;
    return false;
}

static bool try_everywhere(search *state) {
    return try_near_kiln(state) ||
           try_under(state, kiln_environment("VIRTUAL_ENV"), PYTHON_WHEEL) ||
           try_under(state, kiln_environment("CONDA_PREFIX"), "{lib," PYTHON_WHEEL "}") ||
           try_under(state, kiln_environment("CUDA_HOME"), TOOLKIT) ||
           try_under(state, kiln_environment("CUDA_PATH"), TOOLKIT) || try_loader(state) ||
           try_along_path(state) ||
           try_under(state, kiln_environment("HOME"), ".local/" PYTHON_WHEEL) ||
           try_under(state, "/usr/local", "cuda*/" TOOLKIT) ||
           try_under(state, "/opt", "cuda*/" TOOLKIT);
}

static const char *wheel_for(const kiln_target *target) {
    int major = target->driver_version / 1000;
    if (major == 11) return "nvidia-cuda-nvrtc-cu11";
    return major == 12 ? "nvidia-cuda-nvrtc-cu12" : "nvidia-cuda-nvrtc";
}

kiln_nvrtc kiln_nvrtc_find(kiln_arena *arena, const kiln_target *target) {
    search state = {arena, target, {.arena = arena}};
    const char *chosen = kiln_environment("KILN_NVRTC");
    if (chosen ? try_under(&state, chosen, "{lib,lib64,.}") || try_library(&state, chosen)
               : try_everywhere(&state))
        return state.found;
    if (chosen)
        kiln_raise(
            KILN_ERROR_DEVICE,
            "building for %s needs NVRTC, and KILN_NVRTC=%s holds none that will do; correct "
            "or unset it%s",
            target->name, chosen, kiln_text_string(&state.refusals));
    kiln_raise(
        KILN_ERROR_DEVICE,
        "building for %s needs NVRTC, and none that will do was found; run `pip install %s`, "
        "or set KILN_NVRTC to the library%s",
        target->name, wheel_for(target), kiln_text_string(&state.refusals));
}
