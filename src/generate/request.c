#include "generate/request.h"

#include "base/numbers.h"

void kiln_read_sized(void *to, size_t size, const void *given, const char *type) {
    memset(to, 0, size);
    if (!given) return;
    size_t given_size = *(const size_t *)given;
    if (given_size < sizeof(size_t) || given_size > size)
        kiln_raise(KILN_ERROR_ARGUMENT, "set struct_size to sizeof(%s)", type);
    memcpy(to, given, given_size);
}

static void check_range(const char *name, double value, double least, double most) {
    if (!(value >= least && value <= most))
        kiln_raise(KILN_ERROR_ARGUMENT, "%s must be from %.10g to %.10g, not %g", name, least, most,
                   value);
}

static void check_tokens(const char *name, const int32_t *tokens, size_t count,
                         int32_t vocabulary) {
    if (count && !tokens) kiln_raise(KILN_ERROR_ARGUMENT, "%s is NULL", name);
    for (size_t i = 0; i < count; i++)
        if (tokens[i] < 0 || tokens[i] >= vocabulary)
            kiln_raise(KILN_ERROR_ARGUMENT, "%s has the token %d, but the model's are 0 to %d",
                       name, tokens[i], vocabulary - 1);
}

static void check_sampling(const kiln_sampling *s, int32_t vocabulary) {
    check_range("max_tokens", s->max_tokens, 0, INT32_MAX);
    check_range("min_tokens", s->min_tokens, 0, s->max_tokens ? s->max_tokens : INT32_MAX);
    check_range("temperature", s->temperature, 0, 1e6);
    check_range("top_k", s->top_k, 0, INT32_MAX);
    check_range("top_p", s->top_p, 0, 1);
    check_range("min_p", s->min_p, 0, 1);
    if (s->repetition_penalty != 0)
        check_range("repetition_penalty", s->repetition_penalty, 1e-3, 1e3);
    check_range("presence_penalty", s->presence_penalty, -2, 2);
    check_range("frequency_penalty", s->frequency_penalty, -2, 2);
    check_range("the number of log-probabilities", s->alternatives, 0, vocabulary);
    check_tokens("the list of stop tokens", s->stop_tokens, s->stop_count, vocabulary);
    check_tokens("logit_bias", s->bias_tokens, s->bias_count, vocabulary);
    if (s->bias_count && !s->biases) kiln_raise(KILN_ERROR_ARGUMENT, "biases is NULL");
    for (size_t i = 0; i < s->bias_count; i++) check_range("logit_bias", s->biases[i], -100, 100);
}

static kiln_logit_edit *edit_for(kiln_request *request, int32_t token) {
    size_t **place = (size_t **)kiln_map_slot(&request->edit_of, &token, sizeof token);
    if (!*place) {
        *place = kiln_copy(request->arena, &request->edits.count, 1, sizeof(size_t));
        KILN_PUSH(request->arena, &request->edits, (kiln_logit_edit){token, 1});
    }
    return &request->edits.items[**place];
}

static bool has_penalties(const kiln_sampling *s) {
    return s->repetition_penalty != 1 || s->presence_penalty != 0 || s->frequency_penalty != 0;
}

static void take_lists(kiln_request *request, const kiln_decoder *decoder) {
    kiln_sampling *s = &request->sampling;
    for (size_t i = 0; i < s->stop_count; i++)
        KILN_PUSH(request->arena, &request->stop_tokens, s->stop_tokens[i]);
    if (!s->ignore_eos)
        KILN_EACH (token, &decoder->stop_tokens)
            KILN_PUSH(request->arena, &request->stop_tokens, *token);
    if (s->min_tokens)
        KILN_EACH (token, &request->stop_tokens) edit_for(request, *token)->stops = true;
    for (size_t i = 0; i < s->bias_count; i++)
        edit_for(request, s->bias_tokens[i])->bias += s->biases[i];
    if (s->repetition_penalty != 1)
        KILN_EACH (token, &request->tokens)
            edit_for(request, *token)->penalty = s->repetition_penalty;
    s->stop_tokens = s->bias_tokens = NULL;
    s->biases = NULL;
}

kiln_request *kiln_request_create(kiln_arena *parent, const kiln_decoder *decoder,
                                  int32_t max_length, const int32_t *prompt, size_t count,
                                  const kiln_sampling *sampling) {
    kiln_sampling s;
    kiln_read_sized(&s, sizeof s, sampling, "kiln_sampling");
    check_sampling(&s, decoder->vocabulary);
    if (!count) kiln_raise(KILN_ERROR_ARGUMENT, "the prompt is empty");
    if (count >= (size_t)max_length)
        kiln_raise(KILN_ERROR_ARGUMENT,
                   "the prompt has %zu tokens, but the context holds %d with the answer", count,
                   max_length);
    check_tokens("the prompt", prompt, count, decoder->vocabulary);
    if (s.repetition_penalty == 0) s.repetition_penalty = 1;
    if (s.top_p == 0) s.top_p = 1;
    if (s.top_k >= decoder->vocabulary) s.top_k = 0;
    if (s.temperature < 1e-5F) s.temperature = 0;

    kiln_arena *arena = kiln_arena_create(parent);
    kiln_request *request = KILN_NEW(arena, kiln_request, 1);
    *request = (kiln_request){
        arena,        .sampling = s,    .prompt_length = (int32_t)count, .edit_of.arena = arena,
        .cached = -1, .awaited_row = -1};
    request->end =
        s.max_tokens ? (int32_t)kiln_min(max_length, (int64_t)count + s.max_tokens) : max_length;
    request->scored = s.prompt_logprobs ? 0 : request->prompt_length - 1;
    for (size_t i = 0; i < count; i++) KILN_PUSH(arena, &request->tokens, prompt[i]);
    if (s.allow)
        request->mask = KILN_NEW(arena, uint8_t, (size_t)kiln_ceil_div(decoder->vocabulary, 8));
    take_lists(request, decoder);
    return request;
}

kiln_finish kiln_request_append(kiln_request *request, int32_t token) {
    KILN_PUSH(request->arena, &request->tokens, token);
    if (has_penalties(&request->sampling)) {
        kiln_logit_edit *edit = edit_for(request, token);
        edit->penalty = request->sampling.repetition_penalty;
        edit->uses++;
    }
    KILN_EACH (stop, &request->stop_tokens)
        if (*stop == token) return KILN_FINISHED_STOP;
    return request->tokens.count == (size_t)request->end ? KILN_FINISHED_LENGTH : KILN_UNFINISHED;
}

bool kiln_request_looks_back(const kiln_request *request) {
    return request->sampling.allow || has_penalties(&request->sampling);
}

bool kiln_request_ask_mask(kiln_request *request, int32_t vocabulary) {
    size_t bytes = (size_t)kiln_ceil_div(vocabulary, 8), prompt = (size_t)request->prompt_length;
    memset(request->mask, 0xFF, bytes);
    if (request->sampling.allow(request->sampling.user, request->tokens.items + prompt,
                                request->tokens.count - prompt, request->mask))
        return false;
    request->mask[bytes - 1] &= 0xFF >> (bytes * 8 - (size_t)vocabulary);
    /* Where only a stop token is allowed, that outranks min_tokens. */
    int64_t allowed = 0, stopping = 0;
    for (size_t i = 0; i < bytes; i++) allowed += __builtin_popcount(request->mask[i]);
    KILN_EACH (edit, &request->edits)
        stopping += edit->stops && request->mask[edit->token / 8] >> edit->token % 8 & 1;
    if (allowed == stopping) request->sampling.min_tokens = 0;
    return allowed > 0;
}
