#include "cuda/driver/nvrtc.h"

#include "base/os.h"
#include "base/text.h"

enum { OLDEST_NVRTC = 11080 };

typedef struct {
    kiln_arena *arena;
    const kiln_target *target;
    kiln_text refusals;
    kiln_nvrtc found;
} search;

static bool knows_card(const search *state, const kiln_nvrtc *nvrtc) {
    int count = 0;
    nvrtc->nvrtcGetNumSupportedArchs(&count);
    int *known = KILN_NEW(state->arena, int, (size_t)count);
    nvrtc->nvrtcGetSupportedArchs(known);
    while (count--)
        if (known[count] == state->target->sm) return true;
    return false;
}

/* NULL, or what the library lacks. */
static const char *resolve(kiln_nvrtc *nvrtc) {
#define RESOLVE(type, name, parameters)                                                            \
    if (!kiln_library_find(nvrtc->library, #name, (void *)&nvrtc->name)) return "lacks " #name;
    KILN_NVRTC_ENTRY_POINTS(RESOLVE)
    return NULL;
}

/* NULL, or why the library will not do. */
static const char *inspect(const search *state, kiln_nvrtc *nvrtc) {
    const char *lack = resolve(nvrtc);
    if (lack) return lack;
    int major = 0, minor = 0, driver = state->target->driver_version;
    nvrtc->nvrtcVersion(&major, &minor);
    nvrtc->version = 1000 * major + 10 * minor;
    if (nvrtc->version < OLDEST_NVRTC) return "is older than CUDA 11.8";
    if (driver && major > driver / 1000) return "is too new for the driver";
    return knows_card(state, nvrtc) ? NULL : "does not know the card";
}

/* NVRTC asks for its built-ins by bare name, which finds them once they are loaded. */
static void load_builtins(const search *state, const kiln_nvrtc *nvrtc) {
    kiln_arena *arena = state->arena;
    const char *name = kiln_format(arena, kiln_libraries.nvrtc_builtins, nvrtc->version / 1000,
                                   nvrtc->version % 1000 / 10);
    kiln_library_open(kiln_format(arena, "%s/%s", kiln_folder_of(arena, nvrtc->path), name), NULL);
}

/* The chosen library stays loaded, as other threads may be using it. */
static bool try_library(search *state, const char *path) {
    kiln_error why_not;
    kiln_library *library = kiln_library_open(path, &why_not);
    if (!library) {
        if (kiln_file_name(path) != path) kiln_append(&state->refusals, "\n  %s", why_not.message);
        return false;
    }
    kiln_nvrtc nvrtc = {library};
    const char *refusal = inspect(state, &nvrtc);
    if (refusal) {
        kiln_library_close(library);
        kiln_append(&state->refusals, "\n  %s %s", path, refusal);
        return false;
    }
    nvrtc.path = kiln_library_path(state->arena, library);
    if (!nvrtc.path) nvrtc.path = path;
    load_builtins(state, &nvrtc);
    state->found = nvrtc;
    return true;
}

static bool try_under(search *state, const char *root, const char *folders) {
    for (const char *const *name = kiln_libraries.nvrtc; root && *name; name++) {
        kiln_paths paths = kiln_paths_matching(state->arena, root,
                                               kiln_format(state->arena, "%s/%s", folders, *name));
        while (paths.count) /* the newest version sorts last */
            if (try_library(state, paths.items[--paths.count])) return true;
    }
    return false;
}

/* Beside Kiln's own wheel. */
static bool try_near_kiln(search *state) {
    const char *own = kiln_library_path(state->arena, NULL);
    return own &&
           try_under(state, kiln_folder_of(state->arena, own),
                     kiln_format(state->arena, "{../..,..}/%s", kiln_libraries.wheel_folders));
}

static bool try_places(search *state, const kiln_library_place *place) {
    for (; place->pattern; place++)
        if (try_under(state, place->variable ? kiln_environment(place->variable) : "",
                      place->pattern))
            return true;
    return false;
}

/* Each Python on the PATH may have wheels, active environments coming first. */
static bool try_along_path(search *state) {
    kiln_paths folders = kiln_paths_in_environment(state->arena, "PATH");
    KILN_EACH (folder, &folders)
        if (kiln_path_is_absolute(*folder) &&
            try_under(state, *folder, kiln_libraries.beside_python))
            return true;
    return false;
}

static bool try_loader(search *state) {
    for (const char *const *name = kiln_libraries.nvrtc; *name; name++)
        if (try_library(state, *name)) return true;
    return false;
}

static bool try_everywhere(search *state) {
    return try_near_kiln(state) || try_places(state, kiln_libraries.active_places) ||
           try_loader(state) || try_along_path(state) ||
           try_places(state, kiln_libraries.usual_places);
}

static const char *wheel_for(const kiln_target *target) {
    int major = target->driver_version / 1000;
    if (major == 11) return "nvidia-cuda-nvrtc-cu11";
    return major == 12 ? "nvidia-cuda-nvrtc-cu12" : "nvidia-cuda-nvrtc";
}

kiln_nvrtc kiln_nvrtc_find(kiln_arena *arena, const kiln_target *target) {
    search state = {arena, target, {.arena = arena}};
    const char *chosen = kiln_environment("KILN_NVRTC");
    if (chosen ? try_under(&state, chosen,
                           kiln_format(arena, "{%s,.}", kiln_libraries.toolkit_folders)) ||
                     try_library(&state, chosen)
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

kiln_nvrtc kiln_nvrtc_instance(const kiln_nvrtc *nvrtc, size_t index) {
    kiln_nvrtc copy = *nvrtc;
    copy.library = index ? kiln_library_copy(nvrtc->library, index - 1) : NULL;
    return copy.library && !resolve(&copy) ? copy : *nvrtc;
}
