/* Fourier transforms, with a launch for each pass. Radices are large, since a pass is bound by
 * memory rather than by its arithmetic. */
#include "cuda/emit/family.h"

enum { BLOCK = 256, LARGEST_RADIX = 20, OPEN_RADIX = 16, MOST_PASSES = 32 };

/* How long the transforms are before each pass. */
typedef struct {
    int count;
    int64_t span[MOST_PASSES];
} passes;

/* The largest small factor, or else the least one. */
static int64_t radix_for(int64_t rest) {
    int64_t radix = LARGEST_RADIX;
    while (rest % radix) radix--;
    if (radix > 1) return radix;
    for (radix = LARGEST_RADIX + 1; radix * radix <= rest; radix++)
        if (rest % radix == 0) return radix;
    return rest;
}

static passes passes_for(kiln_dim length) {
    passes all = {0};
    int64_t most = kiln_dim_highest(length), span = 1;
    do {
        all.span[all.count++] = span;
        span *= kiln_dim_is_constant(length) ? radix_for(most / span) : OPEN_RADIX;
    } while (span < most && span <= INT32_MAX);
    return all;
}

/* An open length gives up its twos first, so a pass may only copy; the last takes what is left. */
static void define_span(kiln_kernel *kernel, const char *name, kiln_dim length, int64_t span) {
    if (kiln_dim_is_constant(length))
        kiln_define(kernel, name, span);
    else
        kiln_define_text(kernel, name,
                         kiln_format(kernel->arena, "least<int>(LENGTH & -LENGTH, %d)", (int)span));
}

static void make_pass(kiln_kernel *kernel, const passes *all, int pass, const kiln_view *work) {
    const kiln_node *node = kernel->group->anchor;
    const kiln_dim *size = node->in[0]->shape.dim;
    bool last = pass == all->count - 1;
    kiln_define_type(kernel, "Value", node->in[0]);
    kiln_define(kernel, "FIRST", pass == 0);
    kiln_define(kernel, "LAST", last);
    kiln_define(kernel, "COMPLEX", node->in_count > 1);
    kiln_define_size(kernel, "LENGTH", size[1]);
    kiln_define_items(kernel, kiln_dim_mul(size[0], size[1]), BLOCK);
    define_span(kernel, "SPAN", size[1], all->span[pass]);
    if (pass == 0) {
        kiln_emit_reader(kernel, "read_re", node->in[0], 1, 1);
        if (node->in_count > 1) kiln_emit_reader(kernel, "read_im", node->in[1], 1, 1);
    } else {
        kiln_define_pointer(kernel, "FROM", &work[(pass - 1) % 2], KILN_UINT8);
    }
    if (last) {
        kiln_define_text(kernel, "JOINED", "LENGTH");
        kiln_emit_writer(kernel, "write_re", node->out[0], 1, 1);
        kiln_emit_writer(kernel, "write_im", node->out[1], 1, 1);
    } else {
        define_span(kernel, "JOINED", size[1], all->span[pass + 1]);
        kiln_define_pointer(kernel, "TO", &work[pass % 2], KILN_UINT8);
    }
    kiln_kernel_finish(kernel, "fft.cu");
}

static void list(const kiln_target *target, const kiln_group *group, const int64_t *symbols,
                 kiln_arena *arena, kiln_offers *offers) {
    if (!kiln_group_is(group, KILN_OP_FFT)) return;
    int count = passes_for(group->anchor->in[0]->shape.dim[1]).count;
    double pass_us = kiln_group_traffic(group, symbols) / target->costs.bytes_per_us;
    kiln_offer_plain(target, group, symbols, count, (count - 1) * pass_us, arena, offers);
}

static bool make(const kiln_target *target, const kiln_group *group, kiln_tactic tactic,
                 kiln_program_builder *out) {
    if (!kiln_group_is(group, KILN_OP_FFT) || !kiln_is_plain(tactic)) return false;
    const kiln_value *x = group->anchor->in[0];
    passes all = passes_for(x->shape.dim[1]);
    kiln_dim bytes = kiln_dim_times(kiln_dim_mul(x->shape.dim[0], x->shape.dim[1]),
                                    x->dtype == KILN_FLOAT64 ? 16 : 8);
    kiln_view work[2] = {0};
    for (int i = 0; i < 2 && i < all.count - 1; i++) work[i] = kiln_workspace_view(out, bytes);
    for (int pass = 0; pass < all.count; pass++)
        make_pass(kiln_kernel_begin(target, group, out), &all, pass, work);
    return true;
}

const kiln_cuda_family kiln_cuda_fft = {&kiln_plain_form, list, make};
