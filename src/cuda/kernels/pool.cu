// Sum, mean or maximum over a window. Taps outside the image read its edge and are then dropped, so
// that no load waits for a branch.
#include "window.cuh"

// The taps that a mean counts.
DEVICE int counted(const Axis &axis, int output, int before, int after) {
    int count = 0;
    for (int tap = 0; tap < axis.taps; tap++) {
        const int position = axis.position(output, tap);
        count += position >= -before && position < axis.size + after;
    }
    return count;
}

#ifdef PAIRED
// A maximum of narrow elements takes them two at a time, as they lie in memory. Each byte is first
// made the FP16 number 1024 + byte, or 1152 + byte if it is signed.
struct Totals {
    static constexpr bool ARE_BYTES = sizeof(PAIRED) == 1;
    static constexpr u32 SIGNS = is_same<PAIRED, i8> ? 0x80808080 : 0;
    u32 pairs[LANES / 2];

    DEVICE void load(const Params &p, const Output &o, int, int y, int x, bool) {
        Packed<PAIRED, LANES> packed;
        packed.load(IMAGE + (o.n * IMAGE_STRIDE_0 + o.c + y * IMAGE_STRIDE_2 + x * IMAGE_STRIDE_3));
        UNROLL
        for (int i = 0; i < LANES / 2; i++)
            pairs[i] = ARE_BYTES
                           ? __byte_perm(packed.word[i / 2] ^ SIGNS, 0x64, i % 2 ? 0x4342 : 0x4140)
                           : packed.word[i];
    }
    DEVICE void clear() { *this = {}; } // no window is empty
    DEVICE void combine(const Totals &other) {
        UNROLL
        for (int i = 0; i < LANES / 2; i++)
            if constexpr (is_same<PAIRED, bf16>)
                asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(pairs[i]) : "r"(other.pairs[i]));
            else
                asm("max.NaN.f16x2 %0, %0, %1;" : "+r"(pairs[i]) : "r"(other.pairs[i]));
    }
    template <class T = PAIRED> DEVICE Sum operator[](int l) const {
        if constexpr (ARE_BYTES)
            return (T)((pairs[l / 2] ^ SIGNS) >> l % 2 * 16);
        else
            return Packed<T, 2>{pairs[l / 2]}.element(l % 2);
    }
};
#else
struct Totals {
    Sum lanes[LANES];

    DEVICE void load(const Params &p, const Output &o, int z, int y, int x, bool counts) {
        Value v[LANES];
        read(p, o.n, o.c, z, y, x, v);
        UNROLL
        for (int l = 0; l < LANES; l++) lanes[l] = counts ? v[l] : COMBINE::identity<Value>();
    }
    DEVICE void clear() {
        UNROLL
        for (Sum &lane : lanes) lane = COMBINE::identity<Value>();
    }
    DEVICE void combine(const Totals &other) {
        UNROLL
        for (int l = 0; l < LANES; l++) lanes[l] = COMBINE::of(lanes[l], other.lanes[l]);
    }
    DEVICE Sum operator[](int l) const { return lanes[l]; }
};
#endif

DEVICE void add(Totals &totals, const Totals &term, bool is_first) {
    if (is_first)
        totals = term;
    else
        totals.combine(term);
}

// Combines one column of the window, which the windows of a strip share.
DEVICE void pool_column(const Params &p, const Output &o, int x, Totals &totals) {
    UNROLL_ROWS
    for (int tap = 0; tap < DEPTH.taps * HEIGHT.taps; tap++) {
        const int z = DEPTH.position(o.z, tap / HEIGHT.taps),
                  y = HEIGHT.position(o.y, tap % HEIGHT.taps);
        const bool counts = EDGE_REPEATS || (DEPTH.holds(z) & HEIGHT.holds(y) & WIDTH.holds(x));
        Totals term;
        term.load(p, o, DEPTH.nearest(z), HEIGHT.nearest(y), WIDTH.nearest(x), counts);
        add(totals, term, tap == 0);
    }
}

DEVICE void finish(const Params &p, const Output &o, int x, const Totals &totals) {
    Value results[LANES];
    const Sum count =
        max(counted(DEPTH, o.z, COUNTED_DEPTH) * counted(HEIGHT, o.y, COUNTED_HEIGHT) *
                counted(WIDTH, x, COUNTED_WIDTH),
            1);
    UNROLL
    for (int l = 0; l < LANES; l++)
        results[l] = (Value)(is_same<COMBINE, Mean> ? MATHS::div(totals[l], count) : totals[l]);
    write(p, o.n, o.c, o.z, o.y, x, results);
}

// A STRIP of more than one pixel has no dilation.
extern "C" __global__ void __launch_bounds__(BLOCK) kernel(const __grid_constant__ Params p) {
    const Output o(p, thread_number());
    grid_wait();
    grid_release();
    if (thread_number() >= ITEMS) return;

    Totals totals[STRIP];
    UNROLL
    for (Totals &total : totals) total.clear();
    if (DEPTH.size > 0 && HEIGHT.size > 0 && WIDTH.size > 0) {
        UNROLL_COLUMNS
        for (int j = 0; j < (STRIP - 1) * WIDTH.stride + WIDTH.taps; j++) {
            Totals column;
            pool_column(p, o, WIDTH.position(o.x, j), column);
            UNROLL
            for (int s = 0; s < STRIP; s++) {
                const int tap = j - s * WIDTH.stride;
                if (tap >= 0 && tap < WIDTH.taps) add(totals[s], column, tap == 0);
            }
        }
    }
    UNROLL
    for (int s = 0; s < STRIP; s++)
        if (o.x + s < WIDTH.outputs) finish(p, o, o.x + s, totals[s]);
}
