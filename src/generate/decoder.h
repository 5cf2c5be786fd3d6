/* A language model's plan, with its cache: one run is one step. python/tensorkiln/llm/_sampler.py
 * says what each port means. A step's inputs go up in one copy and its outputs come down in one,
 * from addresses that depend only on its sizes, so that its CUDA graph is replayed unchanged. */
#pragma once

#include "runtime/context.h"

typedef enum {
    KILN_STEP_ONE,
    KILN_STEP_TOKENS,
    KILN_STEP_SEQUENCES,
    KILN_STEP_TABLE, /* pages of the longest sequence */
    KILN_STEP_ROWS,  /* tokens whose logits are wanted */
    KILN_STEP_DRAWN, /* rows that do not simply take the likeliest token */
    KILN_STEP_EDITS,
    KILN_STEP_MASKS,
    KILN_STEP_MASK_BYTES,
    KILN_STEP_CUT, /* drawn rows with a top-k or top-p */
    KILN_STEP_RANKS,
    KILN_STEP_SCORED, /* rows whose log-probabilities are wanted */
    KILN_STEP_ALTERNATIVES,
    KILN_STEP_TWO,
    KILN_STEP_SIZES
} kiln_step_size;

/* A name, an element, and two sizes. */
#define KILN_DECODER_INPUTS(X)                                                                     \
    X(tokens, int32_t, TOKENS, ONE)                                                                \
    X(positions, int32_t, TOKENS, ONE)                                                             \
    X(ends, int32_t, SEQUENCES, ONE)                                                               \
    X(lengths, int32_t, SEQUENCES, ONE)                                                            \
    X(pages, int32_t, SEQUENCES, TABLE)                                                            \
    X(rows, int32_t, ROWS, ONE)                                                                    \
    X(choices, int32_t, ROWS, ONE)                                                                 \
    X(drawn, int32_t, DRAWN, ONE)                                                                  \
    X(coldness, float, DRAWN, ONE)                                                                 \
    X(min_p, float, DRAWN, ONE)                                                                    \
    X(uniforms, float, DRAWN, TWO)                                                                 \
    X(edit_tokens, int32_t, DRAWN, EDITS)                                                          \
    X(edit_penalties, float, DRAWN, EDITS)                                                         \
    X(edit_shifts, float, DRAWN, EDITS)                                                            \
    X(mask_of, int32_t, DRAWN, ONE)                                                                \
    X(masks, uint8_t, MASKS, MASK_BYTES)                                                           \
    X(cut_of, int32_t, DRAWN, ONE)                                                                 \
    X(cut, int32_t, CUT, ONE)                                                                      \
    X(top_k, int32_t, CUT, ONE)                                                                    \
    X(top_p, float, CUT, ONE)                                                                      \
    X(ranks, uint8_t, RANKS, ONE)                                                                  \
    X(scored, int32_t, SCORED, ONE)                                                                \
    X(targets, int32_t, SCORED, ONE)                                                               \
    X(alternatives, uint8_t, ALTERNATIVES, ONE)
#define KILN_DECODER_OUTPUTS(X)                                                                    \
    X(chosen, int32_t, ROWS, ONE)                                                                  \
    X(logprobs, float, SCORED, ONE)                                                                \
    X(top_tokens, int32_t, SCORED, ALTERNATIVES)                                                   \
    X(top_logprobs, float, SCORED, ALTERNATIVES)

typedef struct {
    kiln_arena *arena;
    char *data;
    size_t capacity;
} kiln_step_memory;

/* One step's ports, in the host's memory. */
typedef struct {
    int64_t size[KILN_STEP_SIZES];
#define KILN_MEMBER(name, type, rows, columns) __typeof__(type) *name;
    KILN_DECODER_INPUTS(KILN_MEMBER)
    KILN_DECODER_OUTPUTS(KILN_MEMBER)
#undef KILN_MEMBER
    kiln_step_memory memory;
    size_t input_bytes, bytes;
    void *done; /* an event */
} kiln_feed;

typedef struct {
    kiln_arena *arena;
    kiln_engine *engine;
    kiln_context *context;
    kiln_device *device;
    int32_t vocabulary, max_length, page_tokens;
    int32_t most_tokens, most_sequences, most_rows; /* in a step */
    size_t page_bytes;                              /* over all layers */
    KILN_LIST(int32_t) stop_tokens;
    kiln_step_memory ports;
    void *previous; /* the last step's chosen tokens */
} kiln_decoder;

/* Raises unless the engine is a language model. The device must be entered for all of these. */
kiln_decoder *kiln_decoder_open(kiln_arena *arena, kiln_engine *engine);

/* The most memory that a step within these limits takes beside the cache. */
size_t kiln_decoder_working_bytes(kiln_decoder *decoder, int32_t tokens, int32_t sequences,
                                  int32_t rows);
void kiln_decoder_make_cache(kiln_decoder *decoder, int32_t pages);

/* Rounds `feed->size` up to the few sizes that a GPU keeps graphs for, and gives zeroed inputs. */
void kiln_feed_begin(kiln_decoder *decoder, kiln_feed *feed);
void kiln_decoder_launch(kiln_decoder *decoder, kiln_feed *feed);
/* After it, the feed has its outputs. */
void kiln_decoder_await(kiln_decoder *decoder, kiln_feed *feed);
