#include "cuda/product/planes.h"

#include "base/numbers.h"

enum { MOST_CHUNKS = 16 };

static int64_t pixel_bytes(const kiln_product *product) {
    return kiln_dim_usual(product->channels) * product->groups * product->element_bytes;
}

bool kiln_fits_planes(const kiln_target *target, const kiln_product *product) {
    const kiln_window *window = &product->window;
    for (int i = 0; i < 2; i++)
        if (window->stride[i] > 2 || window->dilation[i] > 8 || window->size[i] > 16) return false;
    return kiln_target_has(target, KILN_HAS_ASYNC_COPY) && product->is_conv && product->taps > 1 &&
           !product->is_volume && product->packs_weights && pixel_bytes(product) % 16 == 0 &&
           pixel_bytes(product) / 16 <= MOST_CHUNKS && kiln_product_pitch(product, product->input);
}

kiln_patch_planes kiln_planes_for_tile(const kiln_product *product, int tile_y, int tile_x) {
    const kiln_window *w = &product->window;
    kiln_patch_planes it = {tile_y, tile_x, .chunks = (int)pixel_bytes(product) / 16};
    it.patch_y = (int)((tile_y - 1) * w->stride[0] + (w->size[0] - 1) * w->dilation[0] + 1);
    it.patch_x = (int)((tile_x - 1) * w->stride[1] + (w->size[1] - 1) * w->dilation[1] + 1);
    /* A second plane starts in other banks, since neighbouring threads write to both. */
    int64_t chunks = it.patch_y * kiln_ceil_div(it.patch_x, w->stride[1]) * (it.chunks | 1);
    it.plane_bytes = 16 * (int)(kiln_round_up(chunks, 8) + 4);
    it.bytes = (int)w->stride[1] * it.plane_bytes;
    return it;
}

kiln_dim kiln_plane_tiles(const kiln_product *product, const kiln_patch_planes *planes) {
    const kiln_dim *size = product->window.out;
    return kiln_dim_mul(kiln_dim_mul(product->images, kiln_dim_ceil_div(size[0], planes->tile_y)),
                        kiln_dim_ceil_div(size[1], planes->tile_x));
}

void kiln_define_planes(kiln_kernel *kernel, const kiln_product *product, const kiln_operand *input,
                        const kiln_patch_planes *planes, int blocks_per_sm) {
    const kiln_constant_macro macros[] = {
        {"TILE_Y", planes->tile_y},           {"TILE_X", planes->tile_x},
        {"PATCH_Y", planes->patch_y},         {"PATCH_X", planes->patch_x},
        {"PLANE_BYTES", planes->plane_bytes}, {"THREADS", kernel->launch.block},
        {"BLOCKS_PER_SM", blocks_per_sm}};
    kiln_product_define(kernel, product);
    kiln_define_all(kernel, macros, KILN_COUNT(macros));
    kiln_define_operand(kernel, "INPUT", input);
    kiln_define_size(kernel, "INPUT_PITCH", kiln_product_pitch(product, input));
    kiln_define_upcoming_weights(kernel);
    kiln_define_direction(kernel);
    kiln_dim tiles = kiln_plane_tiles(product, planes);
    int64_t resident = (int64_t)kernel->target->multiprocessors * blocks_per_sm;
    kernel->launch.grid[0] = kiln_dim_min(tiles, kiln_dim_constant(kiln_dims_of(tiles), resident));
}
