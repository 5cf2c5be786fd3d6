#include "base/map.h"
#include "base/text.h"
#include "expect.h"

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

int main(void) {
    return RUN(a_raise_frees_what_the_guard_owns) + RUN(a_map_keeps_every_key_as_it_grows);
}
