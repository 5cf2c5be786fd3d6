/* A program: everything that one device needs to run a graph, as plain data. */
#pragma once

#include "base/os.h"
#include "graph/graph.h"
#include "program/choice.h"

/* A strided, converting copy from a constant into a weight buffer. Offsets and strides count
 * elements. These describe every packing, so a plan holds each weight once. */
typedef struct {
    const kiln_blob *source;
    kiln_dtype from_type, to_type;
    bool round_to_tf32;
    int rank;
    int64_t from_offset, to_offset;
    int64_t size[KILN_MAX_RANK], from_stride[KILN_MAX_RANK], to_stride[KILN_MAX_RANK];
    /* Unless 0, an element begins four words of six-bit codes, which are squeezed into three words
     * this far apart: the last lends two bits to each. Only the CPU asks, so no plan holds it. */
    int64_t squeezed_stride;
    /* For 2:4 weights of one or two bytes, an element begins a run along the depth. Of four, KEPT
     * stores two that include all but zeros. For 16, PLACES stores two bytes with the places of
     * those, at two bits each, xor 0x4444. */
    enum { KILN_PACK_WHOLE, KILN_PACK_KEPT, KILN_PACK_PLACES } part;
    int64_t depth_stride;
} kiln_pack;

/* How many elements a pack stores for each one that it counts. */
static inline int64_t kiln_pack_yield(const kiln_pack *pack) {
    if (pack->part == KILN_PACK_PLACES) return 2 / (int64_t)kiln_dtype_size(pack->to_type);
    return pack->part == KILN_PACK_KEPT ? 2 : pack->squeezed_stride ? 3 : 1;
}

typedef enum {
    KILN_BUFFER_INPUT,
    KILN_BUFFER_OUTPUT,
    KILN_BUFFER_WEIGHT, /* the engine's: zeros, then the packs */
    KILN_BUFFER_ARENA,  /* placed by lifetime when the input shapes are set */
    KILN_BUFFER_LATE,   /* sized during the run, by a RESERVE step */
    KILN_BUFFER_SEED    /* the context's, which it fills before each run */
} kiln_buffer_kind;

/* Kernels may assume that a buffer is aligned to 16 bytes if it is an input or output, and else to
 * 256; they touch nothing past `bytes`. */
typedef struct {
    uint32_t id; /* its place in program->buffers, given when it joins the program */
    kiln_buffer_kind kind;
    kiln_dim bytes;
    uint32_t port;                      /* of an input or output */
    uint32_t first_launch, last_launch; /* an arena buffer's lifetime */
    KILN_LIST(kiln_pack) packs;
} kiln_buffer;

typedef struct {
    kiln_buffer *buffer;
    kiln_dim offset; /* in bytes */
} kiln_address;

/* The arguments of cuTensorMapEncodeTiled or Im2col, innermost axis first. */
typedef struct {
    kiln_dtype dtype;
    bool im2col, round_to_tf32;
    int rank, swizzle_bytes;
    kiln_dim size[5], stride_bytes[5]; /* stride_bytes[0] is unused */
    int box[5];                        /* im2col: channels, then pixels */
    int element_stride[5];
    kiln_dim lower_corner[3], upper_corner[3];
} kiln_tensor_map;

/* A place where the data can make a run fail. */
typedef struct {
    bool is_overflow; /* of FP16; else an element breaks the rule */
    kiln_validity rule;
    kiln_origin origin;
} kiln_fault;

/* What a kernel writes when it does. A context has one for each fault, in pinned host memory, so a
 * run that has none pays for no copy. */
typedef struct {
    int64_t value;
    int32_t bound;
    uint32_t mark; /* 0 if there is none; for an overflow, its magnitude's bits as a float */
} kiln_fault_record;

/* A CUDA kernel gets its arguments as one struct, each naturally aligned and a map to 64 bytes. */
typedef struct {
    enum {
        KILN_ARGUMENT_ADDRESS,
        KILN_ARGUMENT_INT32, /* a run whose size does not fit is refused */
        KILN_ARGUMENT_INT64,
        KILN_ARGUMENT_TENSOR_MAP, /* over `address` */
        KILN_ARGUMENT_PREFETCH,   /* a pointer and an int64 count of bytes: weights wanted soon */
        KILN_ARGUMENT_FAULT       /* a pointer to the record of fault number `size`, or NULL */
    } kind;
    kiln_address address;
    kiln_dim size;
    const kiln_tensor_map *map;
} kiln_argument;

/* One CUDA kernel, whose entry point is named "kernel". Equal sources share a module. */
typedef struct {
    const char *source; /* NULL in a loaded plan */
    kiln_bytes code;
    const char *failure; /* why it did not compile, or is not fit to run */
    bool is_refused;     /* it did not compile */
    bool spills;         /* it runs, but slowly for want of registers */
    bool prefers_shared; /* memory over L1, so that it can run beside kernels that need much */
} kiln_module;

typedef struct {
    kiln_dim when; /* runs only if this is non-zero; NULL for always */
    KILN_LIST(kiln_argument) arguments;
    uint32_t layer; /* in program->layers */

    /* Launches in one stream run in order. A launch also waits for those listed, which are in other
     * streams of its segment. Running them all in the program's order is always right. */
    uint32_t stream;
    KILN_LIST(uint32_t) waits_for;

    /* CUDA. A launch whose grid is empty is skipped. */
    kiln_module *module;
    kiln_dim grid[3];
    int block, cluster, shared_bytes;
    bool overlaps; /* it calls grid_wait() before it touches activations, so it may start early */
    bool is_cooperative; /* its blocks wait for each other, so they must all be resident at once */

    /* CPU. Its kernels are in the library, so its programs are made again at load, not saved. */
    const void *closure;
    int64_t closure_weight_bytes; /* of weights that it holds, outside any buffer */

    /* If not NULL, the context calls this plugin, with its saved fields, and devices skip it. */
    const char *plugin, *plugin_fields;
} kiln_launch;

/* What a fused group became, for inspection and profiles. */
typedef struct {
    kiln_origin origin;
    const char *operations, *key;
    const char *tactic; /* the choice, described */
    kiln_dtype precision;
    kiln_dim flops, bytes;
    double tuned_us;                /* 0 if it was not timed */
    KILN_LIST(uint32_t) reads_from; /* the earlier layers whose results it reads */
    const struct kiln_group *group; /* NULL in a loaded plan */
    kiln_choice choice;
} kiln_layer;

/* If and Loop become jumps between segments. `kind` names the member of the union. */
typedef struct {
    enum {
        KILN_STEP_SEGMENT,
        KILN_STEP_READ,
        KILN_STEP_SET,
        KILN_STEP_JUMP,
        KILN_STEP_CHECK,
        KILN_STEP_RESERVE
    } kind;
    union {
        struct {
            uint32_t first_launch, count;
        } segment;
        struct {
            uint32_t first_symbol, count;
            kiln_dtype dtype;
            kiln_address from;
        } read;
        struct {
            uint32_t symbol;
            kiln_dim value;
        } set;
        struct {
            uint32_t to_step;
            kiln_dim unless; /* the jump is taken if this is 0 */
        } jump;
        kiln_check_attrs check;
        struct {
            kiln_address at; /* the start of a late buffer or a late output */
            kiln_dim bytes;  /* NULL for the buffer's own */
            bool keeps_contents;
        } reserve;
    };
    kiln_origin origin;
} kiln_step;

/* The buffer that the step reads or reserves, if any. */
static inline kiln_buffer *kiln_step_buffer(const kiln_step *step) {
    if (step->kind == KILN_STEP_READ) return step->read.from.buffer;
    return step->kind == KILN_STEP_RESERVE ? step->reserve.at.buffer : NULL;
}

typedef struct {
    kiln_arena *arena;
    kiln_dims *dims;
    const char *target; /* "cpu", "sm_90", ... */
    int cuda_version;   /* of the NVRTC that compiled it, as 13000 */
    KILN_LIST(kiln_buffer *) buffers;
    KILN_LIST(kiln_module *) modules;
    KILN_LIST(kiln_launch) launches;
    KILN_LIST(kiln_layer) layers;
    KILN_LIST(kiln_fault) faults;      /* in running order */
    KILN_LIST(kiln_step) shape_checks; /* tested when the input shapes are set */
    KILN_LIST(kiln_step) steps;
} kiln_program;

/* Fills `to`, which has the weight buffer's size and is zeroed, from its packs. */
void kiln_pack_weights(const kiln_buffer *buffer, void *to, int threads);
