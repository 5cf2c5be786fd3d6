/* A step's outputs as events. */
#include "base/numbers.h"
#include "generate/generator.h"

#include <math.h>

void kiln_report_token(kiln_generator *g, const kiln_request *request, kiln_token_event event) {
    event.request = request->id;
    event.cached = request->cached;
    KILN_PUSH(g->arena, &g->events, event);
}

static kiln_token_event scored_event(kiln_generator *g, const kiln_feed *feed, int32_t scored,
                                     const kiln_request *request) {
    size_t count = (size_t)request->sampling.alternatives;
    int64_t at = scored * feed->size[KILN_STEP_ALTERNATIVES];
    return (kiln_token_event){
        .logprob = feed->logprobs[scored],
        .alternatives = (int32_t)count,
        .alternative_tokens = kiln_copy(g->event_arena, feed->top_tokens + at, count, 4),
        .alternative_logprobs = kiln_copy(g->event_arena, feed->top_logprobs + at, count, 4),
    };
}

static void collect_piece(kiln_generator *g, const kiln_feed *feed, const kiln_piece *piece) {
    kiln_request *request = piece->request;
    int32_t scored = piece->first_scored, first = kiln_first_scored_position(piece);
    for (int32_t i = 0; i < piece->prompt_rows; i++) {
        kiln_token_event event = scored_event(g, feed, scored++, request);
        event.token = request->tokens.items[first + i + 1];
        event.is_prompt = true;
        kiln_report_token(g, request, event);
    }
    kiln_finish finish = KILN_UNFINISHED;
    int32_t accepted = 0;
    for (int32_t i = 0; i < piece->answer_rows; i++, accepted++) {
        kiln_token_event event = {.logprob = NAN};
        if (request->sampling.logprobs) event = scored_event(g, feed, scored++, request);
        event.token = feed->chosen[piece->first_row + piece->prompt_rows + i];
        KILN_ASSERT(event.token >= 0 && event.token < g->decoder->vocabulary);
        finish = event.finish = kiln_request_append(request, event.token);
        kiln_report_token(g, request, event);
        g->status.generated_tokens++;
        if (finish || i == piece->drafts || event.token != piece->draft[i]) break;
    }
    int32_t length = piece->first + piece->count - piece->drafts + accepted;
    if (piece->drafts) {
        request->computed = length;
        request->drafted = (int32_t)kiln_min(request->drafted, length);
        g->status.drafted_tokens += piece->drafts;
        g->status.accepted_tokens += accepted;
    }
    kiln_share_pages(g, request, length);
    if (finish) kiln_retire_request(g, request);
}

void kiln_collect_step(kiln_generator *g, kiln_batch *batch) {
    kiln_decoder_await(g->decoder, &batch->feed);
    for (kiln_piece *piece = batch->pieces; piece < batch->pieces + batch->count; piece++) {
        kiln_request *request = piece->request;
        if (!request->is_over) collect_piece(g, &batch->feed, piece);
        piece->request = NULL;
        request->awaited_row = -1;
        if (!--request->steps_under_way && request->is_over) kiln_arena_destroy(request->arena);
    }
    batch->count = 0;
}
