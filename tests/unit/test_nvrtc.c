#include "cuda/driver/nvrtc.h"
#include "cuda/kernel.h"
#include "expect.h"
#include "portable.h"

#include <string.h>

#define SOUND "extern \"C\" __global__ void kernel(float *x) { x[threadIdx.x] *= 2; }"
#define CROWDED                                                                                    \
    "extern \"C\" __global__ void __launch_bounds__(1024, 2) kernel(volatile float *x) {"          \
    "  float kept[96];"                                                                            \
    "  _Pragma(\"unroll\") for (int i = 0; i < 96; i++) kept[i] = x[i];"                           \
    "  _Pragma(\"unroll\") for (int i = 0; i < 96; i++) x[i] = kept[95 - i]; }"

static char cache[64];

static void make_cache(void) {
    EXPECT(make_own_folder(cache, sizeof cache));
    set_variable("KILN_CACHE_DIR", cache);
}

static void remove_cache(void) {
    kiln_paths files = kiln_paths_matching(kiln_scratch(), cache, "*/*");
    KILN_EACH (file, &files) EXPECT(kiln_file_remove(*file));
    EXPECT(!rmdir(kiln_format(kiln_scratch(), "%s/cubins-1", cache)) && !rmdir(cache));
}

static kiln_module compiled(const char *source) {
    kiln_module module = {source};
    kiln_cuda_compile(kiln_typical_target(kiln_scratch(), 90), 1, kiln_scratch(),
                      (kiln_module *[]){&module}, 1, NULL, NULL);
    return module;
}

static void modules_get_code_or_a_reason(void) {
    kiln_module sound = compiled(SOUND), broken = compiled("undeclared x;");
    EXPECT(!memcmp(sound.code.data, "\177ELF", 4) && !sound.failure && !sound.spills);
    EXPECT(!broken.code.size && strstr(broken.failure, "undeclared"));
    EXPECT(compiled(CROWDED).spills);
}

static void a_damaged_cache_is_replaced(void) {
    kiln_bytes first = compiled(SOUND).code;
    kiln_paths files = kiln_paths_matching(kiln_scratch(), cache, "*/*");
    EXPECT(files.count);
    KILN_EACH (file, &files) {
        kiln_bytes whole = kiln_file_read(kiln_scratch(), *file);
        kiln_file_write(*file, &(kiln_bytes){whole.data, whole.size / 2}, 1, false);
    }
    for (int turn = 0; turn < 2; turn++) {
        kiln_bytes again = compiled(SOUND).code;
        EXPECT(again.size == first.size && !memcmp(again.data, first.data, first.size));
    }
}

static void find_for_hopper(void) {
    kiln_nvrtc_find(kiln_scratch(), kiln_typical_target(kiln_scratch(), 90));
}

static void a_wrong_setting_is_named(void) {
    kiln_error error;
    set_variable("KILN_NVRTC", "/nowhere");
    EXPECT(attempt(find_for_hopper, &error) == KILN_ERROR_DEVICE);
    EXPECT(strstr(error.message, "KILN_NVRTC=/nowhere"));
}

int main(void) {
    int failures = 0;
    if (attempt(find_for_hopper, NULL) == KILN_OK) {
        failures += RUN(make_cache);
        failures += RUN(modules_get_code_or_a_reason) + RUN(a_damaged_cache_is_replaced);
        failures += RUN(remove_cache);
    } else {
        puts("skipped compiling: no NVRTC");
    }
    return failures + RUN(a_wrong_setting_is_named);
}
