/* The work of one step, and how it becomes a decoder's inputs. */
#pragma once

#include "generate/request.h"

enum { KILN_MOST_DRAFTS = 16 };

/* A run of one request's positions. Its last `drafts` hold guesses. */
typedef struct {
    kiln_request *request;
    int32_t first, count;
    int32_t prompt_rows; /* its last so many positions within the prompt are scored */
    int32_t answer_rows; /* its last so many choose a token */
    int32_t drafts, draft[KILN_MOST_DRAFTS];
    int32_t first_row, first_scored; /* in the feed */
} kiln_piece;

typedef struct {
    kiln_piece *pieces;
    int32_t count;
    bool is_plain; /* every row takes the likeliest token, whatever its request says */
    kiln_feed feed;
} kiln_batch;

void kiln_batch_launch(kiln_batch *batch, kiln_decoder *decoder);

/* The first position whose successor in the prompt the piece scores. */
int32_t kiln_first_scored_position(const kiln_piece *piece);
