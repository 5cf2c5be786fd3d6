// A group or instance norm over IMAGES x PIXELS x CHANNELS, whose GROUPS lie side by side in
// memory. Blocks read whole pixels, where a kernel for each group would use a few bytes of every
// line. Three launches: MEASURES each of PARTS runs of pixels, JOINS the parts, and APPLIES the
// result. Where only the moments are wanted, there is no third.
#include "combine.cuh"

constexpr int VECTORS = CHANNELS / LANES, DEPTH = BLOCK / VECTORS, WIDTH = CHANNELS / GROUPS;
constexpr int IN_FLIGHT = 4;

// `spread` is the sum of squares about the mean, so a large mean costs no accuracy.
struct alignas(16) Moments {
    float count, mean, spread;

    DEVICE void join(Moments other) {
        const float share = other.count / max(count + other.count, 1.0f), gap = other.mean - mean;
        spread += other.spread + (gap * count) * (gap * share);
        mean += gap * share;
        count += other.count;
    }
};

// Joins part(0..count-1) in a fixed order. Only the first of SIZE neighbours has the result.
template <int SIZE, class Part> DEVICE Moments join_all(int count, Part part) {
    Moments all = {};
#pragma unroll 4
    for (int i = threadIdx.x % SIZE; i < count; i += SIZE) all.join(part(i));
    UNROLL
    for (int step = 1; step < SIZE; step *= 2)
        all.join({__shfl_xor_sync(ALL_LANES, all.count, step),
                  __shfl_xor_sync(ALL_LANES, all.mean, step),
                  __shfl_xor_sync(ALL_LANES, all.spread, step)});
    return all;
}

#ifndef JOINS
// A thread's share of a part: LANES channels of every DEPTH-th pixel.
struct Share {
    int image, channel, first, end;

    DEVICE Share(const Params &p, u32 block) {
        const u32 length = ((u32)PIXELS + PARTS - 1) / PARTS, start = block % PARTS * length;
        image = block / PARTS, channel = threadIdx.x % VECTORS * LANES;
        end = min(start + length, (u32)PIXELS);
        first = threadIdx.x < VECTORS * DEPTH ? min(start + threadIdx.x / VECTORS, (u32)end) : end;
    }

    template <class Visit> DEVICE void each_pixel(const Params &p, Visit visit) const {
        NO_UNROLL
        for (u32 pixel = first; pixel < end; pixel += IN_FLIGHT * DEPTH) {
            float v[IN_FLIGHT][LANES];
            UNROLL
            for (int i = 0; i < IN_FLIGHT; i++)
                read(p, image, min(pixel + i * DEPTH, end - 1u), channel, v[i]);
            UNROLL
            for (int i = 0; i < IN_FLIGHT; i++)
                if (pixel + i * DEPTH < end) visit(pixel + i * DEPTH, v[i]);
        }
    }
};
#endif

#ifdef MEASURES
DEVICE void run(const Params &p) {
    const Share share(p, blockIdx.x);
    float count = 0, mean[LANES] = {}, spread[LANES] = {};
    share.each_pixel(p, [&](int, float(&v)[LANES]) {
        const float weight = approximate_reciprocal(++count);
        UNROLL
        for (int l = 0; l < LANES; l++) {
            const float gap = v[l] - mean[l];
            mean[l] += gap * weight;
            spread[l] += gap * (v[l] - mean[l]);
        }
    });
    __shared__ float counts[BLOCK];
    __shared__ float2 of_thread[LANES][BLOCK];
    counts[threadIdx.x] = count;
    UNROLL
    for (int l = 0; l < LANES; l++) of_thread[l][threadIdx.x] = make_float2(mean[l], spread[l]);
    __syncthreads();

    for (int first = 0; first < GROUPS; first += BLOCK / GROUP_THREADS) {
        const int group = first + threadIdx.x / GROUP_THREADS;
        const Moments all = join_all<GROUP_THREADS>(group < GROUPS ? DEPTH * WIDTH : 0, [&](u32 i) {
            const u32 channel = group * WIDTH + i % WIDTH;
            const u32 thread = i / WIDTH * VECTORS + channel / LANES;
            const float2 part = of_thread[channel % LANES][thread];
            return Moments{counts[thread], part.x, part.y};
        });
        if (group < GROUPS && threadIdx.x % GROUP_THREADS == 0)
            ((Moments *)
                 OF_PARTS)[((i64)share.image * GROUPS + group) * PARTS + blockIdx.x % PARTS] = all;
    }
}
#elif defined(JOINS)
DEVICE void run(const Params &p) {
    const u32 row = thread_number() / 32;
    if (row >= IMAGES * GROUPS) return;
    const Moments all = join_all<32>(
        PARTS, [&](int i) { return ((const Moments *)OF_PARTS)[(i64)row * PARTS + i]; });
    if (threadIdx.x % 32) return;
#ifdef OF_GROUPS
    const float square = all.spread / all.count + (CENTERED ? 0 : all.mean * all.mean);
    ((float2 *)OF_GROUPS)[row] = make_float2(CENTERED ? all.mean : 0, rsqrtf(square + EPSILON));
#else
    float moments[] = {all.count * all.mean, all.spread + all.count * all.mean * all.mean};
    write(p, row, 0, moments);
#endif
}
#else
// Backwards, to start on the pixels that are still in L2.
DEVICE void run(const Params &p) {
    const Share share(p, gridDim.x - 1 - blockIdx.x);
    float2 of_lane[LANES];
    UNROLL
    for (int l = 0; l < LANES; l++)
        of_lane[l] =
            ((const float2 *)OF_GROUPS)[share.image * GROUPS + (share.channel + l) / WIDTH];
    share.each_pixel(p, [&](int pixel, float(&v)[LANES]) {
        UNROLL
        for (int l = 0; l < LANES; l++) v[l] = (v[l] - of_lane[l].x) * of_lane[l].y;
        write(p, share.image, pixel, share.channel, v);
    });
}
#endif

extern "C" __global__ void __launch_bounds__(BLOCK) kernel(const __grid_constant__ Params p) {
    grid_wait();
    grid_release();
    run(p);
}
