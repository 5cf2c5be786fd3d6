/* A generator: requests in order of arrival, the cache's pages, and the steps under way. */
#pragma once

#include "generate/batch.h"

struct kiln_generator {
    kiln_arena *arena;
    kiln_generator_options options; /* with the defaults filled in */
    int32_t max_rows;
    kiln_decoder *decoder, *draft;
    kiln_page_pool pool;

    /* The first `running` hold pages. The last of those is the first to be pre-empted. */
    KILN_LIST(kiln_request *) requests;
    size_t running;
    uint64_t last_id;

    kiln_batch batches[2], draft_batch;
    kiln_batch *under_way; /* launched but not collected; NULL if none is */
    kiln_arena *event_arena;
    KILN_LIST(kiln_token_event) events;
    kiln_generator_status status;
};

/* schedule.c: chooses the next step's pieces, and gives them pages. */
void kiln_schedule_step(kiln_generator *g, kiln_batch *batch);
/* Offers the full pages among its first `length` positions to later requests. */
void kiln_share_pages(kiln_generator *g, kiln_request *request, int32_t length);
/* Takes it off the list. It is destroyed once no step is under way for it. */
void kiln_retire_request(kiln_generator *g, kiln_request *request);

/* speculate.c. The first gives how many tokens it guessed; the second fills the pieces' drafts. */
int32_t kiln_guess_from_ngrams(const kiln_request *request, int32_t most, int32_t *draft);
void kiln_guess_with_draft_model(kiln_generator *g, kiln_batch *batch);

/* collect.c: waits for a step, and turns its outputs into events. */
void kiln_collect_step(kiln_generator *g, kiln_batch *batch);
void kiln_report_token(kiln_generator *g, const kiln_request *request, kiln_token_event event);
