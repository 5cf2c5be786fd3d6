#include "quantize/channels.h"

#include "base/dtype.h"
#include "base/numbers.h"

int64_t kiln_visit_channels(const kiln_tensor *tensor, int axis, int64_t channels,
                            void (*visit)(void *user, kiln_channel_chunk *chunk), void *user) {
    if (!channels) return 0;
    int64_t count = kiln_tensor_count(tensor), inner = 1;
    int64_t width = (int64_t)kiln_dtype_size(tensor->dtype);
    for (int i = axis + 1; i < tensor->rank; i++) inner *= tensor->shape[i];
    int64_t run = inner > 1 ? inner : channels;
    kiln_channel_chunk chunk = {.is_one_channel = inner > 1};
    for (int64_t start = 0; start < count; start += run)
        for (int64_t first = 0; first < run; first += KILN_CHANNEL_CHUNK) {
            chunk.count = kiln_min(KILN_CHANNEL_CHUNK, run - first);
            chunk.channel = inner > 1 ? start / run % channels : first;
            kiln_convert(KILN_FLOAT32, chunk.x, tensor->dtype,
                         (char *)tensor->data + (start + first) * width, chunk.count);
            visit(user, &chunk);
        }
    return count / channels;
}
