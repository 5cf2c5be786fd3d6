/* A family of kernels: the groups of one kind, and the tactics for them. */
#pragma once

#include "base/map.h"
#include "cpu/isa.h"
#include "cpu/launch.h"
#include "cpu/tactics.h"

/* A group whose tactics are being listed. */
typedef struct {
    const kiln_isa *isa;
    const kiln_group *group;
    const int64_t *symbols; /* NULL for their usual values */
    kiln_arena *arena;
    KILN_LIST(struct kiln_cpu_offer) offers;
} kiln_cpu_survey;

/* A group whose launches are being made. */
typedef struct {
    const kiln_isa *isa;
    const kiln_group *group;
    kiln_program_builder *out;
    kiln_arena *arena; /* dies when the launches are made */
    kiln_map terms, stored;
} kiln_cpu_maker;

/* Packings of weights. To each is added the width of a panel in vectors, or of a tile in pixels. */
enum {
    KILN_CPU_PANELS = 0,
    KILN_CPU_LEFT_PANELS = 16,
    KILN_CPU_TRANSFORMED = 32,
    KILN_CPU_MATRIX_PANELS = 48,
    KILN_CPU_BFLOAT_PAIRS = 64 /* added to either kind of panel */
};

typedef struct kiln_cpu_offer {
    kiln_cpu_form form;
    double cycles; /* on one core */
    void (*make)(kiln_cpu_maker *maker, const struct kiln_cpu_offer *offer);
    int size, variant; /* the family's own */
    int packing;       /* as in kiln_offer */
} kiln_cpu_offer;

/* Each adds its offers for the group, if it has any. Which it has never depends on the symbols. */
void kiln_cpu_offer_nest(kiln_cpu_survey *survey);
void kiln_cpu_offer_product(kiln_cpu_survey *survey);
void kiln_cpu_offer_packed(kiln_cpu_survey *survey);
void kiln_cpu_offer_thin_product(kiln_cpu_survey *survey);
void kiln_cpu_offer_winograd(kiln_cpu_survey *survey);
void kiln_cpu_offer_window(kiln_cpu_survey *survey);
void kiln_cpu_offer_rows(kiln_cpu_survey *survey);
void kiln_cpu_offer_attention(kiln_cpu_survey *survey);
void kiln_cpu_offer_paged(kiln_cpu_survey *survey);
void kiln_cpu_offer_recurrent(kiln_cpu_survey *survey);
void kiln_cpu_offer_scatter(kiln_cpu_survey *survey);
void kiln_cpu_offer_arg_reduce(kiln_cpu_survey *survey);
void kiln_cpu_offer_top_k(kiln_cpu_survey *survey);
void kiln_cpu_offer_running_sum(kiln_cpu_survey *survey);
void kiln_cpu_offer_fft(kiln_cpu_survey *survey);
void kiln_cpu_offer_rare(kiln_cpu_survey *survey);

bool kiln_cpu_tiles_attention(const kiln_node *node);

void kiln_cpu_offer_add(kiln_cpu_survey *survey, kiln_cpu_offer offer);
double kiln_cpu_size_of(const kiln_cpu_survey *survey, kiln_dim size);
double kiln_cpu_count_of(const kiln_cpu_survey *survey, const kiln_value *value);

/* The input behind an anchor's operand, which a cast or a pad may stand before. */
const kiln_operand *kiln_cpu_operand(const kiln_group *group, int index);
/* The one node that reads the value, if nothing else needs it. */
const kiln_node *kiln_cpu_only_reader(const kiln_group *group, const kiln_value *value);

/* Axes from outermost to innermost with `last` moved to the end, such as channels last for 1. */
void kiln_cpu_order_ending(int rank, int last, int *order);
/* Whether neighbours along the axis are neighbours in memory. */
bool kiln_cpu_is_unit(const kiln_shape *shape, const kiln_view *view, int axis);

/* Less work than this is not worth handing to other threads. */
enum { KILN_CPU_SHARED_CYCLES = 24000 };
/* How many tasks to cut that much work into. */
int64_t kiln_cpu_task_count(double cycles, int threads);

/* Whether it is a float type that FP32 kernels can serve. */
static inline bool kiln_cpu_fits_float(kiln_dtype dtype) {
    return dtype == KILN_FLOAT32 || dtype == KILN_FLOAT16 || dtype == KILN_BFLOAT16;
}
