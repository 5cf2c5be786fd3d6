/* Stands in for NVRTC, and accepts any source at once. */
#include "cuda/driver/entry_points.h"

#include <string.h>

#define DECLARE(type, name, parameters) __attribute__((visibility("default"))) type name parameters;
KILN_NVRTC_ENTRY_POINTS(DECLARE)

static const int architectures[] = {75, 80, 86, 90};
static const char code[] = "no code";

int nvrtcVersion(int *major, int *minor) { return *major = 13, *minor = 0; }
const char *nvrtcGetErrorString(int result) { return (void)result, ""; }
int nvrtcGetNumSupportedArchs(int *count) { return *count = sizeof architectures / sizeof(int), 0; }
int nvrtcGetSupportedArchs(int *to) { return memcpy(to, architectures, sizeof architectures), 0; }
int nvrtcDestroyProgram(void **program) { return *program = NULL, 0; }
int nvrtcGetProgramLogSize(void *program, size_t *size) { return (void)program, *size = 1, 0; }
int nvrtcGetProgramLog(void *program, char *to) { return (void)program, *to = '\0'; }
int nvrtcGetCUBINSize(void *program, size_t *size) { return (void)program, *size = sizeof code, 0; }
int nvrtcGetCUBIN(void *program, char *to) {
    return (void)program, memcpy(to, code, sizeof code), 0;
}

int nvrtcCreateProgram(void **program, const char *source, const char *name, int header_count,
                       const char *const *headers, const char *const *header_names) {
    (void)name, (void)header_count, (void)headers, (void)header_names;
    *program = (void *)source;
    return 0;
}

int nvrtcCompileProgram(void *program, int option_count, const char *const *options) {
    (void)program, (void)option_count, (void)options;
    return 0;
}
