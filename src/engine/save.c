/* Engines to plans. */
#include "engine/save.h"

#include "base/numbers.h"

enum { PART_BYTES = 16 << 20 };

static void note_input_file(kiln_engine *engine, const char *path) {
    if (path && *path)
        KILN_PUSH(engine->arena, &engine->input_files, kiln_absolute_path(engine->arena, path));
}

void kiln_note_input_files(kiln_engine *engine, const kiln_config *config) {
    KILN_EACH (path, &config->input_files) note_input_file(engine, *path);
    note_input_file(engine, config->timing_cache);
    note_input_file(engine, config->calibration_cache);
}

static kiln_status pass_pieces(const kiln_pieces *pieces, kiln_write_fn *write, void *user,
                               kiln_error *error) {
    KILN_GUARD(error);
    size_t total = kiln_pieces_size(pieces);
    KILN_EACH (piece, pieces)
        for (size_t done = 0; done < piece->size; done += PART_BYTES) {
            const char *data = (const char *)piece->data + done;
            size_t size = (size_t)kiln_min(PART_BYTES, (int64_t)(piece->size - done));
            if (write(user, data, size, total))
                kiln_raise(KILN_ERROR_CANCELLED, "the save was cancelled");
            if (piece->release) kiln_file_release_pages(data, size);
        }
    return kiln_guard_leave();
}

/* The files are verified last, as they may change at any moment. */
static void stream_pieces(const kiln_plan *plan, kiln_pieces pieces, kiln_write_fn *write,
                          void *user) {
    kiln_error error;
    if (pass_pieces(&pieces, write, user, &error)) {
        kiln_demand_files_unchanged(&plan->files);
        kiln_raise(error.code, "%s", error.message);
    }
    kiln_verify_files(&plan->files);
}

static int32_t write_to_draft(void *draft, const void *data, size_t size, size_t total) {
    (void)total;
    kiln_draft_write(draft, data, size);
    return 0;
}

void kiln_save_plan(const kiln_plan *plan, const char *path, bool durable) {
    kiln_pieces pieces = kiln_plan_write(kiln_scratch(), plan);
    kiln_draft *draft = kiln_draft_open(kiln_scratch(), path);
    stream_pieces(plan, pieces, write_to_draft, draft);
    kiln_draft_commit(draft, durable);
}

kiln_status kiln_engine_save(const kiln_engine *engine, const char *path, kiln_error *error) {
    KILN_GUARD(error);
    KILN_REQUIRE(engine);
    KILN_REQUIRE(path);
    KILN_EACH (input, &engine->input_files)
        if (kiln_is_same_file(path, *input))
            kiln_raise(KILN_ERROR_ARGUMENT,
                       "saving to %s would overwrite %s, which the engine was made from; give the "
                       "plan another name",
                       path, *input);
    kiln_save_plan(&engine->plan, path, true);
    return kiln_guard_leave();
}

kiln_status kiln_engine_save_stream(const kiln_engine *engine, kiln_write_fn *write, void *user,
                                    kiln_error *error) {
    KILN_GUARD(error);
    KILN_REQUIRE(engine);
    KILN_REQUIRE(write);
    stream_pieces(&engine->plan, kiln_plan_write(kiln_scratch(), &engine->plan), write, user);
    return kiln_guard_leave();
}

static int32_t write_to_memory(void *user, const void *data, size_t size, size_t total) {
    (void)total;
    char **cursor = user;
    memcpy(*cursor, data, size);
    *cursor += size;
    return 0;
}

kiln_status kiln_engine_save_bytes(const kiln_engine *engine, void *data, size_t *size,
                                   kiln_error *error) {
    KILN_GUARD(error);
    KILN_REQUIRE(engine);
    KILN_REQUIRE(size);
    kiln_pieces pieces = kiln_plan_write(kiln_scratch(), &engine->plan);
    size_t capacity = *size;
    char *cursor = data;
    *size = kiln_pieces_size(&pieces);
    if (data && capacity >= *size) stream_pieces(&engine->plan, pieces, write_to_memory, &cursor);
    return kiln_guard_leave();
}
