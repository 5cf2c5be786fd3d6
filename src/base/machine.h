/* The environment, the clock, memory and the processor. */
#pragma once

#include "base/arena.h"

/* An environment variable; NULL if it is unset or empty. */
const char *kiln_environment(const char *name);

/* Where the system keeps the user's caches, such as ~/.cache; NULL if it names none. */
const char *kiln_system_cache_folder(kiln_arena *arena);

/* A monotonic clock. */
double kiln_seconds(void);

/* Zeroed pages straight from the system, huge ones where it has them, until the arena dies. */
void *kiln_pages(kiln_arena *arena, size_t size);

/* Bytes that this process could still take, within a container's limit. */
size_t kiln_available_memory(void);

const char *kiln_processor_name(kiln_arena *arena);

/* Cores that this process may use, after affinity and container quotas. */
int kiln_core_count(void);

typedef enum {
    KILN_PROCESSOR_AVX2,   /* with FMA */
    KILN_PROCESSOR_AVX512, /* F, BW, DQ and VL */
    KILN_PROCESSOR_AVX_VNNI,
    KILN_PROCESSOR_AVX512_VNNI,
    KILN_PROCESSOR_AVX512_BF16,
    KILN_PROCESSOR_ARM_DOT_PRODUCT
} kiln_processor_feature;

bool kiln_processor_has(kiln_processor_feature feature);

/* For that function: an ARM processor's features are known only to the system. */
bool kiln_system_has_arm_dot_product(void);
