/* Shared libraries, and where the system keeps those that Kiln opens. */
#pragma once

#include "base/arena.h"

typedef struct kiln_library kiln_library;

/* A bare name is sought along the loader's path. It never raises: a failure gives NULL, and fills
 * `why_not`, which may be NULL, with a message that names the library. */
kiln_library *kiln_library_open(const char *name, kiln_error *why_not);
void kiln_library_close(kiln_library *library);

enum { KILN_MOST_LIBRARY_COPIES = 3 };

/* A further instance, with locks and data of its own, which stays loaded for good. Only the first
 * library that is asked for has any. NULL if there is none, or while another thread loads it. */
kiln_library *kiln_library_copy(kiln_library *library, size_t index);

/* Sets the function pointer at `slot`. False, with NULL there, if the library lacks the name. */
bool kiln_library_find(kiln_library *library, const char *name, void *slot);

/* Runs `call`, which never raises, in the plain "C" locale. What the library does meanwhile to the
 * process's signal handlers, locale or limits has no effect. Kiln then stays loaded for good. */
void kiln_library_call_confined(kiln_library *library, void (*call)(void *user), void *user);

/* The file of a library, or with NULL the one that holds Kiln. NULL if it is not known. */
const char *kiln_library_path(kiln_arena *arena, kiln_library *library);

/* A pattern for kiln_paths_matching, under the folder in an environment variable or else under the
 * root. */
typedef struct {
    const char *variable, *pattern;
} kiln_library_place;

/* Each list ends with NULL, and each folder is a pattern. */
typedef struct {
    const char *loader_variable; /* such as LD_LIBRARY_PATH */
    const char *cuda_driver;
    const char *const *nvrtc, *const *nvtx; /* newest first */
    const char *nvrtc_builtins;             /* a format for its major and minor versions */
    const char *toolkit_folders;            /* of libraries, in a CUDA toolkit */
    const char *wheel_folders;              /* of NVRTC, among Python's packages */
    const char *beside_python;              /* the same, from the folder of a Python on the PATH */
    /* Those of the active environments come before the loader's path, and the usual ones after. */
    const kiln_library_place *active_places, *usual_places;
} kiln_library_names;

extern const kiln_library_names kiln_libraries;
