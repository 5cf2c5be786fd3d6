/* One request: its tokens, its pages, and how it samples. */
#pragma once

#include "generate/decoder.h"
#include "generate/pages.h"
#include "kiln/generate.h"

/* A token's logit is divided by `penalty`, or multiplied if it is negative, and then shifted. */
typedef struct {
    int32_t token;
    float penalty, bias;
    int32_t uses; /* in the answer */
    bool stops;
} kiln_logit_edit;

typedef struct {
    kiln_arena *arena;
    uint64_t id;
    kiln_sampling sampling; /* with its defaults filled in, and without its lists */
    KILN_LIST(int32_t) tokens, pages, stop_tokens;
    int32_t prompt_length;
    int32_t end; /* the length at which it stops */
    KILN_LIST(kiln_logit_edit) edits;
    kiln_map edit_of; /* token -> its place in `edits` */
    uint8_t *mask;

    int32_t computed; /* positions that the cache has, or that a step under way will give it */
    int32_t drafted;  /* the same in the draft model's cache */
    int32_t scored;   /* positions whose successor in the prompt has been asked about */
    int32_t cached;   /* -1 until it first runs */
    int32_t published;
    kiln_prefix prefix;  /* of its `published` pages */
    int32_t awaited_row; /* where a step under way chooses its next token; -1 if none does */
    int32_t steps_under_way;
    bool is_over;
} kiln_request;

/* Checks everything that the caller gave. */
kiln_request *kiln_request_create(kiln_arena *parent, const kiln_decoder *decoder,
                                  int32_t max_length, const int32_t *prompt, size_t count,
                                  const kiln_sampling *sampling);

kiln_finish kiln_request_append(kiln_request *request, int32_t token);

/* Whether the host must know a token before the next can be chosen. */
bool kiln_request_looks_back(const kiln_request *request);

/* Fills `mask`. False if the request is to be cancelled. */
bool kiln_request_ask_mask(kiln_request *request, int32_t vocabulary);

/* Copies a struct that begins with its size over zeros. `given` may be NULL. */
void kiln_read_sized(void *to, size_t size, const void *given, const char *type);
