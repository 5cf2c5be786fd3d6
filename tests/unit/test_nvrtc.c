#include "cuda/driver/nvrtc.h"
#include "cuda/kernel.h"
#include "expect.h"

#include <glob.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define SOUND "extern \"C\" __global__ void kernel(float *x) { x[threadIdx.x] *= 2; }"
#define CROWDED                                                                                    \
    "extern \"C\" __global__ void __launch_bounds__(1024, 2) kernel(volatile float *x) {"          \
    "  float kept[96];"                                                                            \
    "  _Pragma(\"unroll\") for (int i = 0; i < 96; i++) kept[i] = x[i];"                           \
    "  _Pragma(\"unroll\") for (int i = 0; i < 96; i++) x[i] = kept[95 - i]; }"

static char cache[] = "/tmp/kiln-nvrtc-XXXXXX";

static kiln_module compiled(const char *source) {
    kiln_module module = {source};
    kiln_cuda_compile(kiln_typical_target(kiln_scratch(), 90), 1, kiln_scratch(),
                      (kiln_module *[]){&module}, 1, NULL, NULL);
    return module;
}

static void each_cached_file(int (*action)(const char *path)) {
    glob_t files;
    EXPECT(!glob(kiln_format(kiln_scratch(), "%s/*/*", cache), 0, NULL, &files));
    for (size_t i = 0; i < files.gl_pathc; i++) action(files.gl_pathv[i]);
    globfree(&files);
}

static int cut_short(const char *path) { return truncate(path, 999); }

static void modules_get_code_or_a_reason(void) {
    kiln_module sound = compiled(SOUND), broken = compiled("undeclared x;");
    EXPECT(!memcmp(sound.code.data, "\177ELF", 4) && !sound.failure && !sound.spills);
    EXPECT(!broken.code.size && strstr(broken.failure, "undeclared"));
    EXPECT(compiled(CROWDED).spills);
}

static void a_damaged_cache_is_replaced(void) {
    kiln_bytes first = compiled(SOUND).code;
    each_cached_file(cut_short);
    for (int turn = 0; turn < 2; turn++) {
        kiln_bytes again = compiled(SOUND).code;
        EXPECT(again.size == first.size && !memcmp(again.data, first.data, first.size));
    }
    each_cached_file(remove);
}

static void find_for_hopper(void) {
    kiln_nvrtc_find(kiln_scratch(), kiln_typical_target(kiln_scratch(), 90));
}

static void a_wrong_setting_is_named(void) {
    kiln_error error;
    setenv("KILN_NVRTC", "/nowhere", 1);
    EXPECT(attempt(find_for_hopper, &error) == KILN_ERROR_DEVICE);
    EXPECT(strstr(error.message, "KILN_NVRTC=/nowhere"));
}

int main(void) {
    int failures = 0;
    if (attempt(find_for_hopper, NULL) == KILN_OK && mkdtemp(cache)) {
        setenv("KILN_CACHE_DIR", cache, 1);
        failures = RUN(modules_get_code_or_a_reason) + RUN(a_damaged_cache_is_replaced);
        char folder[sizeof cache + 16];
        snprintf(folder, sizeof folder, "%s/cubins-1", cache);
        rmdir(folder);
        rmdir(cache);
    } else {
        puts("skipped compiling: no NVRTC");
    }
    return failures + RUN(a_wrong_setting_is_named);
}
