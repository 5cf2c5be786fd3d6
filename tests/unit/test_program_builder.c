#include "expect.h"
#include "schedule/program_builder.h"

static kiln_buffer *buffer_for_at_most(int64_t most) {
    kiln_dims *dims = kiln_dims_create(kiln_scratch());
    kiln_dim count = kiln_dim_new_symbol(dims, (kiln_symbol){"count", 0, most, 0, true});
    return kiln_temporary_buffer(kiln_scratch(), kiln_dim_times(count, 8));
}

/* Only a late size gets a RESERVE step, so any other buffer needs its address from the arena. */
static void a_buffer_is_late_only_if_its_size_is(void) {
    const kiln_buffer *open = buffer_for_at_most(5), *empty = buffer_for_at_most(0);
    EXPECT(kiln_dim_is_late(open->bytes) && open->kind == KILN_BUFFER_LATE);
    EXPECT(kiln_dim_is(empty->bytes, 0) && empty->kind == KILN_BUFFER_ARENA);
}

int main(void) { return RUN(a_buffer_is_late_only_if_its_size_is); }
