/* Which sections a plan has, and how they refer to each other. */
#include "graph/tables.h"
#include "plan/codec.h"

enum {
    GRAPH,
    WEIGHTS,
    TARGET_WEIGHTS,
    FIRST_TARGET,
    INVENTED_RANGES,
    INVENTED_WEIGHTS,
    NETWORK,
    SPARSITY
};
enum { PORTABLE_VERSION = 1, DENSE_LAUNCH_VERSION = 2, LAUNCH_VERSION = 3 };

static const char *const kinds[] = {
    [GRAPH] = "GRPH",        [WEIGHTS] = "WGHT",         [TARGET_WEIGHTS] = "TWGT",
    [FIRST_TARGET] = "TRGT", [INVENTED_RANGES] = "INVR", [INVENTED_WEIGHTS] = "INVW",
    [NETWORK] = "NETW",      [SPARSITY] = "SPRS"};

static bool has_kind(const kiln_section *section, int kind) {
    return !memcmp(section->kind, kinds[kind], sizeof section->kind);
}

static void add_section(kiln_arena *arena, kiln_sections *sections, int kind, kiln_pieces pieces) {
    kiln_section section = {"", PORTABLE_VERSION, pieces};
    memcpy(section.kind, kinds[kind], sizeof section.kind);
    KILN_PUSH(arena, sections, section);
}

/* A target goes on from the graph's symbols and layers. */
static kiln_codec start_target(const kiln_codec *portable) {
    kiln_codec c =
        kiln_codec_start(portable->arena, portable->work, portable->store, portable->dims);
    c.pool = 1;
    c.symbols.shared = portable->symbols.end;
    c.sources = portable->sources;
    c.sources_are_closed = true;
    return c;
}

kiln_pieces kiln_plan_write(kiln_arena *arena, const kiln_plan *plan) {
    kiln_demand_files_unchanged(&plan->files);
    kiln_arena *work = kiln_arena_create(arena);
    kiln_store store = {.known.arena = work};
    kiln_codec portable = kiln_codec_start(arena, work, &store, plan->graph->dims);
    portable.symbols.first = 0;
    kiln_code_portable(&portable, (kiln_plan *)plan);

    kiln_sections sections = {0};
    add_section(work, &sections, GRAPH, kiln_codec_close(&portable));
    add_section(work, &sections, WEIGHTS, store.pools[0].pieces);
    add_section(work, &sections, TARGET_WEIGHTS, (kiln_pieces){0});
    KILN_EACH (program, &plan->programs) {
        kiln_codec c = start_target(&portable);
        /* Earlier releases go on reading what needs nothing new. */
        uint32_t version = plan->graph->uses_sparsity ? LAUNCH_VERSION : DENSE_LAUNCH_VERSION;
        kiln_code_program(&c, plan->graph, *program, version);
        add_section(work, &sections, FIRST_TARGET, kiln_codec_close(&c));
        sections.items[sections.count - 1].version = version;
    }
    kiln_pieces network = {0};
    kiln_pieces_add(work, &network, plan->network);
    if (plan->network.size) add_section(work, &sections, NETWORK, network);
    if (plan->graph->uses_sparsity) add_section(work, &sections, SPARSITY, (kiln_pieces){0});
    if (plan->has_invented_ranges) add_section(work, &sections, INVENTED_RANGES, (kiln_pieces){0});
    if (plan->has_invented_weights)
        add_section(work, &sections, INVENTED_WEIGHTS, (kiln_pieces){0});
    sections.items[TARGET_WEIGHTS].pieces = store.pools[1].pieces;
    kiln_pieces file = kiln_container_write(arena, &sections);
    kiln_arena_destroy(work);
    return file;
}

static void read_graph(kiln_codec *c, kiln_plan *plan, const kiln_section *section) {
    kiln_graph *graph = plan->graph;
    kiln_codec_open(c, section);
    KILN_VALID(c->symbols.first == 0, "the list of symbols");
    graph->fold_limit = 1; /* what was left unfolded stays so */
    kiln_code_portable(c, plan);
    graph->fold_limit = 0;
    graph->tables->source_bytes = c->store->pools[0].size;
    kiln_graph_verify(graph);
    kiln_graph_prune(graph);
}

static void read_target(const kiln_codec *portable, kiln_plan *plan, const kiln_section *section) {
    kiln_codec c = start_target(portable);
    kiln_program *program = KILN_NEW(c.arena, kiln_program, 1);
    *program = (kiln_program){c.arena, c.dims};
    kiln_codec_open(&c, section);
    kiln_code_program(&c, plan->graph, program, section->version);
    KILN_PUSH(c.arena, &plan->programs, program);
}

static kiln_status decode(kiln_plan *plan, const kiln_sections *sections, bool mapped,
                          kiln_error *error) {
    KILN_GUARD(error);
    const kiln_section *all = sections->items;
    for (int i = 0; i < FIRST_TARGET; i++) {
        KILN_VALID(sections->count >= FIRST_TARGET && has_kind(&all[i], i), "the list of sections");
        if (all[i].version != PORTABLE_VERSION)
            kiln_raise(KILN_ERROR_UNSUPPORTED, "its graph is in format %u", all[i].version);
    }
    kiln_store store = {.known.arena = kiln_scratch(), .mapped = mapped};
    for (int i = 0; i < 2; i++) {
        store.pools[i].pieces = all[WEIGHTS + i].pieces;
        store.pools[i].size = all[WEIGHTS + i].pieces.items->size;
        plan->weights[i] = (kiln_seal){*store.pools[i].pieces.items, all[WEIGHTS + i].checksum};
    }
    plan->identity = kiln_hash(&all[GRAPH].checksum, sizeof(uint64_t), all[WEIGHTS].checksum);
    kiln_codec portable =
        kiln_codec_start(plan->graph->arena, kiln_scratch(), &store, plan->graph->dims);
    read_graph(&portable, plan, &all[GRAPH]);
    for (size_t i = FIRST_TARGET; i < sections->count; i++) {
        plan->has_invented_ranges |= has_kind(&all[i], INVENTED_RANGES);
        plan->has_invented_weights |= has_kind(&all[i], INVENTED_WEIGHTS);
        if (has_kind(&all[i], SPARSITY)) {
            plan->graph->uses_sparsity = true;
            plan->identity = kiln_hash(all[i].kind, sizeof all[i].kind, plan->identity);
        }
        if (has_kind(&all[i], NETWORK) && all[i].version == PORTABLE_VERSION) {
            kiln_bytes bytes = *all[i].pieces.items;
            plan->network =
                (kiln_bytes){kiln_copy(plan->graph->arena, bytes.data, bytes.size, 1), bytes.size};
        }
        if (!has_kind(&all[i], FIRST_TARGET)) continue;
        if (all[i].version >= 1 && all[i].version <= LAUNCH_VERSION)
            read_target(&portable, plan, &all[i]);
        else
            plan->unreadable_targets++;
    }
    return kiln_guard_leave();
}

kiln_plan *kiln_plan_read(kiln_arena *arena, kiln_bytes file, bool mapped, const char *name) {
    kiln_sections sections = kiln_container_read(kiln_scratch(), file, name);
    /* After a preface the weights are unaligned, which only those of a mapped file may be. */
    KILN_EACH (section, &sections) {
        kiln_bytes *bytes = section->pieces.items;
        if (!mapped && (uintptr_t)bytes->data % _Alignof(max_align_t))
            bytes->data = kiln_copy(arena, bytes->data, bytes->size, 1);
    }
    kiln_plan *plan = KILN_NEW(arena, kiln_plan, 1);
    plan->graph = kiln_graph_create(arena);
    kiln_error error;
    switch (decode(plan, &sections, mapped, &error)) {
    case KILN_OK: return plan;
    case KILN_ERROR_MEMORY: kiln_raise(error.code, "%s", error.message);
    case KILN_ERROR_UNSUPPORTED:
        kiln_raise(error.code, "%s needs a newer release of Kiln: %s; upgrade, or build it again",
                   name, error.message);
    default:
        kiln_raise(KILN_ERROR_PLAN, "%s is malformed: %s; build it again from the model", name,
                   error.message);
    }
}
