/* Continues a prompt of token ids with a language model's plan, linking only libkiln.
 *
 *     kiln build HuggingFaceTB/SmolLM2-135M-Instruct -o smollm.plan
 *     generate smollm.plan 16 504 3575 282 4649 314
 */
#include <kiln/kiln.h>
#include <stdio.h>
#include <stdlib.h>

static kiln_error error;

static void check(kiln_status status) {
    if (status == KILN_OK) return;
    fprintf(stderr, "%s\n", error.message);
    exit(1);
}

int main(int argc, char **argv) {
    if (argc < 4) {
        fputs("usage: generate PLAN MAX_TOKENS TOKEN...\n", stderr);
        return 2;
    }
    kiln_engine *engine;
    kiln_generator *generator;
    kiln_generator_options options = {sizeof options, .max_sequences = 1};
    check(kiln_engine_load(argv[1], NULL, &engine, &error));
    check(kiln_generator_create(engine, &options, &generator, &error));

    size_t length = (size_t)argc - 3;
    int32_t *prompt = calloc(length, sizeof *prompt);
    if (!prompt) return 1;
    for (size_t i = 0; i < length; i++) prompt[i] = (int32_t)strtol(argv[3 + i], NULL, 10);
    kiln_sampling sampling = {sizeof sampling, .max_tokens = (int32_t)strtol(argv[2], NULL, 10)};
    uint64_t request;
    check(kiln_generator_submit(generator, prompt, length, &sampling, &request, &error));
    free(prompt);

    for (kiln_finish finish = KILN_UNFINISHED; finish == KILN_UNFINISHED;) {
        const kiln_token_event *events;
        size_t count;
        check(kiln_generator_step(generator, &events, &count, &error));
        for (size_t i = 0; i < count; i++) {
            finish = events[i].finish;
            printf("%d%c", events[i].token, finish == KILN_UNFINISHED ? ' ' : '\n');
        }
        fflush(stdout);
    }
    kiln_generator_release(generator);
    kiln_engine_release(engine);
    return 0;
}
