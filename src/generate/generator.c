/* The public calls, and the size of the cache. */
#include "generate/generator.h"

#include "base/numbers.h"

enum {
    MOST_PAGES = 1 << 20,
    LEAST_ROWS = 128,        /* so that scoring a prompt goes in fair pieces */
    DRIVER_BYTES = 256 << 20 /* left for CUDA graphs and the like */
};

static int32_t limit(const char *name, int32_t given, int64_t usual, int64_t most) {
    if (given < 0 || given > most)
        kiln_raise(KILN_ERROR_ARGUMENT, "%s must be at most %lld with this plan, and not negative",
                   name, (long long)most);
    return given ? given : (int32_t)kiln_min(usual, most);
}

static void open_draft(kiln_generator *g) {
    kiln_engine *engine = g->options.draft;
    if (strcmp(engine->device->id, g->decoder->device->id) != 0)
        kiln_raise(KILN_ERROR_ARGUMENT, "the draft model is on %s, but the model is on %s",
                   engine->device->id, g->decoder->device->id);
    g->draft = kiln_decoder_open(g->arena, engine);
    if (g->draft->page_tokens != g->decoder->page_tokens)
        kiln_raise(KILN_ERROR_ARGUMENT,
                   "the draft model's pages hold %d tokens, and the model's %d; build them alike",
                   g->draft->page_tokens, g->decoder->page_tokens);
}

static void settle_options(kiln_generator *g, bool is_gpu) {
    kiln_generator_options *o = &g->options;
    const kiln_decoder *model = g->decoder, *draft = g->draft ? g->draft : model;
    int64_t rows = kiln_min(model->most_rows, draft->most_rows);
    o->max_sequences = limit("max_sequences", o->max_sequences, is_gpu ? 256 : 32,
                             kiln_min(model->most_sequences, draft->most_sequences));
    /* A draft model may be a token behind in each sequence. */
    o->max_step_tokens =
        limit("max_step_tokens", o->max_step_tokens, is_gpu ? 2048 : 256,
              kiln_min(model->most_tokens, draft->most_tokens - (g->draft ? o->max_sequences : 0)));
    o->max_length = limit("max_length", o->max_length, INT32_MAX,
                          kiln_min(model->max_length, draft->max_length));
    o->draft_tokens = limit("draft_tokens", o->draft_tokens, g->draft ? 4 : 0, KILN_MOST_DRAFTS);
    o->pages = limit("pages", o->pages, 0, MOST_PAGES);
    if (!(o->memory_fraction >= 0 && o->memory_fraction <= 1))
        kiln_raise(KILN_ERROR_ARGUMENT, "memory_fraction must be from 0 to 1");
    if (o->memory_fraction == 0) o->memory_fraction = is_gpu ? 0.9F : 0.25F;
    if (o->max_step_tokens < 1)
        kiln_raise(KILN_ERROR_ARGUMENT, "max_sequences leaves the draft model no room; lower it");
    o->run_ahead = !o->draft_tokens && (o->run_ahead ? o->run_ahead > 0 : is_gpu);
    g->max_rows = (int32_t)kiln_min(
        rows, kiln_max(LEAST_ROWS, (int64_t)o->max_sequences * (1 + o->draft_tokens)));
}

static int32_t pages_that_fit(kiln_generator *g, bool is_gpu) {
    const kiln_generator_options *o = &g->options;
    kiln_device *device = g->decoder->device;
    double working = is_gpu ? DRIVER_BYTES : 0, page_bytes = 0;
    for (kiln_decoder **d = (kiln_decoder *[]){g->decoder, g->draft, NULL}; *d; d++) {
        working += (double)kiln_decoder_working_bytes(*d, o->max_step_tokens, o->max_sequences,
                                                      g->max_rows);
        page_bytes += (double)(*d)->page_bytes;
    }
    double free_bytes = (double)device->ops->free_memory(device);
    double pages = (free_bytes - working) * o->memory_fraction / page_bytes;
    if (pages < 1)
        kiln_raise(KILN_ERROR_MEMORY,
                   "%s has %.0f MB free and a step takes %.0f MB, which leaves no room for the "
                   "cache; lower the sequences or tokens in a step, or quantise the model",
                   device->id, free_bytes / 1e6, working / 1e6);
    int64_t useful = o->max_sequences * (kiln_ceil_div(o->max_length, g->decoder->page_tokens) + 1);
    return (int32_t)kiln_min(kiln_min((int64_t)pages, useful), MOST_PAGES);
}

static void make_cache(kiln_generator *g, bool is_gpu, bool has_given_length) {
    kiln_generator_options *o = &g->options;
    if (!o->pages) o->pages = pages_that_fit(g, is_gpu);
    int64_t slots = (int64_t)o->pages * g->decoder->page_tokens;
    if (slots < o->max_length && has_given_length)
        kiln_raise(KILN_ERROR_MEMORY,
                   "the cache holds %lld tokens, fewer than one sequence of %d; lower that length",
                   (long long)slots, o->max_length);
    o->max_length = (int32_t)kiln_min(o->max_length, slots);
    kiln_decoder_make_cache(g->decoder, o->pages);
    if (g->draft) kiln_decoder_make_cache(g->draft, o->pages);
    kiln_page_pool_start(&g->pool, g->arena, o->pages, g->decoder->page_tokens);
}

static void release_engine(void *engine) { kiln_engine_release(engine); }

kiln_status kiln_generator_create(kiln_engine *engine, const kiln_generator_options *options,
                                  kiln_generator **generator, kiln_error *error) {
    KILN_GUARD(error);
    KILN_REQUIRE(generator);
    *generator = NULL;
    KILN_REQUIRE(engine);
    engine->device->ops->enter(engine->device, kiln_scratch());
    kiln_arena *arena = kiln_arena_create(kiln_scratch());
    kiln_generator *g = KILN_NEW(arena, kiln_generator, 1);
    g->arena = arena;
    kiln_read_sized(&g->options, sizeof g->options, options, "kiln_generator_options");
    /* The arena's children free memory on the device, and die before its deferred calls. */
    kiln_arena_defer(arena, release_engine, kiln_engine_retain(engine));
    if (g->options.draft)
        kiln_arena_defer(arena, release_engine, kiln_engine_retain(g->options.draft));
    g->decoder = kiln_decoder_open(arena, engine);
    if (g->options.draft) open_draft(g);
    bool is_gpu = kiln_device_has(engine->device, KILN_HAS_OWN_MEMORY);
    bool has_given_length = g->options.max_length;
    settle_options(g, is_gpu);
    make_cache(g, is_gpu, has_given_length);

    for (kiln_batch **b = (kiln_batch *[]){g->batches, g->batches + 1, &g->draft_batch, NULL}; *b;
         b++)
        (*b)->pieces = KILN_NEW(arena, kiln_piece, (size_t)g->options.max_sequences);
    g->draft_batch.is_plain = true;
    g->event_arena = kiln_arena_create(arena);
    g->status = (kiln_generator_status){g->decoder->vocabulary, g->options.max_length,
                                        g->pool.tokens_each, g->pool.count};
    kiln_arena_adopt(NULL, arena);
    *generator = g;
    return kiln_guard_leave();
}

/* Its last copy follows the context's last run. */
static kiln_status await_device(kiln_generator *g) {
    kiln_context *context = g->decoder->context;
    return kiln_context_wait(context, context->own_stream, NULL);
}

void kiln_generator_release(kiln_generator *generator) {
    if (!generator) return;
    await_device(generator);
    kiln_arena_destroy(generator->arena);
}

kiln_status kiln_generator_submit(kiln_generator *generator, const int32_t *prompt, size_t count,
                                  const kiln_sampling *sampling, uint64_t *request,
                                  kiln_error *error) {
    KILN_GUARD(error);
    KILN_REQUIRE(generator);
    KILN_REQUIRE(request);
    kiln_request *fresh = kiln_request_create(
        kiln_scratch(), generator->decoder, generator->options.max_length, prompt, count, sampling);
    KILN_PUSH(generator->arena, &generator->requests, fresh);
    kiln_arena_adopt(generator->arena, fresh->arena);
    *request = fresh->id = ++generator->last_id;
    return kiln_guard_leave();
}

void kiln_generator_cancel(kiln_generator *generator, uint64_t request) {
    KILN_EACH (item, &generator->requests) {
        if ((*item)->id != request) continue;
        kiln_retire_request(generator, *item);
        return;
    }
}

static bool can_run_ahead_of(const kiln_generator *g, const kiln_batch *batch) {
    for (int32_t i = 0; i < batch->count; i++)
        if (kiln_request_looks_back(batch->pieces[i].request)) return false;
    return g->options.run_ahead;
}

/* The next step is queued before the last one's tokens are read, so the device never waits for the
 * host. A stop token is thus seen a step late, and what followed it is discarded. */
static kiln_status advance(kiln_generator *g, kiln_error *error) {
    KILN_GUARD(error);
    g->decoder->device->ops->enter(g->decoder->device, kiln_scratch());
    g->events.count = 0;
    kiln_arena_rewind(g->event_arena);
    kiln_batch *last = g->under_way, *next = &g->batches[last == g->batches];
    kiln_schedule_step(g, next);
    if (next->count) {
        if (g->draft) kiln_guess_with_draft_model(g, next);
        kiln_batch_launch(next, g->decoder);
        g->status.steps++;
    }
    if (last) kiln_collect_step(g, last);
    g->under_way = next->count && can_run_ahead_of(g, next) ? next : NULL;
    if (next->count && !g->under_way) kiln_collect_step(g, next);
    for (const kiln_piece *piece = next->pieces; piece < next->pieces + next->count; piece++)
        if (piece->answer_rows) piece->request->awaited_row = piece->first_row + piece->prompt_rows;
    return kiln_guard_leave();
}

static void drop_everything(kiln_generator *g) {
    await_device(g);
    while (g->requests.count) kiln_retire_request(g, g->requests.items[g->requests.count - 1]);
    for (kiln_batch *batch = g->batches; batch < g->batches + 2; batch++) {
        for (int32_t i = 0; i < batch->count; i++) {
            kiln_request *request = batch->pieces[i].request;
            if (request && !--request->steps_under_way) kiln_arena_destroy(request->arena);
        }
        batch->count = 0;
    }
    g->under_way = NULL;
    g->events.count = 0;
    kiln_withdraw_pages(&g->pool);
}

static kiln_status check_step(const kiln_generator *generator, const kiln_token_event **events,
                              const size_t *count, kiln_error *error) {
    KILN_GUARD(error);
    KILN_REQUIRE(generator);
    KILN_REQUIRE(events);
    KILN_REQUIRE(count);
    return kiln_guard_leave();
}

kiln_status kiln_generator_step(kiln_generator *generator, const kiln_token_event **events,
                                size_t *count, kiln_error *error) {
    if (!generator || !events || !count) return check_step(generator, events, count, error);
    kiln_status status = advance(generator, error);
    if (status) drop_everything(generator);
    *events = generator->events.items;
    *count = generator->events.count;
    return status;
}

const kiln_generator_status *kiln_generator_query(kiln_generator *generator) {
    kiln_generator_status *status = &generator->status;
    status->free_pages = generator->pool.free_count;
    status->running = (int64_t)generator->running;
    status->waiting = (int64_t)(generator->requests.count - generator->running);
    return status;
}
