/* Carrying out one pack, in slices that threads can share. */
#pragma once

#include "program/program.h"

/* The same copy with its axes in the destination's order, merged where they can be; at least two.
 */
kiln_pack kiln_pack_simplify(const kiln_pack *pack);

/* A simplified pack is done tile by tile, in any order. */
int64_t kiln_pack_tile_count(const kiln_pack *pack);
void kiln_pack_tiles(const kiln_pack *pack, void *to, int64_t first, int64_t end);
