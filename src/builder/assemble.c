/* Turns a schedule and the tuner's choices into a program. */
#include "base/numbers.h"
#include "builder/summary.h"
#include "builder/tuner.h"

typedef struct {
    bool placed;
    uint32_t step, launch, buffer; /* how many of each come before it */
} label;

typedef struct {
    size_t step;
    const label *target;
} pending_jump;

typedef struct {
    kiln_tuner *tuner;
    kiln_program_builder *out;
    kiln_program *program;
    uint32_t segment_start;
    label *labels;
    KILN_LIST(pending_jump) jumps;

    kiln_map earlier_launches; /* the first of each of its layers, by key */
    kiln_map writers;          /* lists of layers, by buffer */
    bool for_timing, failed;
} assembler;

static void add_step(assembler *a, kiln_step step) {
    KILN_PUSH(a->program->arena, &a->program->steps, step);
}

/* A step that is added before this is called runs ahead of the launches made so far. */
static void end_segment(assembler *a) {
    uint32_t count = (uint32_t)a->program->launches.count - a->segment_start;
    if (count) add_step(a, (kiln_step){KILN_STEP_SEGMENT, .segment = {a->segment_start, count}});
    a->segment_start += count;
}

/* Late sizes change only between segments, so a buffer can be reserved before the segment begins.
 */
static void reserve_new_buffers(assembler *a, size_t first) {
    for (size_t i = first; i < a->program->buffers.count; i++) {
        kiln_buffer *buffer = a->program->buffers.items[i];
        if (!kiln_dim_is_late(buffer->bytes)) continue;
        kiln_address start = {buffer, kiln_dim_constant(a->program->dims, 0)};
        add_step(a, (kiln_step){KILN_STEP_RESERVE, .reserve = {start, buffer->bytes}});
    }
}

void kiln_set_carveout(kiln_program *program, const kiln_span *span, bool prefers_shared) {
    for (size_t i = span->first; i < span->end; i++)
        if (program->launches.items[i].overlaps)
            program->launches.items[i].module->prefers_shared = prefers_shared;
}

static void add_variant(assembler *a, const kiln_group *group, kiln_problem *problem,
                        kiln_tactic tactic, kiln_dim when) {
    size_t first = a->program->launches.count;
    a->out->when = when && group->when ? kiln_dim_mul(when, group->when)
                   : when              ? when
                                       : group->when;
    if (kiln_backend_for(a->tuner->backend, group->anchor)
            ->make(a->tuner->target, group, tactic, a->out)) {
        kiln_span span = {tactic, first, a->program->launches.count};
        KILN_PUSH(a->tuner->arena, &problem->spans, span);
        if (problem->prefers_shared &&
            kiln_tactic_equal(tactic, problem->selections.items[0].winner.tactic))
            kiln_set_carveout(a->program, &span, true);
    } else {
        kiln_problem_drop(a->tuner, problem, tactic, "it cannot be made for this target", false);
        a->failed = true;
    }
    a->out->when = NULL;
}

static void add_variants(assembler *a, const kiln_group *group, kiln_problem *problem,
                         const kiln_bounded_tactics *variants) {
    for (size_t i = 0; i < variants->count; i++)
        add_variant(a, group, problem, variants->items[i].tactic,
                    kiln_variant_condition(a->program->dims, group, variants, i));
}

static void record_choice(kiln_arena *arena, kiln_layer *layer,
                          const kiln_bounded_tactics *variants) {
    KILN_EACH (variant, variants) {
        kiln_variant kept = {kiln_tactic_text(arena, variant->tactic)};
        memcpy(kept.most, variant->most, sizeof kept.most);
        KILN_PUSH(arena, &layer->choice, kept);
    }
    layer->tactic = kiln_choice_describe(arena, &layer->choice);
}

static void inherit_code(assembler *a, const kiln_layer *layer, size_t first) {
    const kiln_program *earlier = a->tuner->earlier;
    const kiln_launch *old = kiln_map_get(&a->earlier_launches, layer->key);
    if (!old) return;
    size_t count = a->program->launches.count - first;
    if (count > (size_t)(earlier->launches.items + earlier->launches.count - old)) return;
    for (size_t i = 0; i < count; i++) {
        kiln_module *module = a->program->launches.items[first + i].module;
        if (!module || !old[i].module || old[i].layer != old->layer) continue;
        module->code = old[i].module->code;
        module->prefers_shared = old[i].module->prefers_shared;
    }
}

typedef KILN_LIST(uint32_t) layer_list;

static layer_list *writers_of(assembler *a, const kiln_buffer *buffer) {
    void **writers = kiln_map_slot(&a->writers, (const void *)&buffer, sizeof(void *));
    if (!*writers) *writers = KILN_NEW(a->tuner->arena, layer_list, 1);
    return *writers;
}

static void link_layer(assembler *a, kiln_layer *layer) {
    enum { MOST_LINKS = 32 };
    KILN_EACH (input, &layer->group->inputs) {
        const layer_list *writers = writers_of(a, input->view.buffer);
        for (size_t i = writers->count; i-- > 0 && layer->reads_from.count < MOST_LINKS;) {
            bool known = false;
            KILN_EACH (source, &layer->reads_from) known |= *source == writers->items[i];
            if (known) break;
            KILN_PUSH(a->program->arena, &layer->reads_from, writers->items[i]);
        }
    }
    KILN_EACH (output, &layer->group->outputs) {
        layer_list *writers = writers_of(a, output->view.buffer);
        KILN_PUSH(a->tuner->arena, writers, a->out->layer);
    }
}

static bool runs_same_code(const kiln_program *program, const kiln_span *a, const kiln_span *b) {
    const kiln_launch *launches = program->launches.items;
    bool is_same = a->end - a->first == b->end - b->first;
    for (size_t i = 0; is_same && a->first + i < a->end; i++)
        is_same = launches[a->first + i].module == launches[b->first + i].module;
    return is_same;
}

/* A group with other literals in its code would need every runner-up compiled again. */
static void add_alternatives(assembler *a, const kiln_group *group, kiln_problem *problem) {
    add_variant(a, group, problem, problem->selections.items[0].winner.tactic, NULL);
    if (a->failed) return;
    size_t own = problem->spans.count - 1;
    if (!runs_same_code(a->program, problem->spans.items, &problem->spans.items[own])) return;
    KILN_EACH (runner_up, &problem->runners_up)
        add_variant(a, group, problem, runner_up->tactic, NULL);
    while (own < problem->spans.count) problem->spans.items[own++].has_alternatives = true;
}

static void add_group(assembler *a, size_t index) {
    const kiln_task *task = &a->tuner->schedule->tasks.items[index];
    kiln_problem *problem = a->tuner->problem_of[index];
    kiln_program *program = a->program;
    kiln_bounded_tactics variants = kiln_problem_variants(a->tuner->arena, problem);
    kiln_layer layer = {task->origin,
                        kiln_group_operations(program->arena, task->group),
                        kiln_format(program->arena, "%s", a->tuner->key_of[index]),
                        NULL,
                        kiln_group_precision(task->group),
                        kiln_group_flops(program->dims, task->group),
                        kiln_group_bytes(program->dims, task->group),
                        problem->inherited.count ? problem->inherited_us
                                                 : problem->selections.items[0].winner.measured_us};
    size_t first_buffer = program->buffers.count, first_launch = program->launches.count;
    a->out->layer = (uint32_t)program->layers.count;
    layer.group = task->group;
    record_choice(program->arena, &layer, &variants);
    link_layer(a, &layer);
    KILN_PUSH(program->arena, &program->layers, layer);
    if (a->for_timing)
        add_alternatives(a, task->group, problem);
    else
        add_variants(a, task->group, problem, &variants);
    if (problem->inherited.count) inherit_code(a, &layer, first_launch);
    reserve_new_buffers(a, first_buffer);
}

static void keep_through_loop(const assembler *a, kiln_buffer *buffer, const label *top) {
    if (buffer && buffer->id < top->buffer)
        buffer->last_launch = (uint32_t)a->program->launches.count;
}

/* What a loop reads from before it must outlast its last turn. */
static void close_loop(assembler *a, const label *top) {
    const kiln_program *program = a->program;
    for (size_t i = top->launch; i < program->launches.count; i++)
        KILN_EACH (argument, &program->launches.items[i].arguments)
            keep_through_loop(a, argument->address.buffer, top);
    for (size_t i = top->step; i < program->steps.count; i++)
        keep_through_loop(a, kiln_step_buffer(&program->steps.items[i]), top);
}

/* An arena buffer cannot grow, and its size may rest on a range that a plan merely states. */
static void check_capacity(assembler *a, const kiln_step *step) {
    kiln_dim capacity = step->reserve.at.buffer->bytes;
    if (kiln_dim_is_at_most(step->reserve.bytes, capacity)) return;
    add_step(a, (kiln_step){KILN_STEP_CHECK, .origin = step->origin,
                            .check = {step->reserve.bytes, capacity, KILN_CHECK_AT_MOST,
                                      "a result's size is outside its range"}});
}

static void add_host_step(assembler *a, const kiln_step *step) {
    kiln_buffer *buffer = kiln_step_buffer(step);
    if (step->kind == KILN_STEP_RESERVE && buffer->kind == KILN_BUFFER_ARENA) {
        kiln_use_buffer(a->out, buffer);
        check_capacity(a, step);
        return;
    }
    if (step->kind != KILN_STEP_CHECK) end_segment(a);
    if (buffer) kiln_use_buffer(a->out, buffer);
    add_step(a, *step);
}

static void add_jump(assembler *a, const kiln_task *task) {
    end_segment(a);
    const label *target = &a->labels[task->label];
    if (target->placed) close_loop(a, target);
    KILN_PUSH(a->tuner->arena, &a->jumps, {a->program->steps.count, target});
    add_step(a, (kiln_step){KILN_STEP_JUMP, .jump.unless = task->unless});
}

static void add_tasks(assembler *a) {
    const kiln_schedule *schedule = a->tuner->schedule;
    kiln_program *program = a->program;
    int64_t count = (int64_t)schedule->tasks.count;
    KILN_EACH (input, &schedule->inputs) kiln_use_buffer(a->out, *input);
    for (size_t i = 0; i < schedule->tasks.count; i++) {
        const kiln_task *task = &schedule->tasks.items[i];
        if (i % 16 == 0)
            kiln_report_progress(a->tuner->config, "making kernels", (int64_t)i, count);
        if (task->kind == KILN_TASK_GROUP) {
            add_group(a, i);
        } else if (task->kind == KILN_TASK_STEP) {
            add_host_step(a, &task->step);
        } else if (task->kind == KILN_TASK_JUMP) {
            add_jump(a, task);
        } else {
            end_segment(a);
            a->labels[task->label] =
                (label){true, (uint32_t)program->steps.count, (uint32_t)program->launches.count,
                        (uint32_t)program->buffers.count};
        }
    }
    kiln_report_progress(a->tuner->config, "making kernels", count, count);
    size_t written = program->buffers.count;
    KILN_EACH (output, &schedule->outputs) kiln_use_buffer(a->out, *output);
    reserve_new_buffers(a, written);
    end_segment(a);
}

static void finish(assembler *a) {
    kiln_program *program = a->program;
    KILN_EACH (jump, &a->jumps) program->steps.items[jump->step].jump.to_step = jump->target->step;
    KILN_EACH (check, &a->tuner->schedule->shape_checks)
        KILN_PUSH(program->arena, &program->shape_checks, *check);
    int64_t last = kiln_max(0, (int64_t)program->launches.count - 1);
    KILN_EACH (buffer, &program->buffers) {
        (*buffer)->first_launch = (uint32_t)kiln_min((*buffer)->first_launch, last);
        (*buffer)->last_launch = (uint32_t)kiln_min((*buffer)->last_launch, last);
    }
}

static void drop_if_failed(assembler *a, kiln_problem *problem) {
    KILN_EACH (span, &problem->spans)
        for (size_t i = span->first; i < span->end; i++) {
            const kiln_module *module = a->program->launches.items[i].module;
            if (!module || !module->failure) continue;
            kiln_problem_drop(a->tuner, problem, span->tactic, module->failure, module->is_refused);
            a->failed = true;
            return;
        }
}

static void compile(assembler *a) {
    kiln_program *program = a->program;
    kiln_compile_modules(a->tuner, program->modules.items, program->modules.count,
                         (kiln_meanwhile){0});
    KILN_EACH (problem, &a->tuner->problems) drop_if_failed(a, *problem);
    if (a->failed) return;
    KILN_EACH (at, &program->modules) {
        kiln_module *module = *at;
        module->source = kiln_format(program->arena, "%s", module->source);
        module->code.data = kiln_copy(program->arena, module->code.data, module->code.size, 1);
    }
    const kiln_program *earlier = a->tuner->earlier;
    program->cuda_version =
        !a->tuner->cuda_version && earlier ? earlier->cuda_version : a->tuner->cuda_version;
}

static void index_earlier_launches(assembler *a) {
    const kiln_program *earlier = a->tuner->earlier;
    a->earlier_launches.arena = a->tuner->arena;
    if (!earlier || strcmp(earlier->target, a->program->target) != 0) return;
    KILN_EACH (launch, &earlier->launches) {
        const char *key = earlier->layers.items[launch->layer].key;
        if (key && !kiln_map_get(&a->earlier_launches, key))
            kiln_map_put(&a->earlier_launches, key, launch);
    }
}

kiln_program *kiln_assemble(kiln_tuner *tuner, kiln_arena *arena, bool for_timing) {
    for (;;) {
        KILN_EACH (problem, &tuner->problems) (*problem)->spans.count = 0;
        assembler a = {tuner,
                       kiln_program_begin(kiln_arena_create(arena), tuner->dims, tuner->target)};
        a.program = a.out->program;
        a.for_timing = for_timing;
        a.writers.arena = tuner->arena;
        a.labels = KILN_NEW(tuner->arena, label, tuner->schedule->label_count);
        index_earlier_launches(&a);
        add_tasks(&a);
        if (!a.failed) compile(&a);
        if (!a.failed) {
            finish(&a);
            return a.program;
        }
        kiln_arena_destroy(a.program->arena);
    }
}
