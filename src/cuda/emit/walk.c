/* Readers, writers and nests: functions that cover some lanes of a kernel's coordinates. */
#include "base/numbers.h"
#include "cuda/emit/emit.h"

void kiln_walk_add(kiln_walk *walk, const int *axes, int count, int lanes) {
    kiln_coordinate *coordinate = &walk->coordinate[walk->count++];
    *coordinate = (kiln_coordinate){.count = count, .lanes = lanes};
    for (int i = 0; i < count; i++) coordinate->axes[i] = axes[i];
}

void kiln_walk_add_range(kiln_walk *walk, int first, int end, int lanes) {
    int axes[KILN_MAX_RANK] = {0};
    for (int i = first; i < end; i++) axes[i - first] = i;
    kiln_walk_add(walk, axes, end - first, lanes);
}

kiln_dim kiln_walk_size(const kiln_group *group, const kiln_walk *walk, int coordinate) {
    const kiln_coordinate *c = &walk->coordinate[coordinate];
    kiln_dim size = kiln_dim_constant(kiln_group_dims(group), 1);
    for (int i = 0; i < c->count; i++) size = kiln_dim_mul(size, walk->shape->dim[c->axes[i]]);
    return size;
}

int kiln_walk_lanes(const kiln_walk *walk) {
    int lanes = 1;
    for (int i = 0; i < walk->count; i++) lanes *= walk->coordinate[i].lanes;
    return lanes;
}

/* One generated function. */
typedef struct function {
    kiln_emitter *e;
    const kiln_walk *walk;
    const kiln_value *value;
    const kiln_value *mapped; /* what a map gives back */
    void (*cover)(const struct function *f, const kiln_position *at, int first, int lanes);
    const kiln_value *sibling; /* a compound's other product, which follows in a writer's `v` */
    kiln_map results;          /* the anchor's result, and the values that depend on it */
    KILN_LIST(const kiln_value *) preloaded;
    kiln_index start[KILN_MAX_RANK];
} function;

static kiln_index coordinate_of_lane(const function *f, int coordinate, int lane) {
    for (int i = f->walk->count - 1; i > coordinate; i--) lane /= f->walk->coordinate[i].lanes;
    const kiln_coordinate *c = &f->walk->coordinate[coordinate];
    kiln_index index = f->start[coordinate];
    index.constant += lane % c->lanes * kiln_max(c->spacing, 1);
    return index;
}

/* NULL if the lane is always in range. */
static const char *guard_of_lane(const function *f, int lane) {
    kiln_text guard = {.arena = f->e->arena};
    for (int i = 0; i < f->walk->count; i++) {
        const kiln_coordinate *c = &f->walk->coordinate[i];
        kiln_dim size = kiln_walk_size(f->e->kernel->group, f->walk, i);
        kiln_index index = coordinate_of_lane(f, i, lane);
        if (!index.constant || (!c->spacing && kiln_dim_is_multiple_of(size, c->lanes))) continue;
        const char *below = kiln_index_below(f->e, index, size);
        if (strcmp(below, "true") != 0)
            kiln_append(&guard, "%s%s", guard.length ? " && " : "", below);
    }
    return guard.data;
}

static void cover_lanes(const function *f, int first, int lanes) {
    kiln_position *at = KILN_NEW(f->e->arena, kiln_position, (size_t)lanes);
    for (int l = 0; l < lanes; l++)
        for (int i = 0; i < f->walk->count; i++) {
            const kiln_coordinate *c = &f->walk->coordinate[i];
            kiln_unflatten(f->e, coordinate_of_lane(f, i, first + l), f->walk->shape, c->axes,
                           c->count, &at[l]);
        }
    f->cover(f, at, first, lanes);
}

static void cover_if(const function *f, const char *guard, int first, int lanes) {
    if (guard && strstr(guard, "false")) return;
    if (guard) kiln_open_block(f->e, kiln_format(f->e->arena, "if (%s)", guard));
    cover_lanes(f, first, lanes);
    if (guard && lanes > 1) kiln_emit_line(f->e, "return;");
    if (guard) kiln_close_block(f->e);
}

static kiln_index start_of(const function *f, int coordinate) {
    kiln_emitter *e = f->e;
    const kiln_coordinate *c = &f->walk->coordinate[coordinate];
    int step = c->spacing ? 1 : c->lanes;
    int64_t steps =
        (kiln_dim_highest(kiln_walk_size(e->kernel->group, f->walk, coordinate)) - 1) / step;
    const char *text = kiln_format(e->arena, "(u32)i%d / %d", coordinate, step);
    if (step == 1) text = kiln_format(e->arena, "i%d", coordinate);
    return kiln_index_scale(e, kiln_index_of_text(e, text, (double)steps),
                            kiln_dim_constant(e->dims, step));
}

/* All lanes at once if the last is in range, and else one by one. */
static void emit_function(function *f, const char *name, const char *parameters,
                          const char *zeroing) {
    kiln_emitter *e = f->e;
    kiln_text head = {.arena = e->arena};
    kiln_append(&head, "DEVICE void %s(const Params &p", name);
    for (int i = 0; i < f->walk->count; i++) kiln_append(&head, ", int i%d", i);
    kiln_append(&head, "%s)", parameters);
    kiln_open_block(e, head.data);
    for (int i = 0; i < f->walk->count; i++) f->start[i] = start_of(f, i);

    int lanes = kiln_walk_lanes(f->walk);
    KILN_ASSERT(lanes <= KILN_MAX_LANES);
    const char *guard = guard_of_lane(f, lanes - 1);
    cover_if(f, guard, 0, lanes);
    if (guard && zeroing) kiln_emit_line(e, "%s", zeroing);
    for (int l = 0; guard && l < lanes - 1; l++) cover_if(f, guard_of_lane(f, l), l, 1);
    kiln_close_block(e);
}

static const char *lanes_parameter(const function *f) {
    return kiln_format(f->e->arena, ", %s (&v)[%d]", kiln_cuda_value_type(f->value->dtype),
                       kiln_walk_lanes(f->walk) * (f->sibling ? 2 : 1));
}

static void evaluate_into(const function *f, const kiln_value *value, const char *array,
                          const kiln_position *at, int first, int lanes) {
    const char *values[KILN_MAX_LANES];
    kiln_evaluate(f->e, value, at, lanes, values);
    for (int l = 0; l < lanes; l++)
        kiln_emit_line(f->e, "%s[%d] = %s;", array, first + l, values[l]);
}

static void cover_reader(const function *f, const kiln_position *at, int first, int lanes) {
    evaluate_into(f, f->value, "v", at, first, lanes);
}

void kiln_emit_reader_over(kiln_kernel *kernel, const char *name, const kiln_value *value,
                           const kiln_walk *walk) {
    function f = {kiln_emitter_create(kernel), walk, value, NULL, cover_reader};
    emit_function(&f, name, lanes_parameter(&f), "UNROLL for (auto &lane : v) lane = 0;");
    kiln_arena_destroy(f.e->arena);
}

static bool is_result(const function *f, const kiln_value *value) {
    return kiln_map_find(&f->results, (const void *)&value, sizeof(void *));
}

static void add_result(function *f, const kiln_value *value) {
    *kiln_map_slot(&f->results, (const void *)&value, sizeof(void *)) = f;
}

static bool takes_result(const function *f, const kiln_node *node) {
    const kiln_group *group = f->e->kernel->group;
    for (size_t i = 0; i < node->in_count && node != group->anchor && node != group->sibling; i++)
        if (is_result(f, node->in[i])) return true;
    return false;
}

static bool stores(const function *f) {
    KILN_EACH (output, &f->e->kernel->group->outputs)
        if (output->value == f->mapped) return true;
    return !f->mapped;
}

/* Every load comes before the first store, which the compiler could not move them past. */
static void cover_outputs(const function *f, const kiln_position *at, int first, int lanes) {
    kiln_emitter *e = f->e;
    const kiln_group *group = e->kernel->group;
    for (int l = 0; f->value && l < lanes; l++) {
        kiln_assume(e, f->value, &at[l], kiln_format(e->arena, "v[%d]", first + l));
        if (f->sibling)
            kiln_assume(e, f->sibling, &at[l],
                        kiln_format(e->arena, "v[%d]", kiln_walk_lanes(f->walk) + first + l));
        for (size_t i = 0; i < f->preloaded.count; i++)
            kiln_assume(e, f->preloaded.items[i], &at[l],
                        kiln_format(e->arena, "w.w%zu[%d]", i, first + l));
    }
    const char *values[KILN_MAX_LANES];
    for (int storing = 0; storing < 2 && stores(f); storing++)
        KILN_EACH (output, &group->outputs) {
            if (f->value && !is_result(f, output->value)) continue;
            kiln_evaluate(e, output->value, at, lanes, values);
            if (storing) kiln_emit_stores(e, output, at, lanes, values);
        }
    if (f->mapped) evaluate_into(f, f->mapped, "v", at, first, lanes);
}

static void begin_writer(function *f, kiln_kernel *kernel, const kiln_value *value,
                         const kiln_value *mapped, const kiln_walk *walk) {
    *f = (function){kiln_emitter_create(kernel), walk, value, mapped, cover_outputs};
    f->results.arena = f->e->arena;
    add_result(f, value);
    if (kernel->group->sibling && !mapped) {
        f->sibling = kernel->group->sibling->out[0];
        add_result(f, f->sibling);
    }
    KILN_EACH (node, &kernel->group->nodes)
        if (!(mapped && is_result(f, mapped)) && takes_result(f, *node))
            add_result(f, (*node)->out[0]);
}

static void emit_writer(function *f, const char *name, const char *parameters) {
    kiln_emitter *e = f->e;
    if (!e->kernel->defers_overflow || !stores(f)) {
        emit_function(f, name, parameters, NULL);
        return;
    }
    e->deferred_fault = "nullptr";
    emit_function(f, name, kiln_format(e->arena, "%s, Peak &peak", parameters), NULL);
    kiln_emit_line(e, "DEVICE void %s_check(const Params &p, Peak peak) { peak.check(%s); }", name,
                   e->deferred_fault);
    e->deferred_fault = NULL;
}

void kiln_emit_writer_over(kiln_kernel *kernel, const char *name, const kiln_value *value,
                           const kiln_walk *walk) {
    function f;
    begin_writer(&f, kernel, value, NULL, walk);
    emit_writer(&f, name, lanes_parameter(&f));
    kiln_arena_destroy(f.e->arena);
}

static void cover_preloaded(const function *f, const kiln_position *at, int first, int lanes) {
    for (size_t i = 0; i < f->preloaded.count; i++)
        evaluate_into(f, f->preloaded.items[i], kiln_format(f->e->arena, "w.w%zu", i), at, first,
                      lanes);
}

/* More than a scale, a bias and two others would cost too many registers. */
static void choose_preloaded(function *f, kiln_preload which) {
    enum { MOST = 4 };
    KILN_EACH (node, &f->e->kernel->group->nodes) {
        if (!takes_result(f, *node)) continue;
        for (size_t i = 0; i < (*node)->in_count && f->preloaded.count < MOST; i++) {
            const kiln_value *operand = (*node)->in[i];
            const kiln_operand *input = kiln_group_input(f->e->kernel->group, operand);
            bool wanted =
                which == KILN_PRELOAD_ALL ? !is_result(f, operand) : input && input->view.constant;
            if (wanted && !kiln_cuda_literal(f->e->arena, operand))
                KILN_PUSH(f->e->arena, &f->preloaded, operand);
        }
    }
}

static void emit_preloaded(kiln_kernel *kernel, const char *name, const kiln_value *value,
                           const kiln_value *mapped, const kiln_walk *walk, kiln_preload which) {
    function f;
    begin_writer(&f, kernel, value, mapped, walk);
    kiln_arena *arena = f.e->arena;
    choose_preloaded(&f, which);
    /* Whole words, but a compiler refuses less alignment than a member needs. */
    int alignment = 4;
    KILN_EACH (operand, &f.preloaded)
        if (kiln_dtype_size((*operand)->dtype) == 8) alignment = 8;
    kiln_emit_line(f.e, "struct alignas(%d) %s_operands {", alignment, name);
    for (size_t i = 0; i < f.preloaded.count; i++)
        kiln_emit_line(f.e, "  %s w%zu[%d];", kiln_cuda_value_type(f.preloaded.items[i]->dtype), i,
                       kiln_walk_lanes(walk));
    kiln_emit_line(f.e, "};");
    emit_writer(&f, name,
                kiln_format(arena, "%s, const %s_operands &w", lanes_parameter(&f), name));
    f.cover = cover_preloaded;
    emit_function(&f, kiln_format(arena, "%s_load", name),
                  kiln_format(arena, ", %s_operands &w", name), "w = {};");
    kiln_arena_destroy(arena);
}

void kiln_emit_preloaded_writer(kiln_kernel *kernel, const char *name, const kiln_value *value,
                                const kiln_walk *walk, kiln_preload which) {
    emit_preloaded(kernel, name, value, NULL, walk, which);
}

void kiln_emit_preloaded_map(kiln_kernel *kernel, const char *name, const kiln_value *from,
                             const kiln_value *to, const kiln_walk *walk) {
    emit_preloaded(kernel, name, from, to, walk, KILN_PRELOAD_WEIGHTS);
}

void kiln_emit_nest(kiln_kernel *kernel, const char *name, const kiln_walk *walk) {
    function f = {kiln_emitter_create(kernel), walk, .cover = cover_outputs};
    emit_function(&f, name, "", NULL);
    kiln_arena_destroy(f.e->arena);
}

void kiln_sketch_walk(kiln_emitter *e, const kiln_value *value, const kiln_walk *walk) {
    function f = {e, walk, value, NULL, value ? cover_reader : cover_outputs};
    for (int i = 0; i < walk->count; i++) f.start[i] = start_of(&f, i);
    cover_lanes(&f, 0, kiln_walk_lanes(walk));
}

kiln_walk kiln_walk_by_axes(const kiln_value *value, int axis, int lanes) {
    kiln_walk walk = {&value->shape};
    for (int i = 0; i < value->shape.rank; i++)
        kiln_walk_add_range(&walk, i, i + 1, i == axis ? lanes : 1);
    return walk;
}

void kiln_emit_reader(kiln_kernel *kernel, const char *name, const kiln_value *value, int axis,
                      int lanes) {
    kiln_walk walk = kiln_walk_by_axes(value, axis, lanes);
    kiln_emit_reader_over(kernel, name, value, &walk);
}

void kiln_emit_writer(kiln_kernel *kernel, const char *name, const kiln_value *value, int axis,
                      int lanes) {
    kiln_walk walk = kiln_walk_by_axes(value, axis, lanes);
    kiln_emit_writer_over(kernel, name, value, &walk);
}
