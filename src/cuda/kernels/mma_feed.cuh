// How a block's operands reach its ring of stages in shared memory. K is a run of 16-byte chunks,
// tap after tap, so narrow layers pack densely.
#pragma once
#include "product.cuh"

constexpr int SLICE_THREADS = 32 * WARPS_M * WARPS_N, CHUNK = 16 / sizeof(OPERAND);
constexpr int ROW_CHUNKS = STEP_BYTES / 16, STAGE_BYTES = (TILE_M + TILE_N) * STEP_BYTES;

struct Tile {
    int batch, row, column, column_end, first_channel, channels;
};

// A block is SLICES sets of warps, each with its own ring, that share out every step along K.
DEVICE u32 slice() { return SLICES > 1 ? threadIdx.x / SLICE_THREADS : 0; }
DEVICE u32 thread_in_slice() { return SLICES > 1 ? threadIdx.x % SLICE_THREADS : threadIdx.x; }
DEVICE u32 stage_at(u32 stage) {
    return shared_address(dynamic_shared()) + (stage * SLICES + slice()) * STAGE_BYTES;
}

DEVICE int count_steps(const Params &p) {
    return ceil_div(TAPS * ceil_div(GROUP_CHANNELS, CHUNK), SLICES * ROW_CHUNKS);
}

// The chunks of a stage that one thread fetches: COUNT rows, all in one column of chunks.
// Rows past the edge become zeros: every block reading one last row would queue at its line of L2.
// What cp.async cannot take waits in registers for one step, and is then delivered.
template <class Element, int FIRST_ROW, int TILE_ROWS, bool DIRECT, bool THROUGH_L1> struct Share {
    static constexpr int PASS = SLICE_THREADS / ROW_CHUNKS, COUNT = (TILE_ROWS + PASS - 1) / PASS;
    static constexpr bool ASYNC = DIRECT && HAS_ASYNC_COPY;
    uint4 copied[COUNT];
    ValueOf<Element> computed[COUNT][CHUNK];

    static DEVICE u32 chunk(int step) {
        return (step * SLICES + slice()) * ROW_CHUNKS + threadIdx.x % ROW_CHUNKS;
    }
    static DEVICE int row(int i) { return thread_in_slice() / ROW_CHUNKS + i * PASS; }
    static DEVICE bool has(int i) { return TILE_ROWS % PASS == 0 || row(i) < TILE_ROWS; }
    static DEVICE u32 place(int i) {
        // The swizzle repeats every 8 rows, so most of the offset is a constant.
        const u32 first = row(0) + i * PASS % 8;
        return swizzle<STEP_BYTES>(first * STEP_BYTES + threadIdx.x % ROW_CHUNKS * 16) +
               (FIRST_ROW + i * PASS / 8 * 8) * STEP_BYTES;
    }

    DEVICE void copy(int i, u32 stage, const Element *from, int bytes) {
        if constexpr (ASYNC)
            copy_async16<THROUGH_L1>(stage + place(i), from, bytes);
        else
            copied[i] = load_padded16(from, bytes);
    }
    DEVICE void clear(int i) {
        UNROLL
        for (int e = 0; e < CHUNK; e++) computed[i][e] = 0;
    }
    DEVICE void deliver(u32 stage) const {
        UNROLL
        for (int i = 0; i < COUNT; i++) {
            if (ASYNC || !has(i)) continue;
            if constexpr (DIRECT)
                store_shared16(stage + place(i), copied[i]);
            else
                store_lanes<CHUNK>(shared_pointer<Element>(stage + place(i)), computed[i]);
        }
    }
};

struct Input : Share<INPUT_TYPE, 0, TILE_M, DIRECT_INPUT, INPUT_THROUGH_L1> {
    int image[COUNT], z[COUNT], y[COUNT], x[COUNT];
    u32 corner[COUNT]; // the first tap's offset, unsigned since it may overflow in the padding

    DEVICE Input(const Params &p, const Tile &tile) {
        UNROLL
        for (int i = 0; i < COUNT; i++) {
            const u32 at = tile.row + row(i), width = OUT_X, height = OUT_Y;
            const u32 plane = at / width / height, planes = OUT_Z;
            image[i] = plane / planes;
            z[i] = plane % planes * STRIDE_Z - PAD_Z;
            y[i] = at / width % height * STRIDE_Y - PAD_Y;
            x[i] = at % width * STRIDE_X - PAD_X;
            if (ROWS % TILE_M && at >= ROWS) x[i] = IN_X; // outside the image, at every tap
#if DIRECT_INPUT
            const u32 pixel = POINTWISE ? at : pixel_at(p, image[i] * IN_Z + z[i], y[i], x[i]);
            corner[i] = INPUT_BATCH(tile.batch) + pixel * INPUT_PITCH + tile.first_channel;
#endif
        }
    }

    static DEVICE u32 pixel_at(const Params &p, u32 plane, u32 y, u32 x) {
        return (plane * IN_Y + y) * IN_X + x;
    }

    DEVICE void fetch(const Params &p, const Tile &tile, int step, u32 stage) {
        const u32 tap_chunks = ceil_div(GROUP_CHANNELS, CHUNK);
        const u32 tap = TAPS > 1 ? chunk(step) / tap_chunks : 0;
        const int channel = (chunk(step) - tap * tap_chunks) * CHUNK;
        const bool is_whole = GROUP_CHANNELS % CHUNK == 0 && CHANNELS % CHUNK == 0;
        const int bytes = tap < TAPS ? chunk_bytes<OPERAND>(channel, tile.channels, is_whole) : 0;
        const TapOffset offset(tap);
        UNROLL
        for (int i = 0; i < COUNT; i++) {
            if (!has(i)) continue;
            const int in_z = z[i] + offset.z, in_y = y[i] + offset.y, in_x = x[i] + offset.x;
            const bool inside = POINTWISE
                                    ? ROWS % TILE_M == 0 || tile.row + row(i) < ROWS
                                    : ((u32)in_z < IN_Z) & ((u32)in_y < IN_Y) & ((u32)in_x < IN_X);
#if DIRECT_INPUT
            const u32 from = pixel_at(p, offset.z, offset.y, offset.x) * INPUT_PITCH + channel;
            copy(i, stage, INPUT + (int)(corner[i] + from), inside ? bytes : 0);
#else
            clear(i);
            if (inside && bytes)
                read_input(p, tile.batch, image[i] * IN_Z + in_z, in_y, in_x, channel, computed[i]);
            if constexpr (INPUT_CHECK != 0) {
                Peak peak;
                for (const float x : computed[i]) peak.see<INPUT_CHECK>(x);
                peak.check(INPUT_FAULT);
            }
#endif
        }
    }
};

struct Weights : Share<OPERAND, TILE_M, TILE_N, DIRECT_WEIGHTS, WEIGHTS_THROUGH_L1> {
    DEVICE void fetch(const Params &p, const Tile &tile, int step, u32 stage) {
        const int at = chunk(step) * CHUNK;
        const int bytes = chunk_bytes<OPERAND>(at, WEIGHT_DEPTH, WEIGHT_DEPTH % CHUNK == 0);
        UNROLL
        for (int i = 0; i < COUNT; i++) {
            if (!has(i)) continue;
            const int filter = tile.column + column_of_row<LANES>(row(i));
            const bool exists =
                (GROUP_FILTERS % TILE_N == 0 && FILTERS == GROUPS * GROUP_FILTERS) ||
                filter < tile.column_end;
#if DIRECT_WEIGHTS
            const u32 start =
                WEIGHT_BATCH(tile.batch) + row_of_filter<WEIGHT_RUN>(filter) * WEIGHT_PITCH;
            copy(i, stage, WEIGHTS + (int)(start + at), exists ? bytes : 0);
#else
            clear(i);
            if (exists && bytes) read_weights(p, tile.batch, filter, at, computed[i]);
#endif
        }
    }
};

// An operand that cp.async takes runs STAGES steps ahead, and any other two.
template <class Operand> constexpr int LEAD = Operand::ASYNC ? STAGES : 2;

// Starts on step `step`, which is one of the first STAGES.
template <class Operand>
DEVICE void prime(const Params &p, const Tile &tile, Operand &operand, int step) {
    if (step >= LEAD<Operand> || step >= count_steps(p)) return;
    operand.fetch(p, tile, step, stage_at(step));
    if (step == 0) operand.deliver(stage_at(0));
}

// Goes on once step `done` has left its stage.
template <class Operand>
DEVICE void refill(const Params &p, const Tile &tile, Operand &operand, int done, u32 stage) {
    if (done + LEAD<Operand> < count_steps(p)) operand.fetch(p, tile, done + LEAD<Operand>, stage);
}
