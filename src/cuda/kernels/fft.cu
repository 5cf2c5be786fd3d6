// One pass of Stockham's FFT: joins transforms of SPAN points into ones of JOINED points. A thread
// makes one point, by Horner's rule in its root of unity.
#include "combine.cuh"

struct alignas(2 * sizeof(Value)) Point {
    Value re, im;
};

DEVICE Point load(const Params &p, u32 row, u32 column) {
#if FIRST
    Value re[1], im[1] = {};
    read_re(p, row, column, re);
#if COMPLEX
    read_im(p, row, column, im);
#endif
    return {re[0], im[0]};
#else
    return ((const Point *)FROM)[row * LENGTH + column];
#endif
}

DEVICE void half_turns(f32 x, f32 &sine, f32 &cosine) { sincospif(x, &sine, &cosine); }
DEVICE void half_turns(f64 x, f64 &sine, f64 &cosine) { sincospi(x, &sine, &cosine); }

extern "C" __global__ void __launch_bounds__(BLOCK) kernel(const __grid_constant__ Params p) {
    grid_wait();
    grid_release();
    const u32 item = thread_number();
    if (item >= ITEMS) return;
    const u32 length = LENGTH, span = SPAN, joined = JOINED;
    const u32 row = item / length, column = item % length, place = column % joined;
    const u32 radix = joined / span, apart = length / radix;
    const u32 first = column / joined * span + column % span;

    // The angle nearest to zero has the least rounding.
    const int steps = 2 * place > joined ? joined - place : -place;
    Point root, sum = load(p, row, first + (radix - 1) * apart);
    half_turns(2 * (Value)steps / (Value)joined, root.im, root.re);
    for (u32 t = radix - 1; t-- > 0;) {
        const Point x = load(p, row, first + t * apart);
        sum = {x.re + sum.re * root.re - sum.im * root.im,
               x.im + sum.re * root.im + sum.im * root.re};
    }
#if LAST
    Value re[1] = {sum.re}, im[1] = {sum.im};
    write_re(p, row, column, re);
    write_im(p, row, column, im);
#else
    ((Point *)TO)[item] = sum;
#endif
}
