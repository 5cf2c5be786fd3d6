// Merges WAYS sorted runs at a time: an entry's new place is the count of entries before it in all
// of them. Only the first KEEP entries of a run are looked at, and only those are written.
#include "sorting.cuh"

extern "C" __global__ void __launch_bounds__(BLOCK) kernel(const __grid_constant__ Params p) {
    grid_wait();
    grid_release();
    const u32 item = thread_number();
    if (item >= ITEMS) return;
    const u32 index = item % LENGTH, row = item / LENGTH, row_start = item - index,
              own = index / RUN;
    int place = index % RUN;
    if (place >= KEEP || place >= entries_in(p, row, own * RUN, RUN)) return;

    const Entry entry = SORTED[item];
    const u32 first = own / WAYS * WAYS;
    for (u32 run = first; run < first + WAYS && (u64)run * RUN < LENGTH && place < KEEP; run++) {
        const int count = min(entries_in(p, row, run * RUN, RUN), KEEP);
        if (run != own) place += count_before(SORTED + row_start + run * RUN, count, entry);
    }
    if (place < KEEP) MERGED[row_start + first * RUN + place] = entry;
}
