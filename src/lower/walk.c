/* Lowers a block's layers in order. Ranks are static in the graph, so where the run decides one,
 * the walk forks: the layers that follow are lowered once for each answer, in the branches of an
 * if, until what they hand on is alike again. */
#include "lower/join.h"

enum { MOST_FORKS = 4096, SPARE_LAYERS = 4096 };

typedef struct {
    const kiln_block *block;
    kiln_layer_order order;
    kiln_map deferred;
    kiln_map last_reads, outputs; /* by name, in a fork; a read is an entry of `order` */
} walk;

typedef struct {
    kiln_path way;
    size_t at;
    bool is_forked;
} walker;

int kiln_assumed(const kiln_call *c, kiln_dim condition) {
    if (kiln_dim_is_constant(condition)) return !kiln_dim_is(condition, 0);
    for (const kiln_assumption *each = c->scope->assumed; each; each = each->outer)
        if (each->condition == condition) return each->truth;
    return -1;
}

int kiln_ask(kiln_call *c, kiln_dim condition, bool usual) {
    int truth = kiln_assumed(c, condition);
    uint64_t place = 0;
    if (kiln_dim_is_late(condition)) place = c->place = kiln_hash("?", 1, c->place);
    for (const kiln_assumption *each = c->scope->assumed; place && truth < 0 && each;
         each = each->outer)
        if (each->place == place) truth = each->truth;
    if (truth < 0) c->question = (kiln_question){condition, usual, c->b->origin, place};
    return truth;
}

void kiln_suppose(kiln_scope *scope, kiln_question question, bool truth) {
    kiln_assumption made = {question.condition, truth, question.place, scope->assumed};
    scope->assumed = kiln_copy(scope->lowering->arena, &made, 1, sizeof made);
}

/* Goes on with one answer, and refuses a run that gives the other. */
static void settle(kiln_path *way, kiln_question question, bool truth, const char *why) {
    kiln_builder b = {way->b.graph, way->b.region, question.origin};
    kiln_require_equal(&b, question.condition, kiln_size(&b, truth), why);
    kiln_suppose(way->scope, question, truth);
}

static void settle_as_usual(kiln_path *way, kiln_question question) {
    settle(
        way, question, question.usual,
        "these inputs give its result another rank than the engine holds; build an engine for them, with --shape or --fix-input");
}

static bool is_abandoned(const kiln_scope *scope) {
    if (!scope->depth) return scope->lowering->start_again;
    return scope->asker && scope->asker->question.condition;
}

/* Puts the layer, and all that depend on it, after those that do not and so need not be in its
 * fork. Each layer is put off once. */
static bool defer(walk *w, kiln_lowering *lowering, size_t at) {
    const kiln_network_layer **rest = w->order.items + at;
    void **slot = kiln_map_slot(&w->deferred, rest, sizeof *rest);
    if (*slot) return false;
    *slot = w;
    lowering->forks += w->order.count / MOST_FORKS; /* a pass over a long block counts as several */
    kiln_arena *work = kiln_arena_create(kiln_scratch());
    kiln_map tainted = {.arena = work};
    kiln_layer_order now = {0}, later = {0};
    for (size_t i = 0; i < w->order.count; i++) {
        const kiln_network_layer *layer = w->order.items[i];
        kiln_names reads = {0};
        if (i > at) kiln_list_reads(work, layer, &reads);
        bool depends = i == at;
        KILN_EACH (name, &reads) depends |= **name && kiln_map_get(&tainted, *name);
        for (size_t j = 0; depends && j < layer->output_count; j++)
            kiln_map_put(&tainted, layer->outputs[j], w);
        if (depends)
            KILN_PUSH(work, &later, layer);
        else
            KILN_PUSH(work, &now, layer);
    }
    KILN_EACH (layer, &later) KILN_PUSH(work, &now, *layer);
    if (w->deferred.count == 1) /* until now, the order was shared with other walks */
        w->order.items = KILN_NEW(lowering->arena, const kiln_network_layer *, now.count);
    memcpy(w->order.items, now.items, now.count * sizeof(kiln_network_layer *));
    kiln_arena_destroy(work);
    return true;
}

static void note_readers(walk *w, kiln_arena *arena, size_t from) {
    w->last_reads = w->outputs = (kiln_map){.arena = arena};
    KILN_EACH (output, &w->block->outputs) kiln_map_put(&w->outputs, output->name, output);
    for (size_t i = from; i < w->order.count; i++) {
        kiln_names reads = {0};
        kiln_list_reads(arena, w->order.items[i], &reads);
        KILN_EACH (name, &reads) kiln_map_put(&w->last_reads, *name, &w->order.items[i]);
    }
}

/* Adds what layers `from` to `to` made, and drops what nothing from `to` on needs. */
static void update_live(const walk *w, kiln_arena *arena, kiln_fork *fork, size_t from, size_t to) {
    for (size_t i = from; i < to; i++)
        for (size_t j = 0; j < w->order.items[i]->output_count; j++)
            KILN_PUSH(arena, &fork->live, {w->order.items[i]->outputs[j]});
    size_t kept = 0;
    KILN_EACH (live, &fork->live) {
        const kiln_network_layer **reader = kiln_map_get(&w->last_reads, live->name);
        live->is_read = reader && reader >= w->order.items + to;
        if (*live->name && (live->is_read || kiln_map_get(&w->outputs, live->name)))
            fork->live.items[kept++] = *live;
    }
    fork->live.count = kept;
}

static void step(walk *w, walker *self);

static kiln_status try_step(walk *w, walker *self, kiln_error *error) {
    KILN_GUARD(error);
    step(w, self);
    return kiln_guard_leave();
}

static kiln_status try_join(kiln_fork *fork, kiln_error *error) {
    KILN_GUARD(error);
    kiln_join_sides(fork);
    return kiln_guard_leave();
}

static walker side_of(const walk *w, const walker *self, kiln_question question, bool truth) {
    kiln_scope *outer = self->way.scope;
    kiln_lowering *lowering = outer->lowering;
    kiln_scope *scope = kiln_copy(lowering->arena, outer, 1, sizeof *outer);
    scope->names = (kiln_map){.arena = lowering->arena};
    scope->outer = outer;
    if (!scope->forks_until)
        scope->forks_until = lowering->layers_lowered + 2 * w->order.count + SPARE_LAYERS;
    kiln_suppose(scope, question, truth);
    walker side = {{scope, self->way.b}, self->at, true};
    side.way.b.region = kiln_region_create(&side.way.b);
    return side;
}

/* The block ends with results that are not alike, so the layer that it belongs to must fork. It
 * can do so on a late condition only if that was read in its own region. */
static void pass_on(kiln_path *way, kiln_question question) {
    kiln_call *asker = way->scope->asker;
    if (asker && (!kiln_dim_is_late(question.condition) || asker->b->region == way->b.region))
        asker->question = question;
    else
        settle_as_usual(way, question);
}

static void follow_both(walk *w, walker *self, kiln_question question, kiln_arena *arena) {
    kiln_fork fork = kiln_fork_at(arena, &self->way, question);
    walker sides[2];
    for (int truth = 0; truth < 2; truth++) {
        sides[truth] = side_of(w, self, question, truth);
        fork.sides[truth] = &sides[truth].way;
    }
    kiln_error *error = KILN_NEW(arena, kiln_error, 1);
    for (size_t met = self->at; met < w->order.count;) {
        bool behind = sides[0].at == sides[1].at ? question.usual : sides[1].at < sides[0].at;
        kiln_status status = try_step(w, &sides[behind], error);
        if (is_abandoned(self->way.scope)) return;
        if (status == KILN_ERROR_MODEL || status == KILN_ERROR_UNSUPPORTED) {
            settle(&self->way, question, !behind,
                   kiln_format(arena, "these inputs give a rank that cannot run (%s)",
                               error->message));
            return;
        }
        if (status) kiln_raise(status, "%s", error->message);
        if (sides[0].at != sides[1].at || sides[0].at == met) continue;
        update_live(w, arena, &fork, met, sides[0].at);
        met = sides[0].at;
        if (!kiln_can_join(&fork)) continue;
        status = try_join(&fork, error);
        if (status == KILN_ERROR_UNSUPPORTED) /* its sizes are past the algebra's limits */
            settle_as_usual(&self->way, question);
        else if (status)
            kiln_raise(status, "%s", error->message);
        else
            self->at = met;
        return;
    }
    pass_on(&self->way, question);
}

static bool may_fork(const kiln_scope *scope) {
    const kiln_lowering *lowering = scope->lowering;
    return !lowering->only_infers && lowering->forks < MOST_FORKS &&
           (!scope->forks_until || lowering->layers_lowered < scope->forks_until);
}

static void note_fork(kiln_lowering *lowering, kiln_dim condition) {
    lowering->forks++;
    KILN_EACH (asked, &lowering->asked)
        if (asked->condition == condition) return;
    KILN_PUSH(lowering->arena, &lowering->asked,
              {condition, kiln_symbols_in(lowering->arena, condition)});
}

/* Moves past at least one layer, or else learns something that lets the next step do so. */
static void step(walk *w, walker *self) {
    kiln_scope *scope = self->way.scope;
    kiln_question question = kiln_lower_layer(scope, self->way.b, w->order.items[self->at]);
    if (!question.condition) {
        self->at++;
    } else if (!may_fork(scope)) {
        settle_as_usual(&self->way, question);
    } else if (self->is_forked || !defer(w, scope->lowering, self->at)) {
        kiln_arena *arena = kiln_arena_create(kiln_scratch());
        note_fork(scope->lowering, question.condition);
        if (!self->is_forked) note_readers(w, arena, self->at);
        follow_both(w, self, question, arena);
        kiln_arena_destroy(arena);
    }
}

bool kiln_walk(kiln_scope *scope, kiln_builder *b, const kiln_block *block) {
    kiln_lowering *lowering = scope->lowering;
    walk w = {block, *kiln_order_of(lowering, block), {.arena = lowering->arena}};
    walker self = {{scope, *b}};
    while (self.at < w.order.count) {
        step(&w, &self);
        if (is_abandoned(scope) || (lowering->last_layer && !scope->depth &&
                                    lowering->layers_lowered >= lowering->last_layer))
            return false;
    }
    return true;
}
