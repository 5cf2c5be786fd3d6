// The first product of a chain. Its stub comes before this file, and the second's after it, with
// the same macros defined anew. The headers that both use are thus read twice.
#include "merged_groups.cuh"

namespace first {
#include "wgmma_products.cuh"

// The warp's slabs are still staged when its epilogue ends, and return as operands of a product.
constexpr int SLAB_UNITS = SLAB_BYTES / 32, UNITS = SLABS_ACROSS * SLAB_UNITS;
DEVICE void load_results(const Epilogue &epilogue, u32 (&words)[ROW_BLOCKS][UNITS][4]) {
    const u32 within = epilogue.lane % 16 * SLAB_BYTES + epilogue.lane / 16 * 16;
    if (RESULT_STAYS && HAS_RESIDUAL) fence_async_proxy();
    __syncwarp();
    UNROLL
    for (int i = 0; i < SLABS * SLAB_UNITS; i++)
        load_matrices(
            words[i / UNITS][i % UNITS],
            swizzle<SLAB_BYTES>(epilogue.slot(i / SLAB_UNITS) + within + i % SLAB_UNITS * 32));
}

// A tile has too few products to hide its residual's way from memory.
DEVICE void prefetch_residual(const Params &p, const Block &block, const Epilogue &epilogue,
                              int index) {
    if (!HAS_RESIDUAL || FEED == FEED_PATCH || index >= block.tiles || !elect_one()) return;
    const Tile tile = find_tile(p, block, index);
    UNROLL
    for (int slab = 0; slab < SLABS; slab++)
        tma_prefetch(RESIDUAL_MAP, tile.column + slab % SLABS_ACROSS * SLAB_COLUMNS,
                     tile.row + epilogue.first_row(slab));
}

constexpr int OWN_CHUNKS = CHUNKS;
} // namespace first

#undef WGMMA_BLOCK
#undef WGMMA_COLUMNS
#undef WGMMA_EPILOGUE
#undef WGMMA_MOMENTS
#undef WGMMA_WEIGHTS
