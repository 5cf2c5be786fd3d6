// Items that would leave most of a last wave idle are split. Their blocks of keys are laid end to
// end, and each thread block, or worker, takes SHARE of them, which makes one or two parts.
#pragma once
#include "attention.cuh"

// For each query, a part leaves its sums, and then its peak and its total.
constexpr int PART_PITCH = (VALUE_SIZE + 7) / 8 * 8;

struct Part {
    float sums[QUERIES][PART_PITCH];
    float2 softmax[QUERIES];
};

DEVICE int key_blocks(const Params &p) { return max(ceil_div(KEY_COUNT, KEYS), 1); }

// `split` counts from the first item that is not whole.
DEVICE Part &part_of(const Params &p, u32 worker, u32 split) {
    return ((Part *)PARTS)[worker + split];
}
