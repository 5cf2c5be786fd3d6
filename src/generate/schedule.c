/* Continuous batching. Each step has a budget of tokens: running requests take theirs, and pieces
 * of waiting prompts fill the rest. When pages run out, the youngest request gives its own up, and
 * is computed again later. */
#include "base/numbers.h"
#include "generate/generator.h"

#include <math.h>

/* Last first, so that a prefix outlasts what follows it. A step under way may still write to them,
 * but their next holder's steps follow it on the stream. */
static void drop_pages(kiln_generator *g, kiln_request *request) {
    while (request->pages.count)
        kiln_drop_page(&g->pool, request->pages.items[--request->pages.count]);
    request->computed = request->drafted = request->published = 0;
    request->prefix = 0;
}

void kiln_retire_request(kiln_generator *g, kiln_request *request) {
    size_t place = 0;
    while (g->requests.items[place] != request) place++;
    g->running -= place < g->running;
    for (g->requests.count--; place < g->requests.count; place++)
        g->requests.items[place] = g->requests.items[place + 1];
    drop_pages(g, request);
    request->is_over = true;
    if (!request->steps_under_way) kiln_arena_destroy(request->arena);
}

void kiln_share_pages(kiln_generator *g, kiln_request *request, int32_t length) {
    if (g->options.no_prefix_sharing) return;
    int64_t each = g->pool.tokens_each;
    int64_t full = kiln_min(length, g->draft ? request->drafted : request->computed) / each;
    for (; request->published < full; request->published++)
        request->prefix =
            kiln_publish_page(&g->pool, request->pages.items[request->published], request->prefix,
                              request->tokens.items + request->published * each);
}

/* Its last token runs in any case, for the logits; so do those that have yet to be scored. */
static void take_shared_pages(kiln_generator *g, kiln_request *request) {
    int32_t each = g->pool.tokens_each;
    int32_t limit = request->scored < request->prompt_length - 1
                        ? request->scored
                        : (int32_t)request->tokens.count - 1;
    while (request->computed + each <= limit) {
        int32_t page =
            kiln_find_page(&g->pool, request->prefix, request->tokens.items + request->computed);
        if (page < 0) break;
        KILN_PUSH(request->arena, &request->pages, page);
        kiln_hold_page(&g->pool, page);
        request->prefix = g->pool.pages[page].prefix;
        request->published++;
        request->drafted = request->computed += each;
    }
}

static int64_t pages_lacking(const kiln_generator *g, const kiln_request *request, int64_t length) {
    return kiln_ceil_div(length, g->pool.tokens_each) - (int64_t)request->pages.count;
}

/* It starts only if all its tokens fit, with a page to spare for each that is running. */
static bool admit(kiln_generator *g, kiln_request *request) {
    take_shared_pages(g, request);
    if (pages_lacking(g, request, (int64_t)request->tokens.count) + (int64_t)g->running >
        g->pool.free_count) {
        drop_pages(g, request);
        return false;
    }
    if (request->cached < 0) {
        request->cached = request->computed;
        g->status.prompt_tokens += request->prompt_length;
        g->status.cached_tokens += request->cached;
    }
    g->running++;
    return true;
}

typedef struct {
    int32_t tokens, rows;
    bool has_preempted;
} step_budget;

/* False if the request itself had to give way. */
static bool make_room(kiln_generator *g, const kiln_piece *piece, step_budget *budget) {
    kiln_request *request = piece->request;
    while (pages_lacking(g, request, piece->first + piece->count) > g->pool.free_count) {
        kiln_request *youngest = g->requests.items[--g->running];
        drop_pages(g, youngest);
        g->status.preemptions++;
        budget->has_preempted = true;
        if (youngest == request) return false;
    }
    return true;
}

static kiln_piece next_piece(kiln_request *request, const step_budget *budget) {
    int32_t length = (int32_t)request->tokens.count + (request->awaited_row >= 0);
    kiln_piece piece = {request, request->computed};
    if (length >= request->end) return piece;
    int32_t end = (int32_t)kiln_min(length, piece.first + budget->tokens);
    int32_t unscored = request->prompt_length - 1 - request->scored;
    if (unscored >= budget->rows) end = (int32_t)kiln_min(end, request->scored + budget->rows);
    piece.count = end - piece.first;
    piece.prompt_rows = (int32_t)kiln_max(0, kiln_min(unscored, end - request->scored));
    piece.answer_rows = end == length;
    return piece;
}

/* Guesses take only what is spare: no page, and no token, that another request needs. */
static void add_drafts(kiln_generator *g, kiln_piece *piece, const step_budget *budget,
                       int32_t later_requests) {
    const kiln_request *request = piece->request;
    if (!g->options.draft_tokens || !piece->answer_rows || kiln_request_looks_back(request)) return;
    int64_t end = piece->first + piece->count;
    int64_t slots = ((int64_t)request->pages.count + g->pool.free_count) * g->pool.tokens_each;
    int64_t most = kiln_min(kiln_min(g->options.draft_tokens, request->end - end - 1), slots - end);
    most = kiln_min(most, budget->tokens - piece->count - later_requests);
    most = kiln_min(most, budget->rows - piece->prompt_rows - 1 - later_requests);
    if (most <= 0) return;
    piece->drafts =
        g->draft ? (int32_t)most : kiln_guess_from_ngrams(request, (int32_t)most, piece->draft);
    piece->count += piece->drafts;
    piece->answer_rows += piece->drafts;
}

void kiln_schedule_step(kiln_generator *g, kiln_batch *batch) {
    step_budget budget = {g->options.max_step_tokens, g->max_rows};
    batch->count = 0;
    for (size_t i = 0; i < g->requests.count && budget.tokens > 0 && budget.rows > 0;) {
        kiln_request *request = g->requests.items[i];
        if (i == g->running &&
            (budget.has_preempted || i == (size_t)g->options.max_sequences || !admit(g, request)))
            break;
        kiln_piece piece = next_piece(request, &budget);
        if (piece.count && !make_room(g, &piece, &budget)) break;
        if (piece.answer_rows && request->mask &&
            !kiln_request_ask_mask(request, g->decoder->vocabulary)) {
            kiln_report_token(g, request,
                              (kiln_token_event){.token = -1, KILN_FINISHED_CANCELLED, 0, NAN});
            kiln_retire_request(g, request);
            continue;
        }
        i++;
        if (!piece.count) continue;
        add_drafts(g, &piece, &budget, (int32_t)(g->running - i));
        while (pages_lacking(g, request, piece.first + piece.count) > 0) {
            KILN_PUSH(request->arena, &request->pages, 0);
            request->pages.items[request->pages.count - 1] = kiln_take_page(&g->pool);
        }
        request->computed += piece.count;
        request->scored += piece.prompt_rows;
        request->steps_under_way++;
        budget.tokens -= piece.count;
        budget.rows -= piece.prompt_rows + piece.answer_rows;
        batch->pieces[batch->count++] = piece;
    }
}
