/* Weight packing against a plain loop, and the arena planner against its promises. */
#include "base/dtype.h"
#include "expect.h"
#include "runtime/layout.h"

#include <string.h>

static int64_t random_below(int64_t bound) {
    static uint64_t state = 1;
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (int64_t)(state >> 33) % bound;
}

/* Strides for the axes in a random order, with gaps. Returns the elements spanned. */
static int64_t scatter_axes(const kiln_pack *pack, int64_t *strides, int64_t *offset) {
    int64_t span = 1 + (random_below(5) == 0);
    memset(strides, 0, sizeof pack->size);
    *offset = 0;
    for (int placed = 0; placed < pack->rank;) {
        int64_t axis = random_below(pack->rank);
        if (strides[axis]) continue;
        strides[axis] = random_below(8) ? span : -span;
        if (strides[axis] < 0) *offset += span * (pack->size[axis] - 1);
        span *= pack->size[axis] + (random_below(4) == 0);
        placed++;
    }
    return span;
}

static void pack_plainly(const kiln_pack *pack, void *to, int axis, int64_t from_at,
                         int64_t to_at) {
    if (axis == pack->rank)
        kiln_store_float(pack->to_type, to, to_at,
                         kiln_load_float(pack->from_type, pack->source->data, from_at));
    for (int64_t i = 0; axis < pack->rank && i < pack->size[axis]; i++)
        pack_plainly(pack, to, axis + 1, from_at + i * pack->from_stride[axis],
                     to_at + i * pack->to_stride[axis]);
}

static void packs_match_a_plain_loop(void) {
    const kiln_dtype types[] = {KILN_FLOAT32, KILN_FLOAT16, KILN_INT8, KILN_INT64, KILN_BFLOAT16};
    for (int turn = 0; turn < 300; turn++) {
        kiln_arena *arena = kiln_arena_create(kiln_scratch());
        kiln_blob blob = {0};
        kiln_pack pack = {&blob, types[random_below(5)], types[random_below(5)]};
        pack.rank = turn % 5;
        for (int axis = 0; axis < pack.rank; axis++)
            pack.size[axis] = 1 + random_below((int64_t[]){0, 9000, 300, 40, 12}[pack.rank]);
        int64_t from_count = scatter_axes(&pack, pack.from_stride, &pack.from_offset);
        size_t to_count = (size_t)scatter_axes(&pack, pack.to_stride, &pack.to_offset);
        char *from = KILN_NEW(arena, char, 8 * (size_t)from_count + 1) + 1;
        for (int64_t i = 0; i < from_count; i++)
            kiln_store_int(pack.from_type, from, i, random_below(255) - 127);
        blob.data = from;
        void *packed = kiln_alloc(arena, to_count, 8), *right = kiln_alloc(arena, to_count, 8);
        kiln_pack_weights(&(kiln_buffer){.packs = {&pack, 1}}, packed, 2);
        pack_plainly(&pack, right, 0, pack.from_offset, pack.to_offset);
        EXPECT(!memcmp(packed, right, 8 * to_count));
        kiln_arena_destroy(arena);
    }
}

static void tf32_rounds_to_nearest(void) {
    float from[] = {1 + 0x1p-12f, 1 + 0x3p-12f, -0x1.FFFFFEp127f}, to[3] = {0};
    kiln_blob blob = {from, sizeof from};
    kiln_pack pack = {&blob, KILN_FLOAT32, KILN_FLOAT32, true, 1, 0, 0, {3}, {1}, {1}};
    kiln_pack_weights(&(kiln_buffer){.packs = {&pack, 1}}, to, 1);
    EXPECT(to[0] == 1 && to[1] == 1 + 0x1p-10f && to[2] == from[2]);
}

static void add_buffer(kiln_program *program, int64_t bytes, int64_t first, int64_t last) {
    kiln_buffer buffer = {(uint32_t)program->buffers.count, KILN_BUFFER_ARENA,
                          kiln_dim_constant(program->dims, bytes), .first_launch = (uint32_t)first,
                          .last_launch = (uint32_t)last};
    KILN_PUSH(program->arena, &program->buffers,
              kiln_copy(program->arena, &buffer, 1, sizeof buffer));
}

static void live_buffers_never_share_memory(void) {
    enum { COUNT = 400 };
    kiln_program program = {kiln_scratch(), kiln_dims_create(kiln_scratch()),
                            .launches.count = 200};
    for (int i = 0; i < COUNT; i++) {
        int64_t first = random_below(200);
        add_buffer(&program, random_below(9) * random_below(5000), first, first + random_below(40));
    }
    int64_t offsets[COUNT], size = kiln_lay_out_arena(&program, NULL, offsets);
    KILN_EACH (item, &program.buffers) {
        const kiln_buffer *a = *item;
        int64_t end = offsets[a->id] + kiln_dim_usual(a->bytes);
        EXPECT(offsets[a->id] % KILN_BUFFER_ALIGNMENT == 0 && end <= size);
        KILN_EACH (other, &program.buffers) {
            const kiln_buffer *b = *other;
            if (a == b || a->last_launch < b->first_launch || b->last_launch < a->first_launch)
                continue;
            EXPECT(end <= offsets[b->id] ||
                   offsets[b->id] + kiln_dim_usual(b->bytes) <= offsets[a->id]);
        }
    }
}

static void a_chain_needs_two_buffers(void) {
    kiln_program program = {kiln_scratch(), kiln_dims_create(kiln_scratch()), .launches.count = 51};
    int64_t offsets[50];
    for (int i = 0; i < 50; i++) add_buffer(&program, 1024, i, i + 1);
    EXPECT(kiln_lay_out_arena(&program, NULL, offsets) == 2048);
}

int main(void) {
    return RUN(packs_match_a_plain_loop) + RUN(tf32_rounds_to_nearest) +
           RUN(live_buffers_never_share_memory) + RUN(a_chain_needs_two_buffers);
}
