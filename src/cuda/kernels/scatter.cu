// Each thread gathers the updates to its own elements and applies them in order, so the result is
// the same on every run. It finds them among the SORTED indices, or where there are few, by
// looking. IN_PLACE, only the rows that change have threads.
#include "combine.cuh"
#ifdef SORTED
#include "sorting.cuh"
#endif

// The row that an update goes to; -1 if it is out of range, or an earlier update goes there too.
#if defined(IN_PLACE) && defined(SORTED)
DEVICE int row_of(const Params &p, int update) {
    const KEY key = SORTED[update].key;
    return key < (KEY)ROWS && (!update || SORTED[update - 1].key != key) ? (int)key : -1;
}
#elif defined(IN_PLACE)
DEVICE i64 target_of(const Params &p, int update) {
    Index index[1];
    read_index(p, 0, update, index);
    return (i64)index[0] < 0 ? (i64)index[0] + ROWS : (i64)index[0];
}

DEVICE int row_of(const Params &p, int update) {
    const i64 row = target_of(p, update);
    NO_UNROLL
    for (int earlier = 0; earlier < update; earlier++)
        if (target_of(p, earlier) == row) return -1;
    return row >= 0 && row < ROWS ? (int)row : -1;
}
#else
DEVICE int row_of(const Params &p, int row) { return row; }
#endif

extern "C" __global__ void __launch_bounds__(BLOCK) kernel(const __grid_constant__ Params p) {
    grid_wait();
    grid_release();
    if (thread_number() >= ITEMS) return;
    const int row = row_of(p, thread_number() / VECTORS);
    const int column = thread_number() % VECTORS * LANES;
    if (row < 0) return;
    Value v[LANES];
    read(p, row, column, v);
    const auto apply = [&](int update) {
        Value change[LANES];
        read_update(p, update, column, change);
        UNROLL
        for (int l = 0; l < LANES; l++) v[l] = COMBINE::of(v[l], change[l]);
    };
#ifdef SORTED
    int i = is_same<COMBINE, Replace> ? max(count_before(SORTED, LENGTH, {(KEY)row + 1, 0}) - 1, 0)
                                      : count_before(SORTED, LENGTH, {(KEY)row, 0});
    for (; i < LENGTH && SORTED[i].key == row; i++) apply(SORTED[i].place);
#else
    NO_UNROLL
    for (int update = 0; update < UPDATES; update++) {
        Index index[1];
        read_index(p, 0, update, index);
        if ((i64)index[0] == row || (is_signed<Index> && (i64)index[0] == row - ROWS))
            apply(update);
    }
#endif
    write(p, row, column, v);
}
