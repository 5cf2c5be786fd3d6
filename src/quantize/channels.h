/* A tensor's elements as floats, channel by channel. */
#pragma once

#include "graph/graph.h"

enum { KILN_CHANNEL_CHUNK = 1024 };

/* All of one channel, or else one element each of the channels from that one on. */
typedef struct {
    float x[KILN_CHANNEL_CHUNK];
    int64_t count, channel;
    bool is_one_channel;
} kiln_channel_chunk;

/* Returns how many elements each channel has. */
int64_t kiln_visit_channels(const kiln_tensor *tensor, int axis, int64_t channels,
                            void (*visit)(void *user, kiln_channel_chunk *chunk), void *user);
