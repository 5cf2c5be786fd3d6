/* Shares a network's error out among its layers, in far fewer trials than it has layers. */
#pragma once

#include "base/arena.h"

typedef struct {
    size_t kind;   /* layers of one kind are neighbours, and are likely to err alike */
    double cost;   /* of raising it; above 0 */
    double energy; /* its squared error, which may be infinite */
    bool is_alone; /* it was measured by itself */
} kiln_blame;

/* The squared error that the layers from `first` up to `end` cause together. */
typedef double kiln_energy_fn(void *user, size_t first, size_t end);

/* The most trials that it takes, which grows with the logarithm of the count. */
size_t kiln_blame_trials(size_t count);

/* It looks closest where that may change which layers are raised to bring the sum to `allowed`. */
void kiln_share_blame(kiln_arena *arena, kiln_blame *layers, size_t count, double allowed,
                      kiln_energy_fn *measure, void *user);
