#include "schedule/tactic.h"

#include <string.h>

const kiln_tactic_form kiln_plain_form = {"plain"};

static int count_settings(const kiln_tactic_form *form) {
    int count = 0;
    while (count < KILN_MOST_SETTINGS && form->settings[count].label) count++;
    return count;
}

bool kiln_tactic_equal(kiln_tactic a, kiln_tactic b) {
    return a.form == b.form && memcmp(a.values, b.values, sizeof a.values) == 0;
}

kiln_tactic kiln_tactic_of(const kiln_tactic_form *form, const void *settings) {
    kiln_tactic tactic = {form};
    for (int i = 0, count = count_settings(form); i < count; i++)
        memcpy(&tactic.values[i], (const char *)settings + form->settings[i].offset, sizeof(int));
    return tactic;
}

static bool is_in_range(const kiln_setting *setting, int value) {
    return value >= setting->least && value <= setting->most;
}

bool kiln_tactic_read(kiln_tactic tactic, const kiln_tactic_form *form, void *settings) {
    if (tactic.form != form) return false;
    for (int i = 0, count = count_settings(form); i < count; i++) {
        if (!is_in_range(&form->settings[i], tactic.values[i])) return false;
        memcpy((char *)settings + form->settings[i].offset, &tactic.values[i], sizeof(int));
    }
    return true;
}

const void *kiln_tactic_find(kiln_tactic tactic, const kiln_tactic_form *form, const void *table,
                             size_t count, size_t size) {
    for (const char *row = table; tactic.form == form && count--; row += size)
        if (kiln_tactic_equal(tactic, kiln_tactic_of(form, row))) return row;
    return NULL;
}

const char *kiln_tactic_text(kiln_arena *arena, kiln_tactic tactic) {
    kiln_text text = {.arena = arena};
    kiln_append(&text, "%s", tactic.form->family);
    for (int i = 0, count = count_settings(tactic.form); i < count; i++) {
        const kiln_setting *setting = &tactic.form->settings[i];
        int value = tactic.values[i];
        if (setting->words[0] && is_in_range(setting, value))
            kiln_append(&text, "%s%s", setting->label, setting->words[value]);
        else if (!setting->is_optional || value != setting->least)
            kiln_append(&text, "%s%d", setting->label, value);
    }
    return text.data;
}

/* Each of these returns the text after what it took, or NULL. */

static const char *take(const char *text, const char *word) {
    return strncmp(text, word, strlen(word)) == 0 ? text + strlen(word) : NULL;
}

static const char *take_longest_word(const char *text, const kiln_setting *setting, int *value) {
    const char *end = NULL;
    for (int i = 0; i <= setting->most; i++) {
        const char *after = take(text, setting->words[i]);
        if (after && (!end || after > end)) end = after, *value = i;
    }
    return end;
}

static const char *take_number(const char *text, const kiln_setting *setting, int *value) {
    const char *end = text;
    for (*value = 0; *end >= '0' && *end <= '9' && *value <= setting->most; end++)
        *value = 10 * *value + *end - '0';
    return end > text && is_in_range(setting, *value) ? end : NULL;
}

static const char *take_setting(const char *text, const kiln_setting *setting, int *value) {
    const char *after = take(text, setting->label);
    *value = setting->least;
    if (!after) return setting->is_optional ? text : NULL;
    return (setting->words[0] ? take_longest_word : take_number)(after, setting, value);
}

bool kiln_tactic_parse(const char *text, const kiln_tactic_form *form, kiln_tactic *tactic) {
    *tactic = (kiln_tactic){form};
    text = take(text, form->family);
    for (int i = 0, count = count_settings(form); text && i < count; i++)
        text = take_setting(text, &form->settings[i], &tactic->values[i]);
    return text && !*text;
}
