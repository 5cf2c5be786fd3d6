/* Tactics as text, and the choice among them by size. */
#include "builder/summary.h"
#include "builder/tuner.h"
#include "expect.h"
#include "graph/build.h"

static const kiln_backend *const backends[] = {&kiln_cpu_backend, &kiln_cuda_backend};

static uint64_t state;

static int between(int least, int most) {
    state = state * 6364136223846793005u + 1442695040888963407u;
    return least + (int)((state >> 33) % (uint64_t)(most - least + 1));
}

static void every_form_reads_its_own_text(void) {
    for (size_t b = 0; b < KILN_COUNT(backends); b++)
        for (size_t f = 0; backends[b]->form(f); f++)
            for (int turn = 0; turn < 200; turn++) {
                kiln_tactic tactic = {backends[b]->form(f)}, read;
                const kiln_setting *settings = tactic.form->settings;
                for (int i = 0; i < KILN_MOST_SETTINGS && settings[i].label; i++)
                    tactic.values[i] = between(settings[i].least, settings[i].most);
                EXPECT(kiln_backend_parse(backends[b], kiln_tactic_text(kiln_scratch(), tactic),
                                          &read));
                EXPECT(kiln_tactic_equal(tactic, read));
            }
}

static bool is_known(const kiln_backend *backend, const char *text) {
    kiln_tactic tactic;
    return kiln_backend_parse(backend, text, &tactic) &&
           !strcmp(kiln_tactic_text(kiln_scratch(), tactic), text);
}

static void the_first_release_is_understood(void) {
    static const char *const cpu[] = {
        "plain",        "tiles-3",     "tiles-2-staged", "tiles-1-swapped", "thin-rows",
        "thin-columns", "winograd-4",  "nest",           "depthwise",       "pool",
        "rows",         "attention",   "cells",          "scatter",         "arg-reduce",
        "top-k",        "running-sum", "reference"};
    static const char *const cuda[] = {
        "plain",
        "wgmma 128x256 g2 t1 b1 k1 patch paired",
        "wgmma 64x32 g1 t2 b2 k1 line resident",
        "mma 64x64x128 w2x2",
        "mma 16x16x128 w1x1x8",
        "gemv 1x32",
        "stem 8x32 w4 m2",
        "depthwise 2x7x4",
        "batched 128x192 b2",
        "attention w4 m2 k208",
        "attention wgmma w8 k128 overlap staged",
        "image_norm parts=33",
        "loops row_axes=0 row_lanes=1 lanes=8 spaced=0 block=128",
        "pool lanes=8 strip=1",
        "recurrent cluster=2 rows=4",
        "recurrent mma cluster=16 rows=1 split=4",
        "scan block",
        "rows lanes=8 across=0 side=1 team=96 held=1 cluster=1 parts=1 block=96"};
    for (size_t i = 0; i < KILN_COUNT(cpu); i++) EXPECT(is_known(&kiln_cpu_backend, cpu[i]));
    for (size_t i = 0; i < KILN_COUNT(cuda); i++) EXPECT(is_known(&kiln_cuda_backend, cuda[i]));
}

static void other_text_is_refused(void) {
    static const char *const texts[] = {"",
                                        "plain ",
                                        "gemv",
                                        "gemv 1x",
                                        "gemv 1x-4",
                                        "gemv 0x4",
                                        "gemv 1x32 */",
                                        "gemv 1x99999999999999999999",
                                        "mma 64x64x128 w2x2x",
                                        "tiles-3",
                                        "wgmma 64x32 g1 t1 b1 k1 paired patch"};
    kiln_tactic tactic;
    for (size_t i = 0; i < KILN_COUNT(texts); i++)
        EXPECT(!kiln_backend_parse(&kiln_cuda_backend, texts[i], &tactic));
}

/* Queries by keys, each open. */
static kiln_group scores(kiln_graph *graph) {
    kiln_builder b = {graph, &graph->body};
    kiln_dim rows = kiln_dim_new_symbol(graph->dims, (kiln_symbol){"rows", 1, 4096, 1});
    kiln_dim keys = kiln_dim_new_symbol(graph->dims, (kiln_symbol){"keys", 1, 4096, 1});
    kiln_dim depth = kiln_dim_constant(graph->dims, 8);
    kiln_value *q = kiln_parameter(&b, KILN_FLOAT32, &(kiln_shape){2, {rows, depth}});
    kiln_value *k = kiln_parameter(&b, KILN_FLOAT32, &(kiln_shape){2, {depth, keys}});
    return (kiln_group){kiln_matmul(&b, q, k)->producer};
}

/* Returns the one variant that runs. */
static size_t running(kiln_dims *dims, const kiln_group *group,
                      const kiln_bounded_tactics *variants, const int64_t *symbols) {
    size_t found = 0, count = 0;
    for (size_t i = 0; i < variants->count; i++) {
        kiln_dim when = kiln_variant_condition(dims, group, variants, i);
        if (!when || kiln_dim_eval(when, symbols)) found = i, count++;
    }
    EXPECT(count == 1);
    return found;
}

static void each_winner_runs_where_it_won_and_one_runs_everywhere(void) {
    kiln_arena *arena = kiln_scratch();
    kiln_graph *graph = kiln_graph_create(arena);
    kiln_group group = scores(graph);
    for (int turn = 0; turn < 100; turn++) {
        kiln_problem problem = {&group};
        for (int64_t rows = 1; rows <= 4096; rows *= 8)
            for (int64_t keys = 1; keys <= 4096; keys *= 8) {
                if (problem.selections.count && between(0, 2)) continue;
                kiln_selection selection = {
                    kiln_copy(arena, (int64_t[]){rows, keys}, 2, sizeof rows),
                    {16 * rows * keys, rows}};
                selection.winner.tactic = (kiln_tactic){&kiln_plain_form, {between(0, 2)}};
                KILN_PUSH(arena, &problem.selections, selection);
            }
        kiln_bounded_tactics variants = kiln_problem_variants(arena, &problem);
        KILN_EACH (selection, &problem.selections) {
            size_t index = running(graph->dims, &group, &variants, selection->symbols);
            EXPECT(kiln_tactic_equal(variants.items[index].tactic, selection->winner.tactic));
        }
        for (int i = 0; i < 20; i++)
            running(graph->dims, &group, &variants,
                    (int64_t[]){between(1, 1 << between(0, 12)), between(1, 4096)});
    }
}

int main(void) {
    return RUN(every_form_reads_its_own_text) + RUN(the_first_release_is_understood) +
           RUN(other_text_is_refused) + RUN(each_winner_runs_where_it_won_and_one_runs_everywhere);
}
