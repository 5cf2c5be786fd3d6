/* Guesses at a request's next tokens. The model checks them all in one step, and a guess stands
 * only if it is the very token that the model chooses there, so guessing changes no answer. */
#include "base/numbers.h"
#include "generate/generator.h"

enum { SHORTEST_NGRAM = 2, LONGEST_NGRAM = 4 };

/* What followed the latest of the longest earlier matches of its last tokens. */
int32_t kiln_guess_from_ngrams(const kiln_request *request, int32_t most, int32_t *draft) {
    const int32_t *tokens = request->tokens.items;
    int32_t count = (int32_t)request->tokens.count, longest = SHORTEST_NGRAM - 1, source = 0;
    for (int32_t end = count - 1; end > 0 && longest < LONGEST_NGRAM; end--) {
        int32_t length = 0;
        while (length < kiln_min(end, LONGEST_NGRAM) &&
               tokens[end - 1 - length] == tokens[count - 1 - length])
            length++;
        if (length <= longest) continue;
        longest = length;
        source = end;
    }
    if (!source) return 0;
    for (int32_t i = 0; i < most; i++) draft[i] = tokens[source + i % (count - source)];
    return most;
}

/* The first turn brings the draft model's cache up to date; each later one feeds it a guess. */
void kiln_guess_with_draft_model(kiln_generator *g, kiln_batch *batch) {
    kiln_batch *turn = &g->draft_batch;
    for (int32_t guessed = 0;; guessed++) {
        turn->count = 0;
        for (kiln_piece *piece = batch->pieces; piece < batch->pieces + batch->count; piece++) {
            if (guessed && guessed >= piece->drafts) continue;
            kiln_piece *part = &turn->pieces[turn->count++];
            int32_t end = piece->first + piece->count - piece->drafts + guessed;
            *part = *piece;
            part->first = piece->request->drafted;
            part->count = end - part->first;
            part->prompt_rows = 0;
            part->answer_rows = piece->drafts > 0;
            piece->request->drafted = end;
        }
        if (!turn->count) return;
        kiln_batch_launch(turn, g->draft);
        kiln_decoder_await(g->draft, &turn->feed);
        const int32_t *chosen = turn->feed.chosen;
        for (kiln_piece *piece = batch->pieces; piece < batch->pieces + batch->count; piece++)
            if (guessed < piece->drafts)
                piece->draft[guessed] = (int32_t)kiln_min(*chosen++, g->decoder->vocabulary - 1);
    }
}
