// Tensor maps, with the checks that the driver documents.
#include "api.h"
#include "ptx.h"

namespace {

enum { TFLOAT32 = 11, OLDEST_WITH_MAPS = 12000 };

int describe(TensorMap *map, int type, unsigned rank, char *base, const u64 *size,
             const u64 *stride, const u32 *element_stride, int interleave, int swizzle, u32 inner) {
    static const u8 element_bytes[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4};
    if (card().driver < OLDEST_WITH_MAPS || card().sm < 90)
        return refuse(NOT_SUPPORTED, "this driver or card has no tensor maps");
    REQUIRE(reinterpret_cast<uintptr_t>(map) % 64 == 0 &&
            reinterpret_cast<uintptr_t>(base) % 16 == 0);
    REQUIRE(type >= 0 && type < (int)sizeof element_bytes && rank >= 1 && rank <= 5);
    REQUIRE(base && interleave == 0 && swizzle >= 0 && swizzle <= 3);
    memset(static_cast<void *>(map), 0, 128);
    map->base = base;
    map->rank = rank;
    map->element_bytes = element_bytes[type];
    map->swizzle_bytes = swizzle ? 16 << swizzle : 0;
    map->rounds_to_tf32 = type == TFLOAT32;
    map->box[0] = inner;
    REQUIRE(inner >= 1 && inner <= 256 && inner * map->element_bytes % 16 == 0);
    REQUIRE(!swizzle || inner * map->element_bytes <= map->swizzle_bytes);
    for (unsigned i = 0; i < rank; i++) {
        REQUIRE(size[i] >= 1 && size[i] < 1ull << 32 && element_stride[i] >= 1 &&
                element_stride[i] <= 8);
        REQUIRE(i == 0 || (stride[i - 1] % 16 == 0 && stride[i - 1] < 1ull << 40));
        map->size[i] = size[i];
        map->stride[i] = i ? stride[i - 1] : map->element_bytes;
        map->element_stride[i] = element_stride[i];
    }
    u64 span = map->element_bytes;
    for (unsigned i = 0; i < rank; i++) span += (size[i] - 1) * map->stride[i];
    REQUIRE(stays_in_allocation(base, span));
    return 0;
}

} // namespace

EXPORT int cuTensorMapEncodeTiled(TensorMap *map, int type, unsigned rank, char *base,
                                  const u64 *size, const u64 *stride, const u32 *box,
                                  const u32 *element_stride, int interleave, int swizzle, int,
                                  int) {
    ENTER();
    if (int refusal = describe(map, type, rank, base, size, stride, element_stride, interleave,
                               swizzle, box[0]))
        return refusal;
    for (unsigned i = 1; i < rank; i++) {
        REQUIRE(box[i] >= 1 && box[i] <= 256);
        map->box[i] = box[i];
    }
    return 0;
}

EXPORT int cuTensorMapEncodeIm2col(TensorMap *map, int type, unsigned rank, char *base,
                                   const u64 *size, const u64 *stride, const int *lower,
                                   const int *upper, u32 channels, u32 pixels,
                                   const u32 *element_stride, int interleave, int swizzle, int,
                                   int) {
    ENTER();
    REQUIRE(rank >= 3 && pixels >= 1 && pixels <= 1024);
    if (int refusal = describe(map, type, rank, base, size, stride, element_stride, interleave,
                               swizzle, channels))
        return refusal;
    map->im2col = true;
    map->box[1] = pixels;
    int reach = rank == 3 ? 1 << 15 : rank == 4 ? 1 << 7 : 1 << 4;
    for (unsigned i = 0; i < rank - 2; i++) {
        REQUIRE(lower[i] >= -reach && lower[i] < reach && upper[i] >= -reach && upper[i] < reach);
        REQUIRE((int64_t)size[i + 1] + upper[i] > lower[i]);
        map->lower[i] = lower[i];
        map->upper[i] = upper[i];
    }
    return 0;
}
