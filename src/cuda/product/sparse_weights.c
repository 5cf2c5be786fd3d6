/* Packs 2:4 weights into panels that the tensor cores read just as they arrive. A panel holds the
 * weights that are kept, in blocks of 8 filters by 16 bytes, and then their places, thread by
 * thread.
 */
#include "base/numbers.h"
#include "cuda/product/sparse.h"

enum { KEPT_BYTES = KILN_PANEL_FILTERS * KILN_SPARSE_STEP_BYTES / 2, DIGITS = 4 };

/* An index as digits, the lowest first, each of which moves by so many bytes. The last has no
 * bound.
 */
typedef struct {
    int64_t size, bytes;
} digit;

typedef struct {
    int64_t count, from_stride;
    int digit_count;
    digit digits[DIGITS];
} packed_index;

typedef KILN_LIST(kiln_pack) pack_list;

/* Adds the axes of the longest stretch from `done` on that strides can describe, and gives its
 * length. */
static int64_t add_stretch(kiln_pack *pack, const packed_index *index, int64_t done) {
    int64_t bytes = (int64_t)kiln_dtype_size(pack->to_type), unit = 1, length = 0;
    pack->from_offset += done * index->from_stride;
    for (int i = 0; i < index->digit_count; i++) {
        const digit *d = &index->digits[i];
        int64_t size = i + 1 < index->digit_count ? d->size : index->count;
        int64_t count = kiln_min(size, (index->count - done) / unit);
        pack->to_offset += done / unit % size * d->bytes / bytes;
        if (count) {
            pack->size[pack->rank] = count;
            pack->from_stride[pack->rank] = unit * index->from_stride;
            pack->to_stride[pack->rank++] = d->bytes / bytes;
            length = count * unit;
        }
        unit *= size;
    }
    return length;
}

static void add_packs(kiln_arena *arena, pack_list *packs, kiln_pack start,
                      const packed_index *filters, const packed_index *depth) {
    for (int64_t filter = 0; filter < filters->count;) {
        kiln_pack some = start;
        filter += add_stretch(&some, filters, filter);
        for (int64_t done = 0; done < depth->count;) {
            kiln_pack pack = some;
            done += add_stretch(&pack, depth, done);
            KILN_PUSH(arena, packs, pack);
        }
    }
}

/* A thread has the sums of rows r and r + 8 of each 16. For a result of bytes, they are made
 * neighbouring filters. */
static packed_index filter_index(const kiln_wgmma_problem *problem, const kiln_product *product,
                                 int64_t row_bytes, int64_t eight_bytes, int64_t sixteen_bytes) {
    int64_t panels = product->group->sibling || product != &problem->product ? 2 : 1;
    bool pairs = problem->staged.result_bytes == 1;
    digit row = {8, row_bytes}, eight = {2, eight_bytes};
    const kiln_dim *stride = product->weights->view.stride;
    return (packed_index){kiln_dim_usual(product->filters),
                          kiln_dim_usual(stride[product->is_conv ? 0 : product->column_axis]),
                          4,
                          {pairs ? eight : row,
                           pairs ? row : eight,
                           {4, sixteen_bytes},
                           {0, panels * kiln_sparse_panel_bytes(product)}}};
}

static int64_t tap_offset(const kiln_product *product, int64_t tap) {
    const kiln_operand *weights = product->weights;
    int64_t offset = kiln_dim_usual(weights->view.offset);
    for (int axis = weights->value->shape.rank - 1; axis >= 2 && product->is_conv; axis--) {
        int64_t size = kiln_dim_usual(weights->value->shape.dim[axis]);
        offset += tap % size * kiln_dim_usual(weights->view.stride[axis]);
        tap /= size;
    }
    return offset;
}

static void add_product(kiln_arena *arena, pack_list *packs, const kiln_wgmma_problem *problem,
                        const kiln_product *product, int64_t first_byte, int64_t step_bytes) {
    int64_t bytes = product->element_bytes, channels = kiln_dim_usual(product->channels);
    int64_t stride = kiln_dim_usual(
        product->weights->view.stride[product->is_conv ? 1 : product->column_axis - 1]);
    digit steps = {0, product->taps * step_bytes};
    packed_index kept_filters = filter_index(problem, product, 16, 512, 1024);
    packed_index fours = {channels / 4, 4 * stride, 3, {{8 / bytes, 2 * bytes}, {4, 128}, steps}};

    /* In 16 bits, a thread's word has the places of 16 channels in both its rows, and a quad's
     * those of a step. In 8 bits a word has 32 channels of one row, and a step takes two words. */
    packed_index place_filters = filter_index(problem, product, 16, 2, 128);
    packed_index sixteens = {channels / 16, 16 * stride, 2, {{4, 4}, steps}};
    if (bytes == 1) {
        place_filters = filter_index(problem, product, 32, 8, 256);
        sixteens = (packed_index){channels / 16, 16 * stride, 4, {{2, 2}, {2, 16}, {2, 4}, steps}};
    }
    for (int64_t tap = 0; tap < product->taps; tap++) {
        kiln_pack pack = {.source = product->weights->view.constant,
                          .from_type = product->type,
                          .to_type = product->type,
                          .from_offset = tap_offset(product, tap),
                          .to_offset = (first_byte + tap * step_bytes) / bytes,
                          .part = KILN_PACK_KEPT,
                          .depth_stride = stride};
        add_packs(arena, packs, pack, &kept_filters, &fours);
        pack.part = KILN_PACK_PLACES;
        pack.to_offset += KEPT_BYTES / bytes;
        add_packs(arena, packs, pack, &place_filters, &sixteens);
    }
}

int kiln_sparse_panel_bytes(const kiln_product *product) {
    return KEPT_BYTES + KILN_PANEL_FILTERS * KILN_SPARSE_STEP_BYTES / product->element_bytes / 8;
}

kiln_view kiln_sparse_pack(kiln_kernel *kernel, const kiln_wgmma_problem *problem) {
    const kiln_product *product = &problem->product;
    int64_t panel = kiln_sparse_panel_bytes(product);
    int64_t step_bytes = kiln_ceil_div(kiln_dim_usual(product->filters), KILN_PANEL_FILTERS) *
                         (product->group->sibling ? 2 : 1) * panel;
    pack_list packs = {0};
    add_product(kernel->arena, &packs, problem, product, 0, step_bytes);
    if (product->group->sibling)
        add_product(kernel->arena, &packs, problem, &problem->gate, panel, step_bytes);
    int64_t bytes = problem->channel_blocks * product->taps * step_bytes;
    return (kiln_view){.buffer = kiln_add_weights(kernel->out, bytes, packs.items, packs.count),
                       .offset = kiln_dim_times(product->batches, 0)};
}
