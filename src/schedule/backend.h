/* The building half of a back end: what it can fuse, and the kernels that it offers for a group. */
#pragma once

#include "schedule/group.h"
#include "schedule/tactic.h"
#include "target/target.h"

/* A tactic that applies to a group. */
typedef struct {
    kiln_tactic tactic;
    double estimate_us; /* from the cost model, at the symbols' given values */
    int packing; /* offers that agree in this read one copy of the weights; 0 reads them as they are
                  */
} kiln_offer;
typedef KILN_LIST(kiln_offer) kiln_offers;

enum { KILN_MAX_SCALING_VECTORS = 2 };

typedef struct kiln_program_builder kiln_program_builder;

typedef struct {
    /* False asks for an attention node to be spelt out as matmuls and a softmax. */
    bool (*runs_whole)(const kiln_target *target, const kiln_node *attention);

    /* For an anchor's operand, or with -1 for its results and their epilogue's. */
    kiln_layout (*layout)(const kiln_target *target, const kiln_node *anchor, int operand);

    /* Whether the nodes that compute an anchor's operand should join it, and be evaluated at each
     * read. `producer` is the last of them. */
    bool (*takes_prologue)(const kiln_target *target, const kiln_node *anchor, int operand,
                           const kiln_node *producer);

    /* Whether a convolution's prologue may be arithmetic on one stored value, with vectors that
     * vary only by channel and image. It `is_widened` if that has a cast to FP32 and back.
     * Asked where takes_prologue says no; may be NULL. */
    bool (*takes_scaling)(const kiln_target *target, const kiln_node *anchor, bool is_widened);

    /* Whether the anchor's first operand is a pad that it makes as it reads the pad's own, which is
     * then stored. May be NULL. */
    bool (*takes_padding)(const kiln_node *anchor);

    /* Whether a pointwise node should join the epilogue. `group` has its nodes but no views yet. */
    bool (*takes_epilogue)(const kiln_target *target, const kiln_group *group,
                           const kiln_node *node);

    /* Whether a pair, an excitation, an expansion or a product with a norm's statistics has a quick
     * kernel. May be NULL. */
    bool (*runs_quickly)(const kiln_target *target, const kiln_group *group);

    /* Up to how many rows a compound should run in place of its parts; 0 for none. May be NULL. */
    int64_t (*compound_rows)(const kiln_target *target, const kiln_group *compound);

    /* 1 at the sizes where a projected attention should run in place of its parts, and else 0. A
     * constant 1 leaves that to the tuner. It may be NULL, and so may its result. */
    kiln_dim (*projection_pays)(const kiln_target *target, const kiln_group *whole);

    /* Each tactic is right for every value of the symbols; `symbols` only steers the choice. */
    void (*list)(const kiln_target *target, const kiln_group *group, const int64_t *symbols,
                 kiln_arena *arena, kiln_offers *offers);

    /* Adds the launches that run the group. False if the tactic is none of this group's. */
    bool (*make)(const kiln_target *target, const kiln_group *group, kiln_tactic tactic,
                 kiln_program_builder *out);

    /* The forms of its tactics in turn, and then NULL. */
    const kiln_tactic_form *(*form)(size_t index);

    /* Gives each module its code, kept in `arena`, or its failure. `tick` hears, on the calling
     * thread, how many are `done`, and how many from the first on are `ready` to use. It may raise,
     * and take its time. Returns the compiler's version. NULL on the CPU. */
    int (*compile)(const kiln_target *target, int threads, kiln_arena *arena,
                   kiln_module *const *modules, size_t count,
                   void (*tick)(void *user, size_t done, size_t ready), void *user);
} kiln_backend;

extern const kiln_backend kiln_cpu_backend, kiln_cuda_backend, kiln_plugin_backend;

/* Plugins are made in one way on every device. `anchor` may be NULL. */
static inline const kiln_backend *kiln_backend_for(const kiln_backend *usual,
                                                   const kiln_node *anchor) {
    return anchor && anchor->op == KILN_OP_PLUGIN ? &kiln_plugin_backend : usual;
}

/* False if the text is no tactic of this back end, as one from a stranger's file may not be. */
bool kiln_backend_parse(const kiln_backend *backend, const char *text, kiln_tactic *tactic);

/* What `make` builds with. Arguments name every buffer that a launch touches. */
kiln_program *kiln_program_of(kiln_program_builder *out);
void kiln_add_launch(kiln_program_builder *out, const kiln_launch *launch);
kiln_module *kiln_add_module(kiln_program_builder *out, const char *source);
/* Equal weights share one buffer. */
kiln_buffer *kiln_add_weights(kiln_program_builder *out, int64_t bytes, const kiln_pack *packs,
                              size_t count);
/* Gives the argument through which a kernel reports the fault. */
kiln_argument kiln_add_fault(kiln_program_builder *out, kiln_fault fault);
/* Memory that lasts for this group's launches. */
kiln_buffer *kiln_add_workspace(kiln_program_builder *out, kiln_dim bytes);
/* The operand itself or, for a constant, a view of a weight buffer that holds it as `dtype`. */
kiln_view kiln_resident_view(kiln_program_builder *out, const kiln_operand *operand,
                             kiln_dtype dtype);
