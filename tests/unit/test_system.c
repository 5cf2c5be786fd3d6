/* What each port of base must do. */
#include "base/ascii.h"
#include "base/library.h"
#include "base/os.h"
#include "base/text.h"
#include "expect.h"

#include <stdatomic.h>
#include <string.h>

static bool is(const char *text, const char *expected) { return text && !strcmp(text, expected); }

static void paths_are_taken_apart(void) {
    kiln_arena *arena = kiln_scratch();
    EXPECT(is(kiln_file_name("a/b/c.onnx"), "c.onnx") && is(kiln_file_name("c"), "c"));
    EXPECT(is(kiln_folder_of(arena, "a/b/c"), "a/b") && is(kiln_folder_of(arena, "/c"), "/"));
    EXPECT(is(kiln_folder_of(arena, "c"), "."));
    EXPECT(kiln_path_is_absolute(kiln_absolute_path(arena, "absent")));
    EXPECT(!kiln_real_path(arena, "absent/too"));
    EXPECT(kiln_path_leaves_folder("/a") && kiln_path_leaves_folder("a\\..\\..\\b"));
    EXPECT(!kiln_path_leaves_folder("a/..b/c.."));
}

#ifdef _WIN32
enum { ON_WINDOWS = 1 };
#else
enum { ON_WINDOWS = 0 };
#endif

/* Elsewhere these are ordinary names, and exporters do put colons in theirs. */
static void drives_streams_and_devices_are_known_to_windows(void) {
    static const char *const special[] = {
        "C:w",          "c:/w",           "C:\\w",    "\\w",      "\\\\server\\share\\w",
        "\\\\?\\C:\\w", "\\\\.\\pipe\\w", "w:stream", "a/.. /w",  ".../w",
        "NUL",          "a/con",          "Aux.bin",  "nul .bin", "COM1",
        "a\\lpt9.x/w",  "COM\xC2\xB9",    "CONIN$"};
    static const char *const plain[] = {"./w",   "null",  "console.bin", "com",
                                        "com10", "a.con", ".w"};
    for (size_t i = 0; i < KILN_COUNT(special); i++)
        EXPECT(kiln_path_leaves_folder(special[i]) == ON_WINDOWS);
    for (size_t i = 0; i < KILN_COUNT(plain); i++) EXPECT(!kiln_path_leaves_folder(plain[i]));
    if (!ON_WINDOWS) return;
    kiln_arena *arena = kiln_scratch();
    EXPECT(is(kiln_folder_of(arena, "C:\\w"), "C:\\") && is(kiln_folder_of(arena, "C:w"), "C:."));
    EXPECT(is(kiln_file_name("C:w"), "w") && is(kiln_file_name("a\\b/c\\w"), "w"));
    EXPECT(kiln_path_is_absolute("C:\\w") && !kiln_path_is_absolute("C:w"));
    const char *remote = kiln_format(arena, "//server/share/%0200d/%0200d", 1, 2);
    EXPECT(is(kiln_absolute_path(arena, remote), remote));
}

static void numbers_print_and_parse_as_c_says(void) {
    const char *text =
        kiln_format(kiln_scratch(), "%zu %g %.0f %.17g", (size_t)1 << 40, 1e-7, 2.5, 0.1);
    EXPECT(is(text, "1099511627776 1e-07 2 0.10000000000000001"));
    EXPECT(kiln_parse_real("0x1.8p1", NULL) == 3);
}

static void text_is_split_at_each_separator(void) {
    char text[] = "a,;b", *rest = text;
    EXPECT(is(kiln_split(&rest, ",;"), "a") && is(kiln_split(&rest, ",;"), ""));
    EXPECT(is(kiln_split(&rest, ",;"), "b") && !rest);
    EXPECT(kiln_holds_word("int8+TF32", "tf32") && !kiln_holds_word("tf3", "tf32"));
}

static const char *folder;

static void put(const char *name, const char *text) {
    const char *path = kiln_format(kiln_scratch(), "%s/%s", folder, name);
    EXPECT(kiln_folder_make(kiln_folder_of(kiln_scratch(), path), false));
    kiln_file_write(path, &(kiln_bytes){text, strlen(text)}, 1, false);
}

static const char *found_at(const char *pattern) {
    kiln_text texts = {.arena = kiln_scratch()};
    kiln_paths paths = kiln_paths_matching(texts.arena, folder, pattern);
    KILN_EACH (path, &paths)
        kiln_append(&texts, "%s", (const char *)kiln_file_read(texts.arena, *path).data);
    return kiln_text_string(&texts);
}

static void patterns_find_files_in_order(void) {
    put("v2/lib/x", "2");
    put("v1/lib/x", "1");
    put("v1/lib64/x", "a");
    put("w/\u00e9/deep/x", "w");
    EXPECT(is(found_at("v*/lib/x"), "12"));
    EXPECT(is(found_at("v*/{lib64,lib}/x"), "a12"));
    EXPECT(is(found_at("{w/*/{deep,absent},v1/../v2/lib{,32}}/x"), "w2"));
    EXPECT(is(found_at("absent/*/x"), ""));
}

static void a_draft_takes_its_place_only_when_committed(void) {
    put("drafts/x", "old");
    const char *drafts = kiln_format(kiln_scratch(), "%s/drafts", folder);
    for (int commits = 0; commits < 2; commits++) {
        kiln_arena *arena = kiln_arena_create(kiln_scratch());
        kiln_draft *draft = kiln_draft_open(arena, kiln_format(arena, "%s/x", drafts));
        kiln_draft_write(draft, "new", 3);
        if (commits) kiln_draft_commit(draft, false);
        kiln_arena_destroy(arena);
        EXPECT(is(found_at("drafts/*"), commits ? "new" : "old"));
    }
}

static void a_mapping_outlives_its_files_name(void) {
    put("mapped", "old");
    const char *path = kiln_format(kiln_scratch(), "%s/mapped", folder);
    kiln_mapped_files files = {0};
    kiln_bytes bytes = kiln_file_map_listed(kiln_scratch(), path, &files);
    kiln_seal_files(kiln_scratch(), &files);
    put("mapped", "new");
    EXPECT(kiln_file_remove(path) && !kiln_file_exists(path));
    kiln_verify_files(&files);
    EXPECT(bytes.size == 3 && !memcmp(bytes.data, "old", 3));
}

static void a_path_may_be_long(void) {
    const char *name = kiln_format(kiln_scratch(), "long/%0150d/\u6a21 \u578b/%0150d/x", 1, 2);
    put(name, "old");
    put(name, "new");
    EXPECT(is(found_at("long/*/*/*/x"), "new"));
    const char *real =
        kiln_real_path(kiln_scratch(), kiln_format(kiln_scratch(), "%s/%s", folder, name));
    EXPECT(real && is(strstr(real, "long/0"), name) && kiln_file_remove(real));
}

static void a_missing_library_is_named(void) {
    kiln_error why_not;
    EXPECT(!kiln_library_open("kiln-absent", &why_not) && strstr(why_not.message, "kiln-absent"));
    EXPECT(kiln_library_path(kiln_scratch(), NULL));
}

enum { THREADS = 4 };
static struct {
    kiln_once once;
    kiln_mutex lock;
    kiln_condition all_here;
    atomic_int first_calls;
    int arrived;
} meeting;

static void count_first_call(void) { meeting.first_calls++; }

static void meet(void *id) {
    kiln_call_once(&meeting.once, count_first_call);
    *(uintptr_t *)id = kiln_thread_id();
    kiln_mutex_lock(&meeting.lock);
    if (++meeting.arrived == THREADS) kiln_condition_broadcast(&meeting.all_here);
    while (meeting.arrived < THREADS) kiln_condition_wait(&meeting.all_here, &meeting.lock);
    kiln_mutex_unlock(&meeting.lock);
}

static void threads_meet(void) {
    kiln_thread threads[THREADS];
    uintptr_t ids[THREADS];
    for (int i = 0; i < THREADS; i++) {
        threads[i] = (kiln_thread){meet, &ids[i]};
        EXPECT(kiln_thread_start(&threads[i]));
    }
    for (int i = 0; i < THREADS; i++) kiln_thread_join(&threads[i]);
    for (int i = 1; i < THREADS; i++) EXPECT(ids[i] != ids[i - 1] && ids[i] != kiln_thread_id());
    EXPECT(meeting.first_calls == 1);
}

/* Its files go beside the program, in a folder whose name is no pattern. */
int main(int argc, char **argv) {
    char path[4096];
    snprintf(path, sizeof path, "%s {files}", argc ? argv[0] : "test_system");
    folder = path;
    return RUN(paths_are_taken_apart) + RUN(text_is_split_at_each_separator) +
           RUN(patterns_find_files_in_order) + RUN(a_draft_takes_its_place_only_when_committed) +
           RUN(a_mapping_outlives_its_files_name) + RUN(a_missing_library_is_named) +
           RUN(threads_meet) + RUN(a_path_may_be_long) + RUN(numbers_print_and_parse_as_c_says) +
           RUN(drives_streams_and_devices_are_known_to_windows);
}
