// What a sort orders: a KEY whose unsigned order is the wanted one, and the element's first place,
// which breaks ties.
#pragma once

#include "combine.cuh"

struct alignas(2 * sizeof(KEY)) Entry {
    KEY key;
    u32 place;

    DEVICE bool operator<(const Entry &other) const {
        return key < other.key || (key == other.key && place < other.place);
    }
};

// The entries of a sorted run, which spans up to `span` places of a row from `first`, a tile's
// start.
DEVICE int entries_in(const Params &p, int row, int first, int span) {
    span = min(span, LENGTH - first);
#ifdef COUNTS
    int count = 0;
    for (u32 at = 0; at < span; at += TILE) count += COUNTS[row * TILES + (first + at) / TILE];
    return count;
#else
    return span;
#endif
}

// How many of the sorted entries come before `entry`.
DEVICE int count_before(const Entry *entries, int count, Entry entry) {
    int low = 0;
    while (count > 0) {
        const int half = count / 2;
        const bool before = entries[low + half] < entry;
        low += before ? half + 1 : 0;
        count = before ? count - half - 1 : half;
    }
    return low;
}
