/* NVRTC, found and loaded at run time. */
#pragma once

#include "base/library.h"
#include "cuda/driver/entry_points.h"
#include "target/target.h"

#define KILN_NVRTC_MEMBER(type, name, parameters) type(*name) parameters; /* NOLINT */
typedef struct {
    kiln_library *library;
    const char *path;
    int version; /* as 13000 */
    KILN_NVRTC_ENTRY_POINTS(KILN_NVRTC_MEMBER)
} kiln_nvrtc;

/* The first NVRTC that knows the card and whose code the driver can load. Raises with the remedy.
 */
kiln_nvrtc kiln_nvrtc_find(kiln_arena *arena, const kiln_target *target);

/* The first is that NVRTC itself. The others are copies of it, where the system allows them. */
kiln_nvrtc kiln_nvrtc_instance(const kiln_nvrtc *nvrtc, size_t index);
