/* DEFLATE (RFC 1951), with which zip archives are compressed. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* False unless the stream is sound and gives exactly `size` bytes. */
bool cli_inflate(const char *stream, size_t stream_size, char *data, size_t size);
