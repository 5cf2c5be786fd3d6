// A tile's patch of the image in shared memory. Pixels that are a stride apart lie side by side in
// one plane, an odd number of 16-byte chunks apart, so that any eight of them span all banks.
#pragma once
#include "product.cuh"

constexpr int CHUNK = 16 / sizeof(OPERAND), CHUNKS = CHANNELS / CHUNK;
constexpr int PLANE_X = (PATCH_X + STRIDE_X - 1) / STRIDE_X;
constexpr int PIXEL_BYTES = 16 * (CHUNKS | 1), PATCH_BYTES = STRIDE_X * PLANE_BYTES;

struct Tile {
    int image, top, left;

    DEVICE Tile(const Params &p, u32 index) {
        if (BACKWARDS) index = count(p) - 1 - index;
        const u32 across = ceil_div(OUT_X, TILE_X), down = ceil_div(OUT_Y, TILE_Y);
        left = index % across * TILE_X;
        top = index / across % down * TILE_Y;
        image = index / across / down;
    }

    static DEVICE u32 count(const Params &p) {
        return IMAGES * ceil_div(OUT_Y, TILE_Y) * ceil_div(OUT_X, TILE_X);
    }

    // The result's row for a pixel of the tile, and whether there is one.
    DEVICE int row_of(const Params &p, u32 pixel) const {
        const int y = top + pixel / TILE_X, x = left + pixel % TILE_X;
        const bool is_inside =
            (OUT_Y % TILE_Y == 0 || y < OUT_Y) && (OUT_X % TILE_X == 0 || x < OUT_X);
        return is_inside ? (image * OUT_Y + y) * OUT_X + x : -1;
    }
    static DEVICE bool exists(const Params &p, int row) {
        return (OUT_Y % TILE_Y == 0 && OUT_X % TILE_X == 0) || row >= 0;
    }
};

DEVICE constexpr u32 place_of(u32 chunk, u32 y, u32 x) {
    return x % STRIDE_X * PLANE_BYTES + (y * PLANE_X + x / STRIDE_X) * PIXEL_BYTES + chunk * 16;
}

// Commits a group of copies, which is empty past the last tile.
DEVICE void load_patch(const Params &p, u32 to, u32 index) {
    constexpr u32 COUNT = PATCH_Y * PATCH_X * CHUNKS;
    if (index < Tile::count(p)) {
        const Tile tile(p, index);
        const int top = tile.top * STRIDE_Y - PAD_Y, left = tile.left * STRIDE_X - PAD_X;
        const INPUT_TYPE *corner =
            INPUT + (((i64)tile.image * IN_Y + top) * IN_X + left) * INPUT_PITCH;
        UNROLL
        for (u32 first = 0; first < COUNT; first += THREADS) {
            const u32 i = first + threadIdx.x, chunk = i % CHUNKS;
            const int x = i / CHUNKS % PATCH_X, y = i / CHUNKS / PATCH_X;
            const bool is_inside = (u32)(top + y) < IN_Y && (u32)(left + x) < IN_X;
            const INPUT_TYPE *from = corner + ((y * IN_X + x) * INPUT_PITCH + (int)chunk * CHUNK);
            if (first + THREADS <= COUNT || i < COUNT)
                copy_async16(to + place_of(chunk, y, x), is_inside ? from : INPUT,
                             is_inside ? 16 : 0);
        }
    }
    copy_async_commit();
}
