/* What follows an anchor, whose kernel sees its result as rows of columns. A bias, a residual and a
 * clamp are applied in registers. For anything more the kernel writes a block to its scratch, and a
 * loop nest takes it from there while it is still in the cache. */
#pragma once

#include "cpu/nest.h"

/* The first member of a kernel's parameters; the nest lies after them. */
typedef struct {
    kiln_finish finish; /* at row 0 and column 0; with a nest, only its bias */
    size_t nest_offset; /* 0 for no nest */
    size_t scratch_offset;
    bool is_serial;
    int streamed_count, streamed[2]; /* the nest's places that are worth fetching early */
} kiln_epilogue;

static inline kiln_nest *kiln_epilogue_nest(const kiln_epilogue *epilogue) {
    return (kiln_nest *)((char *)epilogue + epilogue->nest_offset);
}

typedef struct {
    int column_axis;
    kiln_dtype sum_type; /* FP32 or INT32 */
    bool takes_bias;
    size_t parameter_bytes, scratch_bytes; /* the kernel's own */
    bool needs_nest;                       /* since it applies no kiln_finish */
} kiln_epilogue_request;

/* Begins the anchor's launch, and returns its parameters with their epilogue set. */
void *kiln_epilogue_begin(kiln_cpu_maker *m, kiln_cpu_launch *launch,
                          const kiln_epilogue_request *request);

/* For the kernel's `prepare`. Returns how many threads it may use. */
int kiln_epilogue_prepare(kiln_epilogue *epilogue, const kiln_cpu_workers *workers);

/* Where to put the sums from `row` and `column` on. `block` is the kernel's scratch for them. */
static inline void kiln_epilogue_aim(const kiln_epilogue *epilogue, int64_t row, int64_t column,
                                     float *block, int64_t block_pitch, kiln_finish *f) {
    *f = epilogue->finish;
    if (f->bias) f->bias += column;
    if (f->residual) f->residual += row * f->residual_pitch + column;
    if (epilogue->nest_offset) f->out_pitch = block_pitch;
    if (f->residual)
        f->wanted[f->wanted_count++] =
            (kiln_wanted_rows){(const char *)f->residual, f->residual_pitch * 4, 4};
    for (int i = 0; i < epilogue->streamed_count; i++) {
        const kiln_nest_place *place = &kiln_epilogue_nest(epilogue)->places[epilogue->streamed[i]];
        f->wanted[f->wanted_count++] =
            (kiln_wanted_rows){place->data + row * place->stride[1] + column * place->stride[0],
                               place->stride[1], place->stride[0]};
    }
    f->out = epilogue->nest_offset ? block : f->out + row * f->out_pitch + column;
}

/* The same as a value. Copying that waits for every store before it, which a short run feels. */
static inline kiln_finish kiln_epilogue_at(const kiln_epilogue *epilogue, int64_t row,
                                           int64_t column, float *block, int64_t block_pitch) {
    kiln_finish f;
    kiln_epilogue_aim(epilogue, row, column, block, block_pitch, &f);
    return f;
}

/* Call it once the sums are there. `scratch` is the task's. */
static inline void kiln_epilogue_flush(const kiln_epilogue *epilogue, kiln_nest_area area,
                                       void *scratch) {
    if (!epilogue->nest_offset) return;
    kiln_nest_run(kiln_epilogue_nest(epilogue), area, (char *)scratch + epilogue->scratch_offset);
}
