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

void kiln_define_sorted(kiln_kernel *kernel, const kiln_sort *sort, const kiln_view *entries) {
    define_entries(kernel, sort, "SORTED", entries);
    kiln_define_size(kernel, "LENGTH", kiln_walk_size(kernel->group, &sort->walk, 1));
}

static void sort_tiles(kiln_kernel *kernel, const kiln_sort *sort, int tile, const kiln_view *to) {
    kiln_dim rows = kiln_walk_size(kernel->group, &sort->walk, 0);
    kiln_dim tiles = kiln_dim_ceil_div(kiln_walk_size(kernel->group, &sort->walk, 1), tile);
    kiln_define_sorted(kernel, sort, to);
    kiln_define_types(kernel, sort->keys->dtype);
    kiln_define(kernel, "TILE", tile);
    kiln_define_size(kernel, "TILES", tiles);
    kiln_define(kernel, "DESCENDING", sort->descending);
    if (sort->wrap) kiln_define_size(kernel, "WRAP", sort->wrap);
    kiln_emit_reader_over(kernel, "read", sort->keys, &sort->walk);
    kernel->launch.block = tile / 2;
    kernel->launch.grid[0] = kiln_dim_mul(rows, tiles);
    kiln_kernel_finish(kernel, "sort_tiles.cu");
}

static void merge_runs(kiln_kernel *kernel, const kiln_sort *sort, int64_t run, kiln_dim needed,
                       const kiln_view *from, const kiln_view *to) {
    kiln_dim rows = kiln_walk_size(kernel->group, &sort->walk, 0);
    kiln_dim items = kiln_dim_mul(rows, kiln_walk_size(kernel->group, &sort->walk, 1));
    kiln_define_sorted(kernel, sort, from);
    define_entries(kernel, sort, "MERGED", to);
    kiln_define(kernel, "WAYS", WAYS);
    kiln_define(kernel, "RUN", run);
    kiln_define_size(kernel, "KEEP", sort->keep);
    kiln_define_items(kernel, kiln_dim_mul(items, needed), 256);
    kiln_kernel_finish(kernel, "sort_merge.cu");
}

kiln_view kiln_add_sort(const kiln_device *device, const kiln_group *group, const kiln_sort *sort,
                        kiln_program_builder *out) {
    kiln_dims *dims = kiln_group_dims(group);
    kiln_dim length = kiln_walk_size(group, &sort->walk, 1);
    int64_t longest = kiln_min(kiln_dim_highest(length), INT32_MAX);
    int tile = 64;
    while (tile < LARGEST_TILE && tile < longest) tile *= 2;

    kiln_dim count = kiln_dim_mul(kiln_walk_size(group, &sort->walk, 0), length);
    kiln_dim bytes = kiln_dim_times(count, entry_bytes(sort));
    kiln_view half[2] = {kiln_workspace_view(out, kiln_dim_times(bytes, longest > tile ? 2 : 1))};
    half[1] = (kiln_view){.buffer = half[0].buffer, .offset = bytes};
    sort_tiles(kiln_kernel_begin(device, group, out), sort, tile, &half[0]);

    kiln_dim in_second_half = kiln_dim_constant(dims, 0);
    int side = 0;
    for (int64_t run = tile; run < longest; run *= WAYS, side = !side) {
        kiln_dim needed = kiln_dim_less(kiln_dim_constant(dims, run), length);
        merge_runs(kiln_kernel_begin(device, group, out), sort, run, needed, &half[side],
                   &half[!side]);
        in_second_half = kiln_dim_add(in_second_half, kiln_dim_times(needed, side ? -1 : 1));
    }
    return (kiln_view){.buffer = half[0].buffer, .offset = kiln_dim_mul(bytes, in_second_half)};
}
