// A first layer of stride 2 and the 3x3 maximum of stride 2 after it, on sm_90. A warpgroup holds
// 64 filters in registers, and walks down a strip of the image, whose lines pass through a ring in
// shared memory as 8-byte pixels. The windows of neighbouring outputs then lie 16 bytes apart, as
// the rows of a wgmma operand do, so the products read the lines as they are. A thread finds most
// of a pool's window among its own sums, and the epilogue, which keeps their order, comes last.
#include "product.cuh"

constexpr int COLUMNS = 64, STRIP = 28;
constexpr int LINE_STEPS = (WINDOW_X + 3) / 4, RING_LINES = 16, BATCH_LINES = 4;
// Loads start at a multiple of four pixels, and windows at a multiple of 16 bytes.
constexpr int MARGIN = -(2 * POOL_PAD_X + PAD_X) & 3, SHIFT = MARGIN % 2;
// An odd window's last tap shares 16 bytes with a pixel outside it, which a weight of zero would
// not silence if it is infinite. So that tap reads a copy of the line that has only even pixels.
constexpr int COPY_AT = LINE_BYTES / 2;
constexpr bool HAS_COPY = WINDOW_X % 2;

using Sums = float[COLUMNS / 2];

struct Strip {
    int image, filter, top, left; // the last two count pooled pixels

    DEVICE Strip(const Params &p) {
        const u32 across = ceil_div(POOLED_X, STRIP), down = ceil_div(POOLED_Y, BAND);
        const u32 tile = blockIdx.x / ceil_div(FILTERS, 64);
        filter = blockIdx.x % ceil_div(FILTERS, 64) * 64 + threadIdx.x / 4 * 2;
        left = tile % across * STRIP, top = tile / across % down * BAND;
        image = tile / across / down;
    }

    DEVICE int first_row() const { return 2 * top - POOL_PAD_Y; }
    DEVICE int first_column() const { return 2 * left - POOL_PAD_X; }
};

// Four pixels for each thread, of four lines. The strip's line 0 is the first that it reads.
struct Batch {
    float v[4][4];

    static DEVICE int line_of(int batch) {
        return (batch - 2) * BATCH_LINES + WINDOW_Y + threadIdx.x / 32;
    }

    DEVICE void fetch(const Params &p, const Strip &strip, int batch) {
        const int y = 2 * strip.first_row() - PAD_Y + line_of(batch);
        const int x = 2 * strip.first_column() - PAD_X - MARGIN + threadIdx.x % 32 * 4;
        UNROLL
        for (int i = 0; i < 16; i++) v[i / 4][i % 4] = 0;
        if (line_of(batch) < 0 || batch >= BAND + 2 || (u32)y >= IN_Y || (u32)x >= IN_X) return;
        UNROLL
        for (int c = 0; c < GROUP_CHANNELS; c++) read_pixels(p, strip.image, c, y, x, v[c]);
    }

    DEVICE void deposit(const Params &p, int batch) const {
        char *line = dynamic_shared() + (u32)line_of(batch) % RING_LINES * LINE_BYTES;
        uint2 *to = (uint2 *)line + threadIdx.x % 32 * 4 + SHIFT;
        UNROLL
        for (int x = 0; x < 4; x++) {
            to[x] = make_uint2(pack2<OPERAND>(v[0][x], v[1][x]), pack2<OPERAND>(v[2][x], v[3][x]));
            if (HAS_COPY && x % 2 == SHIFT) to[x + COPY_AT / 8] = to[x];
        }
        Peak peak;
        UNROLL
        for (int c = 0; c < GROUP_CHANNELS; c++) peak.see<INPUT_CHECK>(v[c]);
        peak.check(INPUT_FAULT);
    }
};

// A thread's upper and lower rows are neighbouring filters.
struct Weights {
    u32 words[WINDOW_Y][LINE_STEPS][4];

    DEVICE Weights(const Params &p, const Strip &strip) {
        UNROLL
        for (int i = 0; i < WINDOW_Y * LINE_STEPS * 4; i++) {
            const int y = i / 4 / LINE_STEPS, step = i / 4 % LINE_STEPS;
            const int x = 4 * step + i / 2 % 2 * 2 + threadIdx.x % 4 / 2;
            const u32 *row =
                (const u32 *)(WEIGHTS + min(strip.filter + i % 2, FILTERS - 1) * WEIGHT_PITCH);
            words[y][step][i % 4] =
                x < WINDOW_X ? __ldg(row + 2 * (y * WINDOW_X + x) + threadIdx.x % 2) : 0;
        }
    }

    // A row outside the image gives way to its nearest, which is in the same pool.
    DEVICE void start(const Params &p, const Strip &strip, Sums &sums, int row) const {
        const u32 first = 2 * (max(min(strip.first_row() + row, OUT_Y - 1), 0) - strip.first_row());
        const u32 memory = shared_address(dynamic_shared()) + (MARGIN + SHIFT) * 8;
        UNROLL
        for (float &sum : sums) sum = 0;
        pin(sums);
        wgmma_fence();
        UNROLL
        for (int y = 0; y < WINDOW_Y; y++) {
            const u32 line = memory + (first + y) % RING_LINES * LINE_BYTES;
            UNROLL
            for (int step = 0; step < LINE_STEPS; step++) {
                const u32 next = 16 + (HAS_COPY && step == LINE_STEPS - 1 ? COPY_AT : 0);
                wgmma(sums, words[y][step], describe_unswizzled(line + 32 * step, 128, next));
            }
        }
        wgmma_commit();
    }
};

DEVICE void finish(Sums &sums) {
    wgmma_wait<0>();
    pin(sums);
}

DEVICE void copy(Sums &peaks, const Sums &sums) {
    UNROLL
    for (int i = 0; i < COLUMNS / 2; i++)
        asm volatile("mov.b32 %0, %1;" : "=f"(peaks[i]) : "f"(sums[i]));
}

DEVICE void raise(Sums &peaks, const Sums &sums) {
    UNROLL
    for (int i = 0; i < COLUMNS / 2; i++) peaks[i] = greatest(peaks[i], sums[i]);
}

// A thread has two columns of each pool, and the next lane of its quad the third.
DEVICE void store_row(const Params &p, const Strip &strip, int y, Sums &sums,
                      const write_result_operands &constants, Peak &peak) {
    const int lane = threadIdx.x % 32, quarter = lane % 4;
    UNROLL
    for (int i = 0; i < COLUMNS / 2; i++) {
        const int x = strip.first_column() + i / 4 * 8 + 2 * quarter + i % 2;
        if ((u32)x >= OUT_X) sums[i] = -INFINITY;
    }
    UNROLL
    for (int j = 0; j < STRIP / 4; j++) {
        float pair[2];
        UNROLL
        for (int half = 0; half < 2; half++) {
            const float *own = sums + 4 * j + 2 * half;
            const float third =
                __shfl_sync(ALL_LANES, quarter ? own[0] : own[4], lane - quarter + (lane + 1) % 4);
            pair[half] = greatest(greatest(own[0], own[1]), third);
        }
        const int x = strip.left + 4 * j + quarter;
        Peak of_pixel;
        if ((POOLED_X % STRIP == 0 || x < POOLED_X) &&
            (FILTERS % 64 == 0 || strip.filter < FILTERS))
            write_result(p, strip.image, strip.filter, y, x, pair, constants, of_pixel);
        peak.merge(of_pixel);
    }
}

DEVICE void publish() {
    fence_async_proxy();
    __syncthreads();
}

extern "C" __global__ void __launch_bounds__(128, BLOCKS_PER_SM)
    kernel(const __grid_constant__ Params p) {
    const Strip strip(p);
    const Weights weights(p, strip);
    write_result_operands constants;
    write_result_load(p, 0, min(strip.filter, (FILTERS - 1) / 2 * 2), 0, 0, constants);
    for (int i = threadIdx.x; i < RING_LINES * LINE_BYTES / 16; i += 128)
        ((uint4 *)dynamic_shared())[i] = make_uint4(0, 0, 0, 0);
    __syncthreads();
    grid_wait();
    grid_release();

    Batch first[3], next;
    UNROLL
    for (int i = 0; i < 3; i++) first[i].fetch(p, strip, i);
    next.fetch(p, strip, 3);
    if (threadIdx.x == 0) prefetch_share(UPCOMING_WEIGHTS);
    UNROLL
    for (int i = 0; i < 3; i++) first[i].deposit(p, i);
    publish();

    Peak peak;
    Sums sums, peaks;
    weights.start(p, strip, sums, 0);
    finish(sums);
    copy(peaks, sums);
    int row = 0;
    NO_UNROLL
    do {
        weights.start(p, strip, sums, 2 * row + 1);
        finish(sums);
        raise(peaks, sums);
        weights.start(p, strip, sums, 2 * row + 2);
        next.deposit(p, row + 3);
        next.fetch(p, strip, row + 4);
        finish(sums);
        publish();
        raise(peaks, sums);
        store_row(p, strip, strip.top + row, peaks, constants, peak);
        copy(peaks, sums); // a pool's last row is the next one's first
    } while (++row < BAND && strip.top + row < POOLED_Y);
    write_result_check(p, peak);
}
