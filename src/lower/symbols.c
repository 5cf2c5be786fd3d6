/* Which symbols a size depends on. */
#include "graph/dim_node.h"
#include "lower/lowering.h"

static void visit(kiln_map *seen, kiln_dim size, kiln_symbol_list *symbols) {
    void **slot = kiln_map_slot(seen, &size->id, sizeof size->id);
    if (*slot) return;
    *slot = seen;
    if (size->kind == KILN_DIM_SYMBOL) {
        KILN_PUSH(seen->arena, symbols, (size_t)size->constant);
    } else if (size->kind == KILN_DIM_SUM) {
        for (size_t i = 0; i < size->count; i++) visit(seen, size->terms[i].product, symbols);
    } else {
        visit(seen, size->a, symbols);
        visit(seen, size->b, symbols);
    }
}

kiln_symbol_list kiln_symbols_in(kiln_arena *arena, kiln_dim size) {
    kiln_symbol_list symbols = {0};
    visit(&(kiln_map){.arena = arena}, size, &symbols);
    return symbols;
}
