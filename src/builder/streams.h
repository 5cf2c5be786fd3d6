/* Lets independent branches of a network run side by side. */
#pragma once

#include "builder/tuner.h"

enum { KILN_MOST_STREAMS = 4 };

/* Spreads a program of one segment over up to `streams` streams, and widens its buffers' lives to
 * match. False if nothing would run beside anything else. */
bool kiln_assign_streams(const kiln_tuner *tuner, kiln_program *program, int streams);
