#include "base/files.h"

void kiln_file_write(const char *path, const kiln_bytes *pieces, size_t count, bool durable) {
    kiln_arena *arena = kiln_arena_create(kiln_scratch());
    kiln_draft *draft = kiln_draft_open(arena, path);
    for (size_t i = 0; i < count; i++) kiln_draft_write(draft, pieces[i].data, pieces[i].size);
    kiln_draft_commit(draft, durable);
    kiln_arena_destroy(arena);
}
