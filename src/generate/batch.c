#include "generate/batch.h"

#include "base/numbers.h"

#include <math.h>

static bool is_drawn(const kiln_batch *batch, const kiln_request *request) {
    return !batch->is_plain &&
           (request->sampling.temperature > 0 || request->edits.count || request->mask);
}

static bool is_cut(const kiln_sampling *s) {
    return s->temperature > 0 && (s->top_k || s->top_p < 1);
}

static bool is_scored(const kiln_batch *batch, const kiln_request *request) {
    return !batch->is_plain && request->sampling.logprobs;
}

static void raise_to(int64_t *size, int64_t least) { *size = kiln_max(*size, least); }

static void measure(kiln_batch *batch, const kiln_decoder *decoder) {
    int64_t *size = memset(batch->feed.size, 0, sizeof batch->feed.size);
    size[KILN_STEP_SEQUENCES] = batch->count;
    size[KILN_STEP_MASKS] = 1; /* which allows everything */
    for (const kiln_piece *piece = batch->pieces; piece < batch->pieces + batch->count; piece++) {
        const kiln_request *request = piece->request;
        const kiln_sampling *s = &request->sampling;
        size[KILN_STEP_TOKENS] += piece->count;
        raise_to(&size[KILN_STEP_TABLE],
                 kiln_ceil_div(piece->first + piece->count, decoder->page_tokens));
        size[KILN_STEP_ROWS] += piece->prompt_rows + piece->answer_rows;
        int32_t scored = piece->prompt_rows + (is_scored(batch, request) ? piece->answer_rows : 0);
        size[KILN_STEP_SCORED] += scored;
        if (scored) raise_to(&size[KILN_STEP_ALTERNATIVES], s->alternatives);
        if (!piece->answer_rows || !is_drawn(batch, request)) continue;
        size[KILN_STEP_DRAWN] += piece->answer_rows;
        size[KILN_STEP_MASKS] += request->mask != NULL;
        raise_to(&size[KILN_STEP_EDITS], (int64_t)request->edits.count);
        if (!is_cut(s)) continue;
        size[KILN_STEP_CUT] += piece->answer_rows;
        raise_to(&size[KILN_STEP_RANKS], s->top_k ? s->top_k : decoder->vocabulary);
    }
}

/* How much of a feed has been filled. */
typedef struct {
    kiln_feed *feed;
    int32_t tokens, rows, drawn, masks, cut, scored;
} filling;

/* A draw depends only on the seed and the position, so neither batching, pre-emption nor
 * speculation changes it. */
static float uniform(uint64_t seed, int32_t position, int32_t which) {
    uint64_t x = kiln_hash((int32_t[]){position, which}, 2 * sizeof(int32_t), seed);
    return (float)(x >> 40) * 0x1p-24F;
}

static void fill_edits(kiln_feed *feed, int32_t drawn, const kiln_request *request,
                       int32_t position) {
    static const kiln_logit_edit none = {0, 1};
    const kiln_sampling *s = &request->sampling;
    bool is_too_soon = position + 1 - request->prompt_length < s->min_tokens;
    int64_t width = feed->size[KILN_STEP_EDITS], count = (int64_t)request->edits.count;
    for (int64_t i = 0; i < width; i++) {
        /* Padding repeats an edit, which writes the same value again. */
        const kiln_logit_edit *edit = count ? &request->edits.items[i % count] : &none;
        float shift = edit->bias - s->frequency_penalty * (float)edit->uses -
                      (edit->uses ? s->presence_penalty : 0);
        feed->edit_tokens[drawn * width + i] = edit->token;
        feed->edit_penalties[drawn * width + i] = edit->penalty;
        feed->edit_shifts[drawn * width + i] = edit->stops && is_too_soon ? -INFINITY : shift;
    }
}

static void add_draw(filling *f, int32_t row, const kiln_request *request, int32_t position) {
    kiln_feed *feed = f->feed;
    const kiln_sampling *s = &request->sampling;
    int32_t drawn = f->drawn++;
    feed->choices[row] = (int32_t)feed->size[KILN_STEP_ROWS] + drawn;
    feed->drawn[drawn] = row;
    bool is_greedy = s->temperature == 0;
    feed->coldness[drawn] = is_greedy ? 1 : 1 / s->temperature;
    feed->min_p[drawn] = is_greedy ? 1 : s->min_p;
    for (int32_t which = 0; which < 2 && !is_greedy; which++)
        feed->uniforms[2 * drawn + which] = uniform(s->seed, position, which);
    fill_edits(feed, drawn, request, position);
    if (request->mask) {
        size_t bytes = (size_t)feed->size[KILN_STEP_MASK_BYTES];
        feed->mask_of[drawn] = ++f->masks;
        memcpy(feed->masks + (size_t)f->masks * bytes, request->mask, bytes);
    }
    if (!is_cut(s)) return;
    feed->cut[f->cut] = drawn;
    feed->top_k[f->cut] = s->top_k ? s->top_k : INT32_MAX;
    feed->top_p[f->cut] = s->top_p < 1 ? s->top_p : 2; /* clear of a sum's rounding */
    feed->cut_of[drawn] = ++f->cut;
}

static int32_t add_row(filling *f, const kiln_piece *piece, int32_t position) {
    f->feed->rows[f->rows] = f->tokens + position - piece->first;
    f->feed->choices[f->rows] = f->rows;
    return f->rows++;
}

static void add_score(filling *f, int32_t row, int32_t target) {
    f->feed->scored[f->scored] = row;
    f->feed->targets[f->scored++] = target;
}

int32_t kiln_first_scored_position(const kiln_piece *piece) {
    return (int32_t)kiln_min(piece->first + piece->count, piece->request->prompt_length - 1) -
           piece->prompt_rows;
}

static void add_rows(filling *f, const kiln_batch *batch, kiln_piece *piece) {
    const kiln_request *request = piece->request;
    piece->first_row = f->rows;
    piece->first_scored = f->scored;
    for (int32_t i = 0, first = kiln_first_scored_position(piece); i < piece->prompt_rows; i++)
        add_score(f, add_row(f, piece, first + i), request->tokens.items[first + i + 1]);
    int32_t end = piece->first + piece->count;
    for (int32_t position = end - piece->answer_rows; position < end; position++) {
        int32_t row = add_row(f, piece, position);
        if (is_drawn(batch, request)) add_draw(f, row, request, position);
        if (is_scored(batch, request)) add_score(f, row, -1);
    }
}

/* A negative number stands for what the step before chooses in a row. */
static int32_t token_at(const kiln_piece *piece, int32_t position) {
    const kiln_request *request = piece->request;
    int32_t known = (int32_t)request->tokens.count;
    if (position < known) return request->tokens.items[position];
    return piece->drafts ? piece->draft[position - known] : -1 - request->awaited_row;
}

void kiln_batch_launch(kiln_batch *batch, kiln_decoder *decoder) {
    kiln_feed *feed = &batch->feed;
    measure(batch, decoder);
    kiln_feed_begin(decoder, feed);
    memset(feed->masks, 0xFF, (size_t)feed->size[KILN_STEP_MASK_BYTES]);
    filling f = {feed};
    for (int32_t b = 0; b < batch->count; b++) {
        kiln_piece *piece = &batch->pieces[b];
        add_rows(&f, batch, piece);
        int32_t end = piece->first + piece->count;
        for (int32_t position = piece->first; position < end; position++) {
            /* A draft model's vocabulary may be padded less than its target's. */
            feed->tokens[f.tokens] =
                (int32_t)kiln_min(token_at(piece, position), decoder->vocabulary - 1);
            feed->positions[f.tokens++] = position;
        }
        feed->ends[b] = f.tokens;
        feed->lengths[b] = end;
        memcpy(feed->pages + b * feed->size[KILN_STEP_TABLE], piece->request->pages.items,
               (size_t)kiln_ceil_div(end, decoder->page_tokens) * sizeof(int32_t));
    }
    for (int64_t b = batch->count; b < feed->size[KILN_STEP_SEQUENCES]; b++)
        feed->ends[b] = f.tokens;
    for (int32_t drawn = f.drawn; drawn < feed->size[KILN_STEP_DRAWN]; drawn++)
        fill_edits(feed, drawn, &(kiln_request){0}, 0);
    kiln_decoder_launch(decoder, feed);
}
