/* An open size that was given no range is tuned at a guess. What is right for an image would have
 * a decoder, whose input is a small latent, timed on gigabytes. */
#pragma once

#include "builder/tuner.h"

/* The symbols' usual values, with the guesses among them lowered until the tuner's problems are
 * quick to time. If the model takes no such shape, marks the problems that are too large. */
const int64_t *kiln_usual_point(const kiln_tuner *tuner, const kiln_graph *graph);
