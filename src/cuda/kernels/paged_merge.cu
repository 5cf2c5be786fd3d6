// Merges the parts that paged_mma.cu has left in memory, with a block for each tile.
#include "paged_parts.cuh"

extern "C" __global__ void __launch_bounds__(BLOCK) kernel(const __grid_constant__ Params p) {
    grid_wait();
    grid_release();
    const Tile tile = find_tile(p, blockIdx.x);
    if (tile.rows <= 0) return;
    const u32 parts = parts_of(p, tile);
    if (parts == 1) return;
    each_four_columns(tile.rows, [&](int row, int column) {
        Partial::merge<0>(stored_partial(p, blockIdx.x, row, 0), parts, PARTIAL_PITCH, column)
            .finish(p, tile, row, column);
    });
}
