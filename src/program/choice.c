#include "program/choice.h"

#include "base/text.h"

#include <inttypes.h>

const char *kiln_choice_describe(kiln_arena *arena, const kiln_choice *choice) {
    static const char *const units[] = {[KILN_SIZE_WORK] = "", [KILN_SIZE_ROWS] = " rows"};
    kiln_text text = {.arena = arena};
    KILN_EACH (variant, choice) {
        kiln_append(&text, "%s%s", variant == choice->items ? "" : "; ", variant->tactic);
        for (int i = 0, bounds = 0; i < KILN_SIZE_COUNT; i++)
            if (variant->most[i] != INT64_MAX)
                kiln_append(&text, " %s %" PRId64 "%s", bounds++ ? "and" : "up to",
                            variant->most[i], units[i]);
    }
    return kiln_text_string(&text);
}
