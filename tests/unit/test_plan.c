#include "graphs.h"
#include "plan/container.h"

static kiln_text joined(kiln_pieces pieces) {
    kiln_text file = {.arena = kiln_scratch()};
    KILN_EACH (piece, &pieces) kiln_append_bytes(&file, piece->data, piece->size);
    return file;
}

static kiln_text written(const kiln_plan *plan) {
    return joined(kiln_plan_write(kiln_scratch(), plan));
}

static kiln_plan *read_back(kiln_text file) {
    return kiln_plan_read(kiln_scratch(), (kiln_bytes){file.data, file.length}, false, "x.plan");
}

static kiln_status try_read(kiln_text file, kiln_error *error) {
    KILN_GUARD(error);
    read_back(file);
    return kiln_guard_leave();
}

static kiln_program *program_for(kiln_graph *graph, const char *target, const kiln_blob *weight) {
    kiln_arena *arena = graph->arena;
    kiln_dim size = kiln_dim_constant(graph->dims, (int64_t)weight->size);
    kiln_dim own = kiln_dim_new_symbol(graph->dims, (kiln_symbol){target, 0, 9, 1, true});
    kiln_program *program =
        kiln_copy(arena, &(kiln_program){arena, graph->dims, target, 13000}, 1, sizeof *program);
    kiln_buffer *buffer =
        kiln_copy(arena, &(kiln_buffer){0, KILN_BUFFER_WEIGHT, size}, 1, sizeof *buffer);
    kiln_launch launch = {own, .module = KILN_NEW(arena, kiln_module, 1), .grid = {size},
                          .block = 128};
    launch.module->code = (kiln_bytes){"cubin", 5};
    KILN_PUSH(
        arena, &buffer->packs,
        (kiln_pack){
            weight, KILN_INT8, KILN_INT8, .rank = 1, .size = {(int64_t)weight->size}, {1}, {1}});
    KILN_PUSH(arena, &launch.arguments, (kiln_argument){KILN_ARGUMENT_ADDRESS, {buffer}});
    KILN_PUSH(arena, &program->buffers, buffer);
    KILN_PUSH(arena, &program->modules, launch.module);
    KILN_PUSH(arena, &program->layers,
              (kiln_layer){{0}, "conv", "key", "tactic", KILN_FLOAT16, size, size, 1.5});
    KILN_PUSH(arena, &program->launches, launch);
    KILN_PUSH(arena, &program->steps,
              (kiln_step){KILN_STEP_SET, .set = {kiln_dim_symbol_index(own), size}});
    KILN_PUSH(arena, &program->steps, (kiln_step){KILN_STEP_SEGMENT, .segment = {0, 1}});
    return program;
}

static kiln_plan sample_plan(void) {
    static const kiln_blob weight = {"only programs use this", 22};
    kiln_plan plan = {control_flow_graph(), "fp16"};
    KILN_PUSH(kiln_scratch(), &plan.graph->metadata, (kiln_metadata){"author", ""});
    KILN_PUSH(kiln_scratch(), &plan.programs, program_for(plan.graph, "sm_80", &weight));
    KILN_PUSH(kiln_scratch(), &plan.programs, program_for(plan.graph, "sm_90", &weight));
    return plan;
}

static void a_plan_comes_back_the_same(void) {
    kiln_plan plan = sample_plan();
    kiln_text file = written(&plan);
    kiln_plan *read = read_back(file);
    EXPECT(!strcmp(text_of(read->graph), text_of(plan.graph)) && !strcmp(read->precision, "fp16"));
    expect_control_flow_results(read->graph);
    const kiln_program *first = read->programs.items[0], *second = read->programs.items[1];
    EXPECT(!strcmp(second->target, "sm_90") &&
           !strcmp(second->modules.items[0]->code.data, "cubin"));
    EXPECT(!strcmp(kiln_symbol_at(second->dims, second->steps.items[0].set.symbol)->name, "sm_90"));
    EXPECT(first->buffers.items[0]->packs.items->source ==
           second->buffers.items[0]->packs.items->source);
    kiln_text again = written(read);
    EXPECT(again.length == file.length && !memcmp(again.data, file.data, file.length));
    read->programs.count = 0;
    EXPECT(read_back(written(read))->identity == read->identity);
}

static void weights_are_stored_once_and_in_place(void) {
    kiln_builder b = start();
    for (int i = 0; i < 2; i++) give(&b, FLOATS(&b, SHAPE(&b, 700001), 1, 2, 3));
    give(&b, FLOATS(&b, SHAPE(&b, 100), 4));
    kiln_plan plan = {b.graph, "fp32"};
    KILN_PUSH(kiln_scratch(), &plan.programs,
              program_for(b.graph, "sm_90", b.graph->body.results.items[1]->constant));
    kiln_text file = written(&plan);
    EXPECT(file.length < 700001 * 4 + 2000);
    const char *weight = read_back(file)->graph->body.results.items[1]->constant->data;
    EXPECT(weight > file.data && weight < file.data + file.length &&
           (weight - file.data) % 64 == 0);
    file.data[file.length / 2] ^= 1;
    EXPECT(try_read(file, NULL) == KILN_ERROR_PLAN);
}

static void every_change_and_cut_is_refused(void) {
    kiln_plan plan = sample_plan();
    kiln_text file = written(&plan);
    for (size_t at = 0; at < file.length; at++) {
        for (int bit = 0; bit < 8; bit++) {
            file.data[at] ^= (char)(1 << bit);
            EXPECT(try_read(file, NULL) == KILN_ERROR_PLAN);
            file.data[at] ^= (char)(1 << bit);
        }
        EXPECT(try_read((kiln_text){.data = file.data, .length = at}, NULL) == KILN_ERROR_PLAN);
    }
    kiln_append(&file, "\n");
    EXPECT(try_read(file, NULL) == KILN_ERROR_PLAN);
}

static kiln_text prefaced(const char *bytes, size_t size) {
    kiln_text file = {.arena = kiln_scratch()};
    kiln_append_bytes(&file, "\x0D\0\0\0{\"stride\":32}", 17);
    kiln_append_bytes(&file, bytes, size);
    return file;
}

static void other_files_are_told_apart(void) {
    kiln_plan plan = sample_plan();
    kiln_text file = written(&plan);
    file = prefaced(file.data, file.length);
    EXPECT(kiln_plan_recognize((kiln_bytes){file.data, file.length}));
    expect_control_flow_results(read_back(file)->graph);
    kiln_error error;
    EXPECT(try_read(prefaced("ftrt\0\0\0\0", 8), &error) &&
           strstr(error.message, "x.plan is a TensorRT engine"));
}

static void later_formats_are_skipped_or_named(void) {
    kiln_plan plan = sample_plan();
    kiln_text file = written(&plan);
    kiln_sections sections =
        kiln_container_read(kiln_scratch(), (kiln_bytes){file.data, file.length}, "x.plan");
    sections.items[sections.count - 1].version = 1000;
    KILN_PUSH(kiln_scratch(), &sections, (kiln_section){{'N', 'E', 'W', 'S'}, 1});
    kiln_plan *read = read_back(joined(kiln_container_write(kiln_scratch(), &sections)));
    EXPECT(read->programs.count == 1 && read->unreadable_targets == 1);
    char *name = file.data;
    while (memcmp(name, "concat", 6) != 0) EXPECT(++name + 6 <= file.data + file.length);
    memcpy(name, "fourie", 6);
    kiln_error error;
    EXPECT(try_read(joined(kiln_container_write(kiln_scratch(), &sections)), &error) ==
           KILN_ERROR_UNSUPPORTED);
    EXPECT(strstr(error.message, "newer release") && strstr(error.message, "\"fourie\""));
}

int main(void) {
    return RUN(a_plan_comes_back_the_same) + RUN(weights_are_stored_once_and_in_place) +
           RUN(every_change_and_cut_is_refused) + RUN(other_files_are_told_apart) +
           RUN(later_formats_are_skipped_or_named);
}
