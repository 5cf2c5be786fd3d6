#include "cuda/product/paged.h"

#include "base/dtype.h"
#include "base/numbers.h"
#include "cuda/emit/family.h"

enum { MOST_POSITIONS = 1 << 30, PREPARING_BLOCK = 256 };

kiln_paged kiln_paged_of(const kiln_group *group) {
    kiln_value *const *in = group->anchor->in;
    const kiln_dim *q = in[KILN_PAGED_QUERY]->shape.dim, *pool = in[KILN_PAGED_KEYS]->shape.dim,
                   *pages = in[KILN_PAGED_PAGES]->shape.dim;
    kiln_paged paged = {.attrs = &group->anchor->attrs.paged_attention,
                        .operand = in[KILN_PAGED_QUERY]->dtype,
                        .cache = in[KILN_PAGED_KEYS]->dtype,
                        .heads = kiln_dim_usual(q[1]),
                        .key_heads = kiln_dim_usual(pool[1]),
                        .head_size = kiln_dim_usual(q[2]),
                        .tokens = q[0],
                        .sequences = pages[0],
                        .page_slots = pool[2],
                        .has_one_page = kiln_dim_is(pages[1], 1)};
    paged.heads_per_key = paged.heads / paged.key_heads;
    kiln_dim most = kiln_dim_min(pool[0], kiln_dim_constant(kiln_group_dims(group), 1));
    paged.capacity =
        kiln_dim_min(kiln_dim_mul(pool[2], pages[1]), kiln_dim_times(most, MOST_POSITIONS));
    return paged;
}

const kiln_operand *kiln_paged_operand(const kiln_group *group, int index) {
    return kiln_group_input(group, group->anchor->in[index]);
}

int kiln_paged_lanes(const kiln_group *group, int most) {
    const kiln_operand *keys = kiln_paged_operand(group, KILN_PAGED_KEYS),
                       *values = kiln_paged_operand(group, KILN_PAGED_VALUES);
    int lanes = (int)kiln_min(most, 16 / (int64_t)kiln_dtype_size(keys->value->dtype));
    while (lanes > 1 && !(kiln_dim_is_multiple_of(keys->value->shape.dim[3], lanes) &&
                          kiln_dim_is_multiple_of(keys->view.offset, lanes) &&
                          kiln_dim_is_multiple_of(values->view.offset, lanes)))
        lanes /= 2;
    return lanes;
}

static void define_numbers(kiln_kernel *kernel, const kiln_paged *paged) {
    const kiln_paged_attrs *attrs = paged->attrs;
    double scale = attrs->scale * attrs->cache_scale;
    const kiln_constant_macro macros[] = {{"HEADS", paged->heads},
                                          {"KEY_HEADS", paged->key_heads},
                                          {"HEAD_SIZE", paged->head_size},
                                          {"HAS_ONE_PAGE", paged->has_one_page},
                                          {"WINDOW", kiln_min(attrs->window, MOST_POSITIONS)},
                                          {"HAS_CAP", attrs->cap > 0},
                                          {"SCALE_IS_POSITIVE", (float)scale > 0}};
    kiln_define_all(kernel, macros, KILN_COUNT(macros));
    kiln_define_number(kernel, "SCALE", paged->operand, scale);
    kiln_define_number(kernel, "CAP", paged->operand, attrs->cap);
    kiln_define_number(kernel, "CACHE_SCALE", paged->operand, attrs->cache_scale);
    kiln_define_size(kernel, "TOKENS", paged->tokens);
    kiln_define_size(kernel, "SEQUENCES", paged->sequences);
    kiln_define_size(kernel, "CAPACITY", paged->capacity);
    kiln_define_size(kernel, "PAGE_SLOTS", paged->page_slots);
    kiln_define_size(kernel, "PAGE_COUNT",
                     kernel->group->anchor->in[KILN_PAGED_KEYS]->shape.dim[0]);
}

kiln_kernel *kiln_paged_begin(const kiln_target *target, const kiln_group *group, int lanes,
                              int written_lanes, kiln_program_builder *out) {
    static const char *const readers[] = {"read_query", "read_key", "read_value"},
                             *const names[] = {"QUERY", "KEY", "VALUE"};
    const kiln_node *anchor = group->anchor;
    kiln_paged paged = kiln_paged_of(group);
    kiln_kernel *kernel = kiln_kernel_begin(target, group, out);
    for (int i = KILN_PAGED_QUERY; i <= KILN_PAGED_VALUE; i++) {
        kiln_emit_reader(kernel, readers[i], anchor->in[i], 2, lanes);
        kiln_define_overflow(kernel, names[i], anchor->in[i]);
    }
    kiln_emit_writer(kernel, "write_result", anchor->out[0], 2, written_lanes);
    kiln_define(kernel, "LANES", lanes);
    kiln_define(kernel, "WRITTEN_LANES", written_lanes);
    kiln_define_type(kernel, "Value", anchor->in[0]);
    kiln_define_text(kernel, "OPERAND", kiln_cuda_stored_type(paged.operand));
    kiln_define_text(kernel, "CACHE", kiln_cuda_stored_type(paged.cache));
    define_numbers(kernel, &paged);
    kiln_define_operand(kernel, "KEY_POOL", kiln_paged_operand(group, KILN_PAGED_KEYS));
    kiln_define_operand(kernel, "VALUE_POOL", kiln_paged_operand(group, KILN_PAGED_VALUES));
    kiln_define_strided_operand(kernel, "STARTS", KILN_PAGED_STARTS);
    kiln_define_strided_operand(kernel, "LENGTHS", KILN_PAGED_LENGTHS);
    kiln_define_strided_operand(kernel, "PAGES", KILN_PAGED_PAGES);
    return kernel;
}

void kiln_paged_finish_prepare(kiln_kernel *kernel, int lanes, kiln_dim when, bool lists_tiles) {
    kiln_paged paged = kiln_paged_of(kernel->group);
    kiln_dim threads = kiln_dim_times(paged.tokens, paged.key_heads * paged.head_size / lanes);
    kiln_define(kernel, "BLOCK", kernel->launch.block = PREPARING_BLOCK);
    kernel->launch.grid[0] =
        kiln_dim_mul(when, kiln_dim_plus(kiln_dim_ceil_div(threads, PREPARING_BLOCK), lists_tiles));
    kiln_kernel_finish(kernel, "paged_prepare.cu");
}
