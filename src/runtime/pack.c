#include "runtime/pack.h"

#include "base/dtype.h"
#include "base/numbers.h"

#include <stdlib.h>
#include <string.h>

enum { TILE_ELEMENTS = 2048, TRANSPOSED_COLUMNS = 32 };

typedef struct {
    int64_t size, from_stride, to_stride;
} axis;

static int outermost_first(const void *a, const void *b) {
    int64_t left = llabs(((const axis *)a)->to_stride), right = llabs(((const axis *)b)->to_stride);
    return (left < right) - (left > right);
}

static int merge_axes(axis *axes, int count) {
    int merged = 0;
    for (int i = 0; i < count; i++) {
        axis inner = axes[i], *outer = merged ? &axes[merged - 1] : NULL;
        if (outer && outer->from_stride == inner.size * inner.from_stride &&
            outer->to_stride == inner.size * inner.to_stride)
            *outer = (axis){outer->size * inner.size, inner.from_stride, inner.to_stride};
        else
            axes[merged++] = inner;
    }
    return merged;
}

kiln_pack kiln_pack_simplify(const kiln_pack *pack) {
    axis axes[KILN_MAX_RANK];
    int rank = 0;
    for (int i = 0; i < pack->rank; i++)
        if (pack->size[i] != 1)
            axes[rank++] = (axis){pack->size[i], pack->from_stride[i], pack->to_stride[i]};
    qsort(axes, (size_t)rank, sizeof *axes, outermost_first);
    for (rank = merge_axes(axes, rank); rank < 2; rank++) {
        axes[1] = rank ? axes[0] : (axis){1};
        axes[0] = (axis){1};
    }
    /* A tile's rows run along whichever other axis is densest in the source. */
    int rows = rank - 2;
    for (int i = 0; i < rank - 2; i++)
        if (llabs(axes[i].from_stride) < llabs(axes[rows].from_stride)) rows = i;
    axis densest = axes[rows];
    memmove(&axes[rows], &axes[rows + 1], (size_t)(rank - 2 - rows) * sizeof *axes);
    axes[rank - 2] = densest;

    kiln_pack simple = *pack;
    simple.rank = rank;
    for (int i = 0; i < rank; i++) {
        simple.size[i] = axes[i].size;
        simple.from_stride[i] = axes[i].from_stride;
        simple.to_stride[i] = axes[i].to_stride;
    }
    return simple;
}

/* A tile's extent along an axis. */
static int64_t tile_side(const kiln_pack *pack, int at) {
    int last = pack->rank - 1;
    if (at < last - 1) return 1;
    bool transposes = pack->from_stride[last] != 1 && pack->size[last - 1] > 1;
    int64_t columns =
        kiln_max(1, kiln_min(pack->size[last], transposes ? TRANSPOSED_COLUMNS : TILE_ELEMENTS));
    return at == last ? columns : TILE_ELEMENTS / columns;
}

int64_t kiln_pack_tile_count(const kiln_pack *pack) {
    int64_t count = 1;
    for (int at = 0; at < pack->rank; at++)
        count *= kiln_ceil_div(pack->size[at], tile_side(pack, at));
    return count;
}

/* Elements in memory, with strides in bytes. */
typedef struct {
    char *data;
    int64_t row_stride, column_stride;
} plane;

static inline void copy_elements(plane to, plane from, int64_t rows, int64_t columns, size_t size) {
    for (int64_t row = 0; row < rows; row++)
        for (int64_t column = 0; column < columns; column++)
            memcpy(to.data + row * to.row_stride + column * to.column_stride,
                   from.data + row * from.row_stride + column * from.column_stride, size);
}

static void copy_plane(plane to, plane from, int64_t rows, int64_t columns, int64_t size) {
    if (to.column_stride == size && from.column_stride == size)
        copy_elements(to, from, rows, 1, (size_t)(columns * size));
    else if (size == 1)
        copy_elements(to, from, rows, columns, 1);
    else if (size == 2)
        copy_elements(to, from, rows, columns, 2);
    else if (size == 4)
        copy_elements(to, from, rows, columns, 4);
    else
        copy_elements(to, from, rows, columns, 8);
}

/* To nearest, ties away from zero, as the GPU's conversion does. */
static void round_to_tf32(char *data, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        uint32_t bits;
        memcpy(&bits, data + 4 * i, 4);
        if ((bits & 0x7FFFFFFF) < 0x7F7FF000) bits = (bits + 0x1000) & ~0x1FFFu;
        memcpy(data + 4 * i, &bits, 4);
    }
}

static void squeeze_plane(plane to, plane from, int64_t rows, int64_t columns, int64_t stride) {
    for (int64_t row = 0; row < rows; row++)
        for (int64_t column = 0; column < columns; column++) {
            uint32_t words[4];
            memcpy(words, from.data + row * from.row_stride + column * from.column_stride,
                   sizeof words);
            char *at = to.data + row * to.row_stride + column * to.column_stride;
            for (int i = 0; i < 3; i++, at += stride * 4) {
                uint32_t word = (words[i] & 0x3F3F3F3F) | (words[3] << (6 - 2 * i) & 0xC0C0C0C0);
                memcpy(at, &word, sizeof word);
            }
        }
}

/* The two places, in rising order, that cover the weights among four that are not zero. */
static inline unsigned places_of(const char *from, int64_t stride, size_t size,
                                 unsigned magnitude) {
    static const uint8_t by_mask[16] = {4, 4, 4, 4, 8, 8, 9, 4, 12, 12, 13, 4, 14, 8, 9, 4};
    unsigned mask = 0;
    for (int k = 0; k < 4; k++) {
        uint16_t bits = 0;
        memcpy(&bits, from + k * stride, size);
        mask |= (unsigned)((bits & magnitude) != 0) << k;
    }
    return by_mask[mask];
}

static inline void compress(const kiln_pack *pack, plane to, plane from, int64_t rows,
                            int64_t columns, size_t size) {
    int64_t stride = pack->depth_stride * (int64_t)size;
    unsigned magnitude = 0xFFFFu >> (16 - 8 * size + kiln_dtype_is_float(pack->from_type));
    for (int64_t row = 0; row < rows; row++)
        for (int64_t column = 0; column < columns; column++) {
            const char *source = from.data + row * from.row_stride + column * from.column_stride;
            char *at = to.data + row * to.row_stride + column * to.column_stride;
            uint16_t places = (uint16_t)places_of(source, stride, size, magnitude);
            if (pack->part == KILN_PACK_KEPT) {
                memcpy(at, source + places % 4 * stride, size);
                memcpy(at + size, source + places / 4 * stride, size);
                continue;
            }
            for (int k = 4; k < 16; k += 4)
                places |= (uint16_t)(places_of(source + k * stride, stride, size, magnitude) << k);
            places ^= 0x4444;
            memcpy(at, &places, sizeof places);
        }
}

static void pack_tile(const kiln_pack *pack, plane to, plane from, int64_t rows, int64_t columns) {
    if (pack->part != KILN_PACK_WHOLE) {
        if (kiln_dtype_size(pack->from_type) == 1)
            compress(pack, to, from, rows, columns, 1);
        else
            compress(pack, to, from, rows, columns, 2);
        return;
    }
    if (pack->squeezed_stride) {
        squeeze_plane(to, from, rows, columns, pack->squeezed_stride);
        return;
    }
    int64_t from_size = (int64_t)kiln_dtype_size(pack->from_type);
    int64_t to_size = (int64_t)kiln_dtype_size(pack->to_type);
    bool rounds = pack->round_to_tf32 && pack->to_type == KILN_FLOAT32;
    if (pack->from_type == pack->to_type && !rounds) {
        copy_plane(to, from, rows, columns, to_size);
        return;
    }
    char gathered[8 * TILE_ELEMENTS], converted[8 * TILE_ELEMENTS];
    copy_plane((plane){gathered, columns * from_size, from_size}, from, rows, columns, from_size);
    kiln_convert(pack->to_type, converted, pack->from_type, gathered, rows * columns);
    if (rounds) round_to_tf32(converted, rows * columns);
    copy_plane(to, (plane){converted, columns * to_size, to_size}, rows, columns, to_size);
}

static plane plane_at(const void *data, kiln_dtype dtype, int64_t offset, const int64_t *strides) {
    int64_t size = (int64_t)kiln_dtype_size(dtype);
    return (plane){(char *)data + offset * size, strides[0] * size, strides[1] * size};
}

void kiln_pack_tiles(const kiln_pack *pack, void *to, int64_t first, int64_t end) {
    int rows = pack->rank - 2;
    for (int64_t tile = first; tile < end; tile++) {
        int64_t from_offset = pack->from_offset, to_offset = pack->to_offset, rest = tile;
        int64_t extent[KILN_MAX_RANK] = {0};
        for (int at = pack->rank - 1; at >= 0; at--) {
            int64_t side = tile_side(pack, at), tiles = kiln_ceil_div(pack->size[at], side);
            int64_t start = rest % tiles * side;
            rest /= tiles;
            extent[at] = kiln_min(side, pack->size[at] - start);
            from_offset += start * pack->from_stride[at];
            to_offset += start * pack->to_stride[at];
        }
        pack_tile(
            pack, plane_at(to, pack->to_type, to_offset, &pack->to_stride[rows]),
            plane_at(pack->source->data, pack->from_type, from_offset, &pack->from_stride[rows]),
            extent[rows], extent[rows + 1]);
    }
}
