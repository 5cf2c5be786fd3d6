#include "base/map.h"
#include "base/os.h"
#include "base/text.h"
#include "expect.h"
#include "portable.h"

static int cleanups;
static void count_cleanup(void *step) { cleanups += *(int *)step; }

static void defer_then_raise(void) {
    static int one = 1;
    kiln_arena_defer(kiln_arena_create(kiln_scratch()), count_cleanup, &one);
    kiln_raise(KILN_ERROR_MODEL, "layer %d", 7);
}

static void a_raise_frees_what_the_guard_owns(void) {
    kiln_error error;
    EXPECT(attempt(defer_then_raise, &error) == KILN_ERROR_MODEL);
    EXPECT(!strcmp(error.message, "layer 7") && cleanups == 1);
}

static void a_map_keeps_every_key_as_it_grows(void) {
    kiln_map map = {.arena = kiln_scratch()};
    KILN_LIST(char *) names = {0};
    for (int i = 0; i < 1000; i++) KILN_PUSH(map.arena, &names, kiln_format(map.arena, "n%d", i));
    KILN_EACH (name, &names) kiln_map_put(&map, *name, *name);
    KILN_EACH (name, &names) EXPECT(kiln_map_get(&map, *name) == *name);
    EXPECT(map.count == 1000 && !kiln_map_get(&map, "n1000"));
}

static void trimming_a_cache_drops_the_stalest_files(void) {
    char folder[64];
    const char *paths[3];
    EXPECT(make_own_folder(folder, sizeof folder));
    for (int i = 0; i < 3; i++) {
        paths[i] = kiln_format(kiln_scratch(), "%s/%016x", folder, i);
        EXPECT(kiln_cache_write(paths[i], &(kiln_bytes){"0123456789", 10}, 1));
        EXPECT(!utime(paths[i], &(struct utimbuf){i ? 1 : 9, i + 1}));
    }
    const char *foreign = kiln_format(kiln_scratch(), "%s/face.plan", folder);
    EXPECT(kiln_cache_write(foreign, &(kiln_bytes){"0123456789", 10}, 1));
    EXPECT(!utime(foreign, &(struct utimbuf){1, 1}));
    kiln_cache_trim(folder, 25);
    EXPECT(!remove(foreign));
    EXPECT(!kiln_cache_read(kiln_scratch(), paths[1]).data);
    EXPECT(!remove(paths[0]) && !remove(paths[2]) && !rmdir(folder));
}

static void a_rewound_arena_is_zeroed_and_allocates_nothing(void) {
    kiln_arena *arena = kiln_arena_create(kiln_scratch());
    for (int turn = 0; turn < 4; turn++) {
        for (size_t size = 1; size < 1000000; size *= 7) {
            char *memory = kiln_alloc(arena, size, 1);
            EXPECT(!memory[0] && !memory[size - 1]);
            memset(memory, 1, size);
        }
        kiln_arena_rewind(arena);
#ifndef KILN_SANITIZED
        kiln_fail_allocation(turn < 3);
#endif
    }
}

int main(void) {
    return RUN(a_rewound_arena_is_zeroed_and_allocates_nothing) +
           RUN(trimming_a_cache_drops_the_stalest_files) + RUN(a_raise_frees_what_the_guard_owns) +
           RUN(a_map_keeps_every_key_as_it_grows);
}
