#include "quantize/ranges.h"

#include "base/ascii.h"
#include "base/os.h"
#include "passes/match.h"
#include "passes/quantized.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>

enum { DEEPEST_SOURCE = 8, LEVELS = 127 };

static const char hexadecimal[] = "0123456789abcdefABCDEF";
/* Moments stand in a name, so that their line is one that any reader can pass over. */
static const char before_moments[] = " (moments ";

void kiln_set_range(kiln_ranges *ranges, const char *name, double range) {
    kiln_arena *arena = ranges->by_name.arena;
    kiln_named_range *entry = kiln_map_get(&ranges->by_name, name);
    if (!entry) {
        entry = KILN_NEW(arena, kiln_named_range, 1);
        entry->name = name;
        kiln_map_put(&ranges->by_name, name, entry);
        KILN_PUSH(arena, &ranges->list, entry);
    }
    entry->range = (double)(float)(range / LEVELS) * LEVELS;
}

/* A name as a cache's line holds it: with line breaks, and blanks at either end, as escapes. */
static const char *as_written(kiln_arena *arena, const char *name) {
    size_t length = strlen(name);
    if (!length || !(strpbrk(name, "\r\n") || isspace((unsigned char)name[0]) ||
                     isspace((unsigned char)name[length - 1])))
        return name;
    kiln_text text = {.arena = arena};
    for (const char *at = name; *at; at++)
        kiln_append(&text, isspace((unsigned char)*at) ? "\\x%02x" : "%c", (unsigned char)*at);
    return text.data;
}

static kiln_named_range *entry_named(const kiln_ranges *ranges, const char *name) {
    kiln_named_range *entry = name ? kiln_map_get(&ranges->by_name, name) : NULL;
    if (name && !entry && ranges->list.count)
        entry = kiln_map_get(&ranges->by_name, as_written(ranges->by_name.arena, name));
    return entry;
}

double kiln_range_named(const kiln_ranges *ranges, const char *name) {
    const kiln_named_range *entry = entry_named(ranges, name);
    return entry ? entry->range : -1;
}

void kiln_set_moments(kiln_ranges *ranges, const char *name, const char *digits) {
    kiln_named_range *entry = entry_named(ranges, name);
    if (entry) entry->moments = digits;
}

const char *kiln_moments_named(const kiln_ranges *ranges, const char *name) {
    const kiln_named_range *entry = entry_named(ranges, name);
    return entry ? entry->moments : NULL;
}

static double range_within(const kiln_ranges *ranges, const kiln_value *value, int depth) {
    double own = kiln_range_named(ranges, value->name);
    const kiln_node *node = value->producer;
    if (own >= 0) return own;
    if (value->constant) return kiln_largest_magnitude(value);
    if (!node || !depth) return -1;
    bool keeps_range = node->op == KILN_OP_CAST || kiln_made_by_unary(value, KILN_RELU);
    size_t count = keeps_range ? 1 : kiln_picked_operands(node);
    double range = -1;
    for (size_t i = 0; i < count; i++) {
        double part = range_within(ranges, node->in[i], count > 1 ? depth / 2 : depth - 1);
        if (part < 0) return -1;
        range = fmax(range, part);
    }
    return range;
}

double kiln_range_of(const kiln_ranges *ranges, const kiln_value *value) {
    return range_within(ranges, value, DEEPEST_SOURCE);
}

const char *kiln_calibrated_name(const kiln_value *value) {
    while (!value->name && kiln_made_by(value, KILN_OP_CAST)) value = value->producer->in[0];
    return value->name;
}

static char *trimmed(char *text) {
    while (isspace((unsigned char)*text)) text++;
    for (char *end = text + strlen(text); end > text && isspace((unsigned char)end[-1]);)
        *--end = 0;
    return text;
}

/* False if the name is an ordinary one. */
static bool read_moments(kiln_ranges *ranges, char *name) {
    char *mark = NULL;
    for (char *at = name; (at = strstr(at, before_moments)); at++) mark = at;
    if (!mark) return false;
    char *digits = mark + strlen(before_moments), *end = digits + strspn(digits, hexadecimal);
    if (strcmp(end, ")") != 0) return false;
    *mark = *end = 0;
    kiln_set_moments(ranges, name, digits);
    return true;
}

/* A name, which may hold colons, then a colon and the bits of a float in hexadecimal. */
static bool read_entry(kiln_ranges *ranges, char *line) {
    char *colon = strrchr(line, ':');
    if (!colon) return false;
    *colon = 0;
    const char *digits = trimmed(colon + 1);
    size_t length = strspn(digits, hexadecimal);
    uint32_t bits = (uint32_t)strtoul(digits, NULL, 16);
    float scale;
    memcpy(&scale, &bits, sizeof scale);
    /* Only zero and the tiniest scales have fewer digits, so a short one was cut off. */
    if (digits[length] || length > 8 || (length < 7 && strcmp(digits, "0") != 0) || !(scale >= 0))
        return false;
    char *name = trimmed(line);
    if (isfinite(scale) && !read_moments(ranges, name))
        kiln_set_range(ranges, name, (double)scale * LEVELS);
    return true;
}

/* The file may be a model of any size, so only its start is read. */
static void demand_cache(const char *path) {
    enum { START = 256 };
    kiln_arena *arena = kiln_arena_create(kiln_scratch());
    kiln_bytes file;
    kiln_mapping_open(arena, path, &file);
    const char *text = kiln_string(arena, file.data, file.size < START ? file.size : START);
    if (file.size && strncmp(text + strspn(text, "\xEF\xBB\xBF \t\r\n"), "TRT-", 4) != 0)
        kiln_raise(
            KILN_ERROR_FILE,
            "%s is not a calibration cache, which is UTF-8 text that starts with \"TRT-\"; name another file",
            path);
    kiln_arena_destroy(arena);
}

int kiln_read_calibration_cache(kiln_ranges *ranges, const char *path) {
    demand_cache(path);
    return kiln_parse_calibration_cache(ranges,
                                        (char *)kiln_file_read(ranges->by_name.arena, path).data);
}

int kiln_parse_calibration_cache(kiln_ranges *ranges, char *text) {
    if (strncmp(text, "\xEF\xBB\xBF", 3) == 0) text += 3;
    const char *line_end = strchr(text, '\n') ? "\n" : "\r";
    bool has_header = false;
    for (int number = 1; text; number++) {
        char *line = trimmed(kiln_split(&text, line_end));
        if (!*line) continue;
        if (has_header && !read_entry(ranges, line)) return number;
        has_header = true;
    }
    return has_header ? 0 : 1;
}

kiln_bytes kiln_print_calibration_cache(const kiln_ranges *ranges, kiln_calibration_method method) {
    kiln_text text = {.arena = ranges->by_name.arena};
    kiln_append(&text, "TRT-100300-%s\n",
                method == KILN_CALIBRATE_ENTROPY  ? "EntropyCalibration2"
                : method == KILN_CALIBRATE_MINMAX ? "MinMaxCalibration"
                                                  : "LegacyCalibration");
    KILN_EACH (entry, &ranges->list) {
        float scale = (float)((*entry)->range / LEVELS);
        uint32_t bits;
        memcpy(&bits, &scale, sizeof bits);
        kiln_append(&text, "%s: %08x\n", as_written(text.arena, (*entry)->name), bits);
    }
    KILN_EACH (entry, &ranges->list)
        if ((*entry)->moments)
            kiln_append(&text, "%s%s%s): 00000000\n", as_written(text.arena, (*entry)->name),
                        before_moments, (*entry)->moments);
    return (kiln_bytes){text.data, text.length};
}

void kiln_write_calibration_cache(const kiln_ranges *ranges, const char *path,
                                  kiln_calibration_method method) {
    kiln_bytes text = kiln_print_calibration_cache(ranges, method);
    if (kiln_file_exists(path)) demand_cache(path);
    kiln_file_write(path, &text, 1, true);
}
