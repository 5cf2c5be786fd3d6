/* A key of the option "shape" that is no input's name is a pattern, the name of a size, or empty
 * for the only input. */
#include "base/ascii.h"
#include "lower/lowering.h"

static const kiln_declaration *find_input(const kiln_block *body, const char *name) {
    KILN_EACH (input, &body->inputs)
        if (!strcmp(input->name, name)) return input;
    return NULL;
}

static const char *only_input(const kiln_block *body) {
    const kiln_declaration *found = NULL;
    KILN_EACH (input, &body->inputs) {
        if (input->fallback && body->inputs.count > 1) continue;
        if (found)
            kiln_raise(
                KILN_ERROR_ARGUMENT,
                "--shape: the model has several inputs, such as \"%s\" and \"%s\"; say which each shape is for, as in NAME=SHAPE",
                found->name, input->name);
        found = input;
    }
    return found ? found->name : "";
}

/* 3,224,224 is a range only for an input that may have one axis. */
static kiln_shape_option as_meant_for(const kiln_declaration *input, kiln_shape_option option) {
    kiln_range *range = &option.range;
    if (!input || input->rank < 2 || option.rank != 1 || range->min[0] == range->max[0])
        return option;
    int64_t sizes[] = {range->min[0], range->opt[0], range->max[0]};
    for (option.rank = 0; option.rank < 3; option.rank++)
        range->min[option.rank] = range->opt[option.rank] = range->max[option.rank] =
            sizes[option.rank];
    return option;
}

static bool is_named(const kiln_declaration *input, int axis, const char *name) {
    return input->shape[axis] < 0 && input->size_names[axis] &&
           !strcmp(input->size_names[axis], name);
}

static bool is_size(const kiln_block *body, const char *name) {
    KILN_EACH (input, &body->inputs)
        for (int axis = 0; axis < input->rank; axis++)
            if (is_named(input, axis, name)) return true;
    return false;
}

/* Python's (min, opt, max) arrives as one shape of three sizes. */
static kiln_shape_option as_size_range(kiln_shape_option option) {
    kiln_range *range = &option.range;
    if (option.rank == 3 && !memcmp(range->min, range->max, sizeof range->min)) {
        range->opt[0] = range->min[1];
        range->max[0] = range->min[2];
        option.rank = 1;
    }
    if (option.rank != 1 || range->min[0] > range->opt[0] || range->opt[0] > range->max[0])
        kiln_raise(
            KILN_ERROR_ARGUMENT,
            "--shape: \"%s\" names a size, so give one number, or MIN,OPT,MAX in rising order",
            option.input);
    return option;
}

/* A size with fewer ranges than there are profiles keeps its last. */
static const kiln_range *size_range(const kiln_config *config, const kiln_declaration *input,
                                    int axis, size_t profile, bool *has_more) {
    const kiln_range *found = NULL;
    size_t seen = 0;
    KILN_EACH (size, &config->sizes) {
        if (!is_named(input, axis, size->input)) continue;
        if (seen++ <= profile) found = &size->range;
    }
    *has_more |= seen > profile + 1;
    return found;
}

static bool has_shape(const kiln_config *config, const char *name) {
    KILN_EACH (option, &config->shapes)
        if (!strcmp(option->input, name)) return true;
    return false;
}

/* An input whose open sizes all have ranges is as good as given its shapes. */
static void shape_from_sizes(kiln_arena *arena, kiln_config *config,
                             const kiln_declaration *input) {
    for (size_t profile = 0;; profile++) {
        kiln_shape_option option = {input->name, input->rank};
        bool has_more = false, is_open = false;
        for (int axis = 0; axis < input->rank; axis++) {
            const kiln_range *size = size_range(config, input, axis, profile, &has_more);
            if (!size && input->shape[axis] < 0) return;
            is_open |= size != NULL;
            option.range.min[axis] = size ? size->min[0] : input->shape[axis];
            option.range.opt[axis] = size ? size->opt[0] : input->shape[axis];
            option.range.max[axis] = size ? size->max[0] : input->shape[axis];
        }
        if (is_open) KILN_PUSH(arena, &config->shapes, option);
        if (!has_more) return;
    }
}

static bool add_matches(kiln_arena *arena, const kiln_block *body, const kiln_config *given,
                        kiln_shape_option option, kiln_config *config) {
    const char *pattern = option.input;
    bool has_match = false;
    KILN_EACH (input, &body->inputs) {
        if (!kiln_matches_wildcards(pattern, input->name)) continue;
        has_match = true;
        option.input = input->name;
        if (!has_shape(given, input->name))
            KILN_PUSH(arena, &config->shapes, as_meant_for(input, option));
    }
    return has_match;
}

void kiln_resolve_shape_keys(kiln_arena *arena, const kiln_block *body, kiln_config *config) {
    const kiln_config given = *config;
    memset(&config->shapes, 0, sizeof config->shapes);
    KILN_EACH (item, &given.shapes) {
        kiln_shape_option option = *item;
        if (!*option.input) option.input = only_input(body);
        const kiln_declaration *exact = find_input(body, option.input);
        if (!exact && is_size(body, option.input))
            KILN_PUSH(arena, &config->sizes, as_size_range(option));
        else if (exact || !add_matches(arena, body, &given, option, config))
            KILN_PUSH(arena, &config->shapes, as_meant_for(exact, option));
    }
    KILN_EACH (input, &body->inputs)
        if (config->sizes.count && !input->is_sequence && !has_shape(config, input->name))
            shape_from_sizes(arena, config, input);
}
