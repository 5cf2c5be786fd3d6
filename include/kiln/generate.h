/* Generating tokens with a language model's plan, for many requests at once. It speaks token ids;
 * text is the caller's business. A generator belongs to one thread at a time.
 *
 * The plan's metadata has "llm.tokenizer" (a tokenizer.json, if the checkpoint had one), "llm.chat"
 * (JSON), and "llm.vocabulary", "llm.context" and "llm.stop_tokens" (numbers). */
#ifndef KILN_GENERATE_H
#define KILN_GENERATE_H

#include "kiln/engine.h"

typedef struct kiln_generator kiln_generator;

/* In this struct and the next, set `struct_size`; any other member that is 0 has its default. */
typedef struct {
    size_t struct_size;
    int32_t max_sequences;     /* in one step: 256 on a GPU, 32 on the CPU */
    int32_t max_step_tokens;   /* longer prompts go in pieces: 2048 on a GPU, 256 on the CPU */
    int32_t max_length;        /* of a prompt and its answer: the plan's context */
    int32_t pages;             /* in the cache: as many as `memory_fraction` allows */
    float memory_fraction;     /* of the device's free memory: 0.9 on a GPU, 0.25 on the CPU */
    int32_t no_prefix_sharing; /* stops requests from reusing the pages of earlier ones */
    int32_t run_ahead;         /* prepares a step during the last: 1 yes, -1 no; 0 on a GPU only */
    int32_t draft_tokens;      /* guessed and checked in each step, up to 16 */
    kiln_engine *draft;        /* the model that guesses; if NULL, the request's own n-grams do */
} kiln_generator_options;

/* Clears, in `mask`, the bit of each token that may not follow the `count` generated so far. Token
 * t is bit t % 8 of byte t / 8. Returning non-zero, or allowing nothing, cancels the request. It is
 * called inside kiln_generator_step, and must not call the generator. */
typedef int32_t kiln_allow_fn(void *user, const int32_t *tokens, size_t count, uint8_t *mask);

typedef struct {
    size_t struct_size;
    int32_t max_tokens; /* by default, until the context is full */
    int32_t min_tokens; /* before which no stop token is chosen */
    float temperature;  /* 0 takes the likeliest token */
    int32_t top_k;
    float top_p, min_p;
    float repetition_penalty;                  /* on tokens of the prompt or the answer */
    float presence_penalty, frequency_penalty; /* on tokens of the answer */
    uint64_t seed;
    int32_t ignore_eos; /* the plan's own stop tokens do not stop it */
    size_t stop_count;
    const int32_t *stop_tokens;
    size_t bias_count;
    const int32_t *bias_tokens;
    const float *biases;     /* added to those tokens' logits */
    int32_t logprobs;        /* reports the model's own, from before any of the above */
    int32_t prompt_logprobs; /* the same for each token of the prompt after its first */
    int32_t alternatives;    /* so many of the likeliest tokens come with each of those */
    kiln_allow_fn *allow;
    void *user;
} kiln_sampling;

typedef int32_t kiln_finish;
enum {
    KILN_UNFINISHED = 0,
    KILN_FINISHED_STOP = 1,     /* the token is a stop token */
    KILN_FINISHED_LENGTH = 2,   /* max_tokens, or the end of the context */
    KILN_FINISHED_CANCELLED = 3 /* by its `allow`; the token is -1 */
};

typedef struct {
    uint64_t request;
    int32_t token;
    kiln_finish finish;
    int32_t is_prompt;
    float logprob;        /* NaN unless it was asked for */
    int32_t alternatives; /* in each of the next two, the likeliest first */
    int32_t cached;       /* tokens of the prompt that earlier requests had computed */
    const int32_t *alternative_tokens;
    const float *alternative_logprobs;
} kiln_token_event;

typedef struct {
    int64_t vocabulary, max_length, page_tokens, pages;
    int64_t free_pages; /* held by no request, though they may keep a prefix */
    int64_t running, waiting;
    /* Totals. */
    int64_t steps, prompt_tokens, cached_tokens, generated_tokens, preemptions;
    int64_t drafted_tokens, accepted_tokens;
} kiln_generator_status;

/* The engine is a plan that `kiln build CHECKPOINT` made. `options` may be NULL. If the cache
 * cannot hold one sequence of the default `max_length`, that is lowered to what it holds. */
KILN_API kiln_status kiln_generator_create(kiln_engine *engine,
                                           const kiln_generator_options *options,
                                           kiln_generator **generator, kiln_error *error);
KILN_API void kiln_generator_release(kiln_generator *generator);

/* Queues a request, which it copies, and gives its number. NULL `sampling` is greedy. */
KILN_API kiln_status kiln_generator_submit(kiln_generator *generator, const int32_t *prompt,
                                           size_t count, const kiln_sampling *sampling,
                                           uint64_t *request, kiln_error *error);

/* Frees a request's pages; it has no more events. One that has finished is left alone. */
KILN_API void kiln_generator_cancel(kiln_generator *generator, uint64_t request);

/* Advances the requests, and gives the tokens that are ready, which may be none. They last until
 * the next step. A failure drops every request, after which the generator takes new ones. */
KILN_API kiln_status kiln_generator_step(kiln_generator *generator, const kiln_token_event **events,
                                         size_t *count, kiln_error *error);

/* It lasts as long as the generator. Step while any request is running or waiting. */
KILN_API const kiln_generator_status *kiln_generator_query(kiln_generator *generator);

#endif
