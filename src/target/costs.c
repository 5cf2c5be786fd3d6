#include "target/costs.h"

#include "base/ascii.h"
#include "base/os.h"

#include <math.h>
#include <stddef.h>
#include <string.h>

#define ON_H100(name, h100, ...) .name = (h100),
#define ON_CPU(name, h100, cpu) .name = (cpu),
#define FITTED(name, value) .name = (value),
#define PLACE(name, ...) {#name, offsetof(kiln_costs, name)},

const kiln_costs kiln_h100_costs = {.flops_per_us = 132 * 4.5e6,
                                    .eight_bit_speedup = 2,
                                    .least_gain_us = 1,
                                    .least_eight_bit_depth = 32,
                                    .launch_operations = 4e6,
                                    .timing_noise = 1.12,
                                    .longest_check_us = 5e4,
                                    KILN_RATES(ON_H100) KILN_KERNEL_COSTS(FITTED)};

const kiln_costs kiln_cpu_costs = {.flops_per_us = 1e5,
                                   .eight_bit_speedup = 3,
                                   .least_eight_bit_depth = 16,
                                   .launch_operations = 2e3,
                                   .timing_noise = 1.3,
                                   .least_timed_us = 3,
                                   .longest_check_us = 5e3,
                                   KILN_RATES(ON_CPU)};

static const struct {
    const char *name;
    size_t offset;
} places[] = {KILN_RATES(PLACE) KILN_KERNEL_COSTS(PLACE)};

/* Returns the text after the item, or NULL if it is none. */
static const char *adjust(kiln_costs *costs, const char *item) {
    size_t length = strcspn(item, "=,");
    if (item[length] != '=') return NULL;
    char *end;
    double value = kiln_parse_real(item + length + 1, &end);
    if (!(value > 0) || !isfinite(value) || (*end && *end != ',')) return NULL;
    for (size_t i = 0; i < KILN_COUNT(places); i++) {
        if (strlen(places[i].name) != length || strncmp(places[i].name, item, length) != 0)
            continue;
        memcpy((char *)costs + places[i].offset, &value, sizeof value);
        return end + (*end == ',');
    }
    return NULL;
}

kiln_costs kiln_adjusted_costs(kiln_costs costs) {
    for (const char *at = kiln_environment("KILN_COSTS"), *next; at && *at; at = next)
        if (!(next = adjust(&costs, at += strspn(at, " "))))
            kiln_raise(KILN_ERROR_ARGUMENT,
                       "KILN_COSTS holds \"%.*s\", which is not a cost's name, = and a positive "
                       "number; unset it, or give what bench/fit_costs.py prints",
                       (int)strcspn(at, ","), at);
    return costs;
}
