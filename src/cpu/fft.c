/* Fourier transforms in FP32, by Stockham's method. A few rows are interleaved and go through the
 * passes together, so that every butterfly works on whole vectors with one twiddle. */
#include "base/numbers.h"
#include "cpu/term.h"

#include <math.h>

enum { LANES = 4, MOST_TOGETHER = 16, CACHED_POINTS = 1 << 13, CYCLES_PER_POINT = 15 };

typedef float lanes __attribute__((vector_size(LANES * sizeof(float)), aligned(4), may_alias));

typedef struct {
    lanes re, im;
} points;

typedef struct {
    double re, im;
} phasor;

typedef struct {
    float *re, *im;
} planes;

typedef struct {
    planes x, y; /* x.im may be NULL */
    float *work; /* four planes for each row, each with LANES to spare */
    int64_t rows, length, tasks;
} fft;

static phasor root_of_unity(int64_t order) {
    return (phasor){cos(2 * M_PI / (double)order), -sin(2 * M_PI / (double)order)};
}

static inline phasor product(phasor a, phasor b) {
    return (phasor){a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
}

static inline points load(planes from, int64_t at) {
    return (points){*(const lanes *)(from.re + at), *(const lanes *)(from.im + at)};
}

static inline void store(planes to, int64_t at, points x) {
    *(lanes *)(to.re + at) = x.re;
    *(lanes *)(to.im + at) = x.im;
}

static inline points plus(points a, points b) { return (points){a.re + b.re, a.im + b.im}; }
static inline points minus(points a, points b) { return (points){a.re - b.re, a.im - b.im}; }

static inline points turned(points x, phasor by) {
    float re = (float)by.re, im = (float)by.im;
    return (points){x.re * re - x.im * im, x.re * im + x.im * re};
}

/* The last vector of a run steps back to end with it. A run shorter than a vector spills onto
 * places that are written later, or onto the spare ones. */
static inline int64_t vector_at(int64_t i, int64_t run) {
    return kiln_max(kiln_min(i, run - LANES), 0);
}

/* These split `run` interleaved transforms of `length` points into `radix` times as many. */
static void split_in_four(planes from, planes to, int64_t length, int64_t run) {
    int64_t apart = length / 4 * run;
    phasor step = root_of_unity(length), w1 = {1, 0};
    for (int64_t first = 0; first < apart; first += run, w1 = product(w1, step)) {
        phasor w2 = product(w1, w1), w3 = product(w2, w1);
        for (int64_t i = 0; i < run; i += LANES) {
            int64_t in = first + vector_at(i, run), out = in + 3 * first;
            points a = load(from, in), b = load(from, in + apart);
            points c = load(from, in + 2 * apart), d = load(from, in + 3 * apart);
            points even = plus(a, c), odd = plus(b, d), gap = minus(a, c);
            points across = {b.im - d.im, d.re - b.re};
            store(to, out, plus(even, odd));
            store(to, out + run, turned(plus(gap, across), w1));
            store(to, out + 2 * run, turned(minus(even, odd), w2));
            store(to, out + 3 * run, turned(minus(gap, across), w3));
        }
    }
}

static inline __attribute__((always_inline)) void split(planes from, planes to, int64_t length,
                                                        int64_t run, int64_t radix) {
    int64_t apart = length / radix * run, out = 0;
    phasor step = root_of_unity(length), inner_step = root_of_unity(radix), w = {1, 0};
    for (int64_t first = 0; first < apart; first += run, w = product(w, step)) {
        phasor twiddle = {1, 0}, inner = {1, 0};
        for (int64_t k = 0; k < radix; k++, out += run) {
            for (int64_t i = 0; i < run; i += LANES) {
                int64_t at = vector_at(i, run), in = first + at;
                points sum = load(from, in + (radix - 1) * apart);
#pragma GCC unroll 4
                for (int64_t t = radix - 1; t-- > 0;)
                    sum = plus(turned(sum, inner), load(from, in + t * apart));
                store(to, out + at, turned(sum, twiddle));
            }
            twiddle = product(twiddle, w);
            inner = product(inner, inner_step);
        }
    }
}

static int64_t first_radix(int64_t length) {
    if (length % 4 == 0) return 4;
    int64_t radix = 2;
    while (length % radix) radix++;
    return radix;
}

static void transform(const fft *f, int64_t first_row, int64_t rows, float *work) {
    const int64_t length = f->length, pitch = rows * length + LANES, first = first_row * length;
    planes from = {work, work + pitch}, to = {work + 2 * pitch, work + 3 * pitch};
    for (int plane = 1; plane <= 4; plane++) *(lanes *)(work + plane * pitch - LANES) = (lanes){0};
    if (!f->x.im) memset(from.im, 0, (size_t)pitch * sizeof(float));
    for (int64_t row = 0; row < rows; row++) {
        int64_t at = first + row * length;
        for (int64_t i = 0; i < length; i++) from.re[i * rows + row] = f->x.re[at + i];
        for (int64_t i = 0; f->x.im && i < length; i++) from.im[i * rows + row] = f->x.im[at + i];
    }
    for (int64_t rest = length, run = rows; rest > 1;) {
        int64_t radix = first_radix(rest);
        if (radix == 4)
            split_in_four(from, to, rest, run);
        else if (radix == 2)
            split(from, to, rest, run, 2);
        else if (radix == 5)
            split(from, to, rest, run, 5);
        else
            split(from, to, rest, run, radix);
        planes done = to;
        to = from, from = done;
        rest /= radix, run *= radix;
    }
    for (int64_t row = 0; row < rows; row++)
        for (int64_t i = 0; i < length; i++) {
            f->y.re[first + row * length + i] = from.re[i * rows + row];
            f->y.im[first + row * length + i] = from.im[i * rows + row];
        }
}

static void run_task(const void *parameters, int64_t task, void *scratch) {
    (void)scratch;
    const fft *f = parameters;
    int64_t first = f->rows * task / f->tasks, end = f->rows * (task + 1) / f->tasks;
    int64_t together = kiln_min(kiln_max(CACHED_POINTS / f->length, LANES), MOST_TOGETHER);
    float *work = f->work + first * 4 * (f->length + LANES);
    for (int64_t row = first; row < end; row += together)
        transform(f, row, kiln_min(together, end - row), work);
}

static void run(const void *parameters, const kiln_cpu_workers *workers) {
    const fft *f = parameters;
    if (f->length > 0) kiln_cpu_spread(workers, f->tasks, run_task, f);
}

static void prepare(void *parameters, const kiln_cpu_workers *workers) {
    fft *f = parameters;
    double cycles = CYCLES_PER_POINT * (double)(f->rows * f->length);
    f->tasks = kiln_min(kiln_cpu_task_count(cycles, workers->threads), f->rows);
}

static void make(kiln_cpu_maker *m, const kiln_cpu_offer *offer) {
    (void)offer;
    const kiln_node *node = m->group->anchor;
    const kiln_dim *size = node->in[0]->shape.dim;
    kiln_view x[2] = {0}, y[2];
    for (size_t i = 0; i < node->in_count; i++)
        x[i] = kiln_term_resident(m, node->in[i], KILN_FLOAT32, NULL, 2);
    for (size_t i = 0; i < 2; i++)
        y[i] = kiln_term_destination(m, node->out[i], KILN_FLOAT32, NULL, 2);
    kiln_shape buffer = {2, {size[0], kiln_dim_times(kiln_dim_plus(size[1], LANES), 4)}};
    kiln_view work = kiln_cpu_temporary(m->out, &buffer, KILN_FLOAT32, NULL);

    kiln_cpu_launch launch;
    fft *f = kiln_cpu_begin(&launch, m->out, sizeof *f);
    kiln_cpu_set_address(&launch, &f->x.re, kiln_cpu_view_address(&x[0], KILN_FLOAT32));
    if (node->in_count > 1)
        kiln_cpu_set_address(&launch, &f->x.im, kiln_cpu_view_address(&x[1], KILN_FLOAT32));
    kiln_cpu_set_address(&launch, &f->y.re, kiln_cpu_view_address(&y[0], KILN_FLOAT32));
    kiln_cpu_set_address(&launch, &f->y.im, kiln_cpu_view_address(&y[1], KILN_FLOAT32));
    kiln_cpu_set_address(&launch, &f->work, kiln_cpu_view_address(&work, KILN_FLOAT32));
    kiln_cpu_set_size(&launch, &f->rows, size[0]);
    kiln_cpu_set_size(&launch, &f->length, size[1]);
    launch.kernel->prepare = prepare;
    kiln_cpu_finish(&launch, run);
    kiln_term_store_outputs(m);
}

void kiln_cpu_offer_fft(kiln_cpu_survey *survey) {
    const kiln_node *node = survey->group->anchor;
    if (node->op != KILN_OP_FFT || !kiln_cpu_fits_float(node->in[0]->dtype)) return;
    double cycles = CYCLES_PER_POINT * kiln_cpu_count_of(survey, node->in[0]);
    kiln_cpu_offer_add(survey, (kiln_cpu_offer){KILN_CPU_FFT, cycles, make});
}
