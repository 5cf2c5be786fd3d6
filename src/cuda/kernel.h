/* Writes one CUDA kernel's source and its launch. The source is a stub of macros and fused
 * expressions that ends by including a family's file from kernels/. No name from a model reaches
 * it.
 *
 * The stub includes "prelude.cuh" and declares `struct Params`. A family defines
 *     extern "C" __global__ void kernel(const __grid_constant__ Params p)
 * and the macros below expand to constants or to members of a `p` that is in scope. */
#pragma once

#include "schedule/backend.h"

typedef struct kiln_kernel {
    const kiln_target *target;
    const kiln_group *group;
    kiln_program_builder *out;
    kiln_arena *arena;
    kiln_text code;     /* what stands between `struct Params` and the family's include */
    kiln_launch launch; /* the family sets grid, block, cluster and shared_bytes */
    struct kiln_kernel_tables *tables;
    /* Writers take a last argument `Peak &`, for one NAME_check(p, peak) after many calls. */
    bool defers_overflow;
} kiln_kernel;

/* How every source begins: the target's instructions as macros, and the prelude. */
const char *kiln_cuda_prelude(kiln_arena *arena, const kiln_target *target);

/* With `out` NULL the kernel is a draft, which cannot be finished. */
kiln_kernel *kiln_kernel_begin(const kiln_target *target, const kiln_group *group,
                               kiln_program_builder *out);
/* Adds the launch. Grid sizes left NULL are 1. It may overlap its predecessor where the device
 * allows, so every family calls grid_wait() and then grid_release(). */
void kiln_kernel_finish(kiln_kernel *kernel, const char *family_file);

/* Expressions: a literal, or a member of `p`. A size is an int. */
const char *kiln_kernel_size(kiln_kernel *kernel, kiln_dim size);
const char *kiln_kernel_wide_size(kiln_kernel *kernel, kiln_dim size); /* an i64 */
/* A float that is passed at the launch. Layers that differ only in their 8-bit scales then share
 * one kernel, which is compiled once. */
const char *kiln_kernel_scale(kiln_kernel *kernel, float scale);
const char *kiln_kernel_pointer(kiln_kernel *kernel, const kiln_view *view, kiln_dtype dtype);
/* The `Fault *` of a validation, or for any other node that of an overflow. */
const char *kiln_kernel_fault(kiln_kernel *kernel, const kiln_node *node);

void kiln_define(kiln_kernel *kernel, const char *name, int64_t value);
void kiln_define_text(kiln_kernel *kernel, const char *name, const char *text);
void kiln_define_size(kiln_kernel *kernel, const char *name, kiln_dim size);
/* A value that is passed at the launch, so that kernels which differ only in it share their code.
 */
void kiln_define_argument(kiln_kernel *kernel, const char *name, int value);
/* A typed pointer to the view's first element. */
void kiln_define_pointer(kiln_kernel *kernel, const char *name, const kiln_view *view,
                         kiln_dtype dtype);
/* A `const TensorMap *`. */
void kiln_define_map(kiln_kernel *kernel, const char *name, kiln_address address,
                     const kiln_tensor_map *map);
/* Defines UPCOMING_WEIGHTS, a `Span` that the kernel may prefetch into L2. */
void kiln_define_upcoming_weights(kiln_kernel *kernel);

/* The prelude's type for an element in memory (f16, f32, i8, ...), and the one for its value in
 * registers: float for FP32 and every narrower float. */
const char *kiln_cuda_stored_type(kiln_dtype dtype);
const char *kiln_cuda_value_type(kiln_dtype dtype);

/* A pointwise node as an expression over its operands, which are variable names or literals. With
 * `fast`, approximations well within FP16's rounding are allowed. */
const char *kiln_cuda_expression(kiln_arena *arena, const kiln_node *node,
                                 const char *const *operands, bool fast);
/* Whether the group stores nothing as FP32 or wider that depends on a value of a wide type, and has
 * no step such as a floor or a comparison, which would magnify a small error. */
bool kiln_cuda_may_approximate(const kiln_group *group);
/* The argument of Peak::see for a value that the kernel rounds; 0 if it needs no check. */
int kiln_overflow_check(const kiln_group *group, const kiln_value *value);
/* The `Fault *` to which that check reports. */
const char *kiln_overflow_fault(kiln_kernel *kernel, const kiln_value *value);
/* Defines NAME_CHECK and NAME_FAULT as those two, for a value that the family's own code rounds. */
void kiln_define_overflow(kiln_kernel *kernel, const char *name, const kiln_value *value);
/* A uniform constant as a literal of its value type; NULL for any other value. */
const char *kiln_cuda_literal(kiln_arena *arena, const kiln_value *value);

/* Both emit   void NAME(const Params &p, int i0, ..., int iLAST, VALUE_TYPE (&v)[lanes])
 * for `lanes` neighbours along `axis`, starting at a multiple of `lanes`. They use the widest loads
 * and stores that the views allow, and skip lanes past the end of the axis, which read as zero.
 * A reader computes `value` through the prologue. A writer takes the anchor's result `value`,
 * applies the epilogue, and stores every output that depends on it. */
void kiln_emit_reader(kiln_kernel *kernel, const char *name, const kiln_value *value, int axis,
                      int lanes);
void kiln_emit_writer(kiln_kernel *kernel, const char *name, const kiln_value *value, int axis,
                      int lanes);

/* A kernel's own coordinates for a value: each runs over some of its axes, flattened. Axes that are
 * left out stay at 0. One call covers `lanes` of each coordinate, the last coordinate's fastest. */
typedef struct {
    int count, axes[KILN_MAX_RANK]; /* outermost first */
    int lanes;
    int spacing; /* between lanes; 0 for neighbours, which start at a multiple of `lanes` */
} kiln_coordinate;
typedef struct {
    const kiln_shape *shape; /* the value's, or one that it broadcasts to */
    int count;
    kiln_coordinate coordinate[KILN_MAX_RANK];
} kiln_walk;

void kiln_walk_add(kiln_walk *walk, const int *axes, int count, int lanes);
/* Axes first..end-1. */
void kiln_walk_add_range(kiln_walk *walk, int first, int end, int lanes);
/* A coordinate for each axis, with `lanes` along one of them. */
kiln_walk kiln_walk_by_axes(const kiln_value *value, int axis, int lanes);
kiln_dim kiln_walk_size(const kiln_group *group, const kiln_walk *walk, int coordinate);

/* As the reader and writer above, with an int for each coordinate. Where memory is dense the
 * divisions that split a coordinate into axes cancel out. */
void kiln_emit_reader_over(kiln_kernel *kernel, const char *name, const kiln_value *value,
                           const kiln_walk *walk);
void kiln_emit_writer_over(kiln_kernel *kernel, const char *name, const kiln_value *value,
                           const kiln_walk *walk);
/* A writer whose other operands are loaded beforehand; its weights even ahead of grid_wait():
 *     struct NAME_operands;
 *     void NAME_load(const Params &p, int i0, ..., NAME_operands &w)
 *     void NAME(const Params &p, int i0, ..., VALUE_TYPE (&v)[lanes], const NAME_operands &w) */
typedef enum { KILN_PRELOAD_WEIGHTS, KILN_PRELOAD_ALL } kiln_preload;
void kiln_emit_preloaded_writer(kiln_kernel *kernel, const char *name, const kiln_value *value,
                                const kiln_walk *walk, kiln_preload which);
/* As that with preloaded weights, but it turns `from` into `to` in `v`, and stores only if that is
 * an output. */
void kiln_emit_preloaded_map(kiln_kernel *kernel, const char *name, const kiln_value *from,
                             const kiln_value *to, const kiln_walk *walk);
/* void NAME(const Params &p, int i0, ...) computes and stores the outputs of a group with no
 * anchor. */
void kiln_emit_nest(kiln_kernel *kernel, const char *name, const kiln_walk *walk);

/* A family of kernels. */
typedef struct {
    const kiln_tactic_form *form; /* of its tactics other than the plain one */
    void (*list)(const kiln_target *target, const kiln_group *group, const int64_t *symbols,
                 kiln_arena *arena, kiln_offers *offers); /* nothing, if it does not apply */
    bool (*make)(const kiln_target *target, const kiln_group *group, kiln_tactic tactic,
                 kiln_program_builder *out);
} kiln_cuda_family;

/* Each file under families/ defines one `const kiln_cuda_family kiln_cuda_FILE`; the build lists
 * them here, ending with NULL. */
extern const kiln_cuda_family *const kiln_cuda_families[];

/* The files under kernels/, embedded by the build and ending with a NULL name. */
typedef struct {
    const char *name, *text;
} kiln_cuda_file;
extern const kiln_cuda_file kiln_cuda_files[];

/* kiln_backend's `compile`, by NVRTC. */
int kiln_cuda_compile(const kiln_target *target, int threads, kiln_arena *arena,
                      kiln_module *const *modules, size_t count,
                      void (*tick)(void *user, size_t done, size_t ready), void *user);
