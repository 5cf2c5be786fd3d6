/* The tiling of kernels/attention_relay.cuh, on which long attention runs on sm_90. */
#pragma once

#include "cuda/kernel.h"

typedef struct {
    int warps, keys; /* 8, 12 or 16 warps, each of which takes 16 queries */
    int overlaps;

    int key_size, value_size;
    int key_width, value_width; /* of a panel, in bytes */
    int stages, query_stages, shared_bytes;
} kiln_relay;

/* Fills in the rest from the first fields. False if the kernel would not fit. */
bool kiln_relay_complete(const kiln_target *target, int key_size, int value_size,
                         kiln_relay *relay);
/* Sets the block too. The caller defines WARPS, KEYS, BLOCKS_M, VALUE_STEPS and the three
 * maps. */
void kiln_relay_define(kiln_kernel *kernel, const kiln_relay *relay);
