#include "schedule/backend.h"

bool kiln_backend_parse(const kiln_backend *backend, const char *text, kiln_tactic *tactic) {
    const kiln_tactic_form *form = &kiln_plain_form;
    for (size_t i = 0; form; form = backend->form(i++))
        if (kiln_tactic_parse(text, form, tactic)) return true;
    return false;
}
