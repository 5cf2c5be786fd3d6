// Each thread gathers the updates to its own elements and applies them in order, so the result is
// the same on every run. It finds them among the SORTED indices, or where there are few, by
// looking.
#include "combine.cuh"
#ifdef SORTED
#include "sorting.cuh"
#endif

extern "C" __global__ void __launch_bounds__(BLOCK) kernel(const __grid_constant__ Params p) {
    grid_wait();
    grid_release();
    if (thread_number() >= ITEMS) return;
    const int row = thread_number() / VECTORS, column = thread_number() % VECTORS * LANES;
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
