#include "cuda/product/relay.h"

#include "base/numbers.h"
#include "cuda/product/macros.h"

enum { OTHER_REGISTERS = 28, PRODUCT_REGISTERS = 30, OTHER_BYTES = 512, MOST_STAGES = 3 };

static int panel_bytes(int size) { return size > 32 ? 128 : 64; }

/* A product must also fit in the registers that its thread starts with. */
static bool fits_registers(const kiln_relay *r) {
    int at_start = 512 / (r->warps / 4 + 1) / 8 * 8, grown = r->warps == 8    ? 232
                                                             : r->warps == 12 ? 160
                                                                              : 112;
    return OTHER_REGISTERS + (r->keys + r->value_size) / 2 + r->overlaps * r->keys / 4 <= grown &&
           PRODUCT_REGISTERS + kiln_max(r->keys, r->value_size) / 2 <= at_start;
}

bool kiln_relay_complete(const kiln_target *target, int key_size, int value_size, kiln_relay *r) {
    r->key_width = panel_bytes(key_size), r->value_width = panel_bytes(value_size);
    r->key_size = key_size, r->value_size = (int)kiln_round_up(value_size, 8);
    if (r->warps % 4 || r->keys % 16 || !fits_registers(r)) return false;
    int key_row = (int)kiln_round_up((int64_t)2 * key_size, r->key_width),
        value_row = (int)kiln_round_up((int64_t)2 * value_size, r->value_width);
    int queries = 16 * r->warps * key_row, stage = r->keys * (key_row + value_row);
    int available = target->shared_bytes_per_block - OTHER_BYTES;
    r->query_stages = 2 * queries + 2 * stage <= available ? 2 : 1;
    r->stages = (int)kiln_min((available - r->query_stages * queries) / stage, MOST_STAGES);
    r->shared_bytes = r->query_stages * queries + r->stages * stage + OTHER_BYTES;
    return r->stages >= 2;
}

void kiln_relay_define(kiln_kernel *kernel, const kiln_relay *r) {
    const kiln_constant_macro macros[] = {{"KEY_WIDTH", r->key_width},
                                          {"VALUE_WIDTH", r->value_width},
                                          {"STAGES", r->stages},
                                          {"QUERY_STAGES", r->query_stages},
                                          {"SHARED_BYTES", r->shared_bytes},
                                          {"OVERLAPS", r->overlaps},
                                          {"RESULT_COLUMNS", r->value_size}};
    kiln_define_all(kernel, macros, KILN_COUNT(macros));
    kiln_dtype type = kernel->group->anchor->in[0]->dtype;
    kiln_define_wgmma(kernel, type, r->keys);
    kiln_define_wgmma_from_registers(kernel, type, r->value_size, true);
    kernel->launch.block = 32 * r->warps + 128;
    kernel->launch.shared_bytes = r->shared_bytes;
}
