#include "base/library.h"
#include "base/paths.h"

#include "base/text.h"

#include <dlfcn.h>
#include <link.h>
#include <stdio.h>
#include <string.h>

#define TOOLKIT "{lib,lib64}"
#define WHEEL "nvidia/{cuda_nvrtc,cu13}/lib"
#define PYTHON_WHEEL "lib/python3*/{dist,site}-packages/" WHEEL

const kiln_library_names kiln_libraries = {
    .loader_variable = "LD_LIBRARY_PATH",
    .cuda_driver = "libcuda.so.1",
    .nvrtc = (const char *const[]){"libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so.11.2", NULL},
    .nvtx = (const char *const[]){"libnvtx3interop.so.1", "libnvToolsExt.so.1", NULL},
    .nvrtc_builtins = "libnvrtc-builtins.so.%d.%d",
    .toolkit_folders = TOOLKIT,
    .wheel_folders = WHEEL,
    .beside_python = "../" PYTHON_WHEEL,
    .active_places = (const kiln_library_place[]){{"VIRTUAL_ENV", PYTHON_WHEEL},
                                                  {"CONDA_PREFIX", "{lib," PYTHON_WHEEL "}"},
                                                  {"CUDA_HOME", TOOLKIT},
                                                  {"CUDA_PATH", TOOLKIT},
                                                  {NULL}},
    .usual_places = (const kiln_library_place[]){{"HOME", ".local/" PYTHON_WHEEL},
                                                 {NULL, "usr/local/cuda*/" TOOLKIT},
                                                 {NULL, "opt/cuda*/" TOOLKIT},
                                                 {NULL}},
};

kiln_library *kiln_library_open(const char *name, kiln_error *why_not) {
    kiln_library *library = dlopen(name, RTLD_NOW | RTLD_LOCAL);
    if (!library && why_not) {
        why_not->code = KILN_ERROR_FILE;
        snprintf(why_not->message, sizeof why_not->message, "%s", dlerror());
    }
    return library;
}

void kiln_library_close(kiln_library *library) { dlclose(library); }

bool kiln_library_find(kiln_library *library, const char *name, void *slot) {
    void *address = dlsym(library, name);
    memcpy(slot, (const void *)&address, sizeof address);
    return address;
}

const char *kiln_library_path(kiln_arena *arena, kiln_library *library) {
    const struct link_map *loaded;
    Dl_info own;
    if (library)
        return dlinfo(library, RTLD_DI_LINKMAP, (void *)&loaded)
                   ? NULL
                   : kiln_format(arena, "%s", loaded->l_name);
    return dladdr(&kiln_libraries, &own) ? kiln_real_path(arena, own.dli_fname) : NULL;
}
