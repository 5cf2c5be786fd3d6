/* A stable sort of rows of any length: tiles in shared memory, then merges of several runs at once.
 * A merge that the length at hand does not need is skipped. */
#include "base/numbers.h"
#include "cuda/emit/family.h"

enum { LARGEST_TILE = 2048, WAYS = 8 };

static int entry_bytes(const kiln_sort *sort) {
    return kiln_dtype_size(sort->keys->dtype) == 8 || sort->wrap ? 16 : 8;
}

static void define_entries(kiln_kernel *kernel, const kiln_sort *sort, const char *name,
                           const kiln_view *entries) {
    const char *bytes = kiln_kernel_pointer(kernel, entries, KILN_UINT8);
    kiln_define_text(kernel, name, kiln_format(kernel->arena, "((Entry *)%s)", bytes));
    kiln_define_text(kernel, "KEY", entry_bytes(sort) == 16 ? "u64" : "u32");
}

typedef struct {
    const kiln_target *target;
    const kiln_group *group;
    const kiln_sort *sort;
    kiln_program_builder *out;
    kiln_dim rows, length, tiles;
    int tile;
    kiln_view counts; /* with a floor, of the entries that each tile keeps */
} sorter;

static kiln_kernel *begin(const sorter *s, const kiln_view *entries) {
    kiln_kernel *kernel = kiln_kernel_begin(s->target, s->group, s->out);
    define_entries(kernel, s->sort, "SORTED", entries);
    kiln_define_size(kernel, "LENGTH", s->length);
    kiln_define(kernel, "TILE", s->tile);
    kiln_define_size(kernel, "TILES", s->tiles);
    if (s->sort->floor) kiln_define_pointer(kernel, "COUNTS", &s->counts, KILN_INT32);
    return kernel;
}

static void sort_tiles(const sorter *s, const kiln_view *to) {
    const kiln_sort *sort = s->sort;
    kiln_kernel *kernel = begin(s, to);
    kiln_define_types(kernel, sort->keys->dtype);
    kiln_define(kernel, "DESCENDING", sort->descending);
    if (sort->wrap) kiln_define_size(kernel, "WRAP", sort->wrap);
    if (sort->floor) {
        kiln_define_type(kernel, "Floor", sort->floor);
        kiln_emit_reader_over(kernel, "read_floor", sort->floor, &(kiln_walk){&sort->floor->shape});
    }
    kiln_emit_reader_over(kernel, "read", sort->keys, &sort->walk);
    /* Small blocks wait less at barriers, where there are enough tiles to fill the GPU with them.
     */
    bool is_crowded =
        kiln_dim_usual(kiln_dim_mul(s->rows, s->tiles)) > 2LL * s->target->multiprocessors;
    int block = (int)kiln_min(s->tile / 2, is_crowded ? 256 : 1024);
    kiln_define_items(kernel, kiln_dim_times(kiln_dim_mul(s->rows, s->tiles), block), block);
    kiln_kernel_finish(kernel, "sort_tiles.cu");
}

static void merge_runs(const sorter *s, int64_t run, kiln_dim needed, const kiln_view *from,
                       const kiln_view *to) {
    kiln_kernel *kernel = begin(s, from);
    define_entries(kernel, s->sort, "MERGED", to);
    kiln_define(kernel, "WAYS", WAYS);
    kiln_define(kernel, "RUN", run);
    kiln_define_size(kernel, "KEEP", s->sort->keep);
    kiln_dim items = kiln_dim_mul(kiln_dim_mul(s->rows, s->length), needed);
    kiln_define_items(kernel, items, kiln_block_for(s->target, (double)kiln_dim_usual(items)));
    kiln_kernel_finish(kernel, "sort_merge.cu");
}

kiln_kernel *kiln_begin_after_sort(const kiln_target *target, const kiln_group *group,
                                   const kiln_sort *sort, kiln_program_builder *out) {
    kiln_dims *dims = kiln_group_dims(group);
    sorter s = {target,
                group,
                sort,
                out,
                kiln_walk_size(group, &sort->walk, 0),
                kiln_walk_size(group, &sort->walk, 1),
                .tile = 64};
    int64_t longest = kiln_min(kiln_dim_highest(s.length), INT32_MAX);
    while (s.tile < LARGEST_TILE && s.tile < longest) s.tile *= 2;
    s.tiles = kiln_dim_ceil_div(s.length, s.tile);
    if (sort->floor)
        s.counts = kiln_workspace_view(out, kiln_dim_times(kiln_dim_mul(s.rows, s.tiles), 4));

    kiln_dim bytes = kiln_dim_times(kiln_dim_mul(s.rows, s.length), entry_bytes(sort));
    kiln_view half[2] = {kiln_workspace_view(out, kiln_dim_times(bytes, longest > s.tile ? 2 : 1))};
    half[1] = (kiln_view){.buffer = half[0].buffer, .offset = bytes};
    sort_tiles(&s, &half[0]);

    kiln_dim in_second_half = kiln_dim_constant(dims, 0);
    int side = 0;
    for (int64_t run = s.tile; run < longest; run *= WAYS, side = !side) {
        kiln_dim needed = kiln_dim_less(kiln_dim_constant(dims, run), s.length);
        merge_runs(&s, run, needed, &half[side], &half[!side]);
        in_second_half = kiln_dim_add(in_second_half, kiln_dim_times(needed, side ? -1 : 1));
    }
    return begin(
        &s, &(kiln_view){.buffer = half[0].buffer, .offset = kiln_dim_mul(bytes, in_second_half)});
}
