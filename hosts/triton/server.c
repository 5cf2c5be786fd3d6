/* Triton's errors, log and element types in Kiln's terms. */
#include "server.h"

/* In the order of Triton's numbers. */
static const struct {
    kiln_dtype dtype;
    const char *name;
} types[] = {{0, NULL},
             {KILN_BOOL, "TYPE_BOOL"},
             {KILN_UINT8, "TYPE_UINT8"},
             {KILN_UINT16, "TYPE_UINT16"},
             {KILN_UINT32, "TYPE_UINT32"},
             {KILN_UINT64, "TYPE_UINT64"},
             {KILN_INT8, "TYPE_INT8"},
             {KILN_INT16, "TYPE_INT16"},
             {KILN_INT32, "TYPE_INT32"},
             {KILN_INT64, "TYPE_INT64"},
             {KILN_FLOAT16, "TYPE_FP16"},
             {KILN_FLOAT32, "TYPE_FP32"},
             {KILN_FLOAT64, "TYPE_FP64"},
             {0, NULL}, /* strings */
             {KILN_BFLOAT16, "TYPE_BF16"}};

enum { TYPE_COUNT = sizeof types / sizeof *types };

int triton_type_of(kiln_dtype dtype) {
    for (int type = 0; type < TYPE_COUNT; type++)
        if (types[type].dtype == dtype) return type;
    return 0;
}

const char *triton_type_name(kiln_dtype dtype) { return types[triton_type_of(dtype)].name; }

kiln_dtype triton_dtype_of(int type) {
    return type >= 0 && type < TYPE_COUNT ? types[type].dtype : 0;
}

bool triton_ok(triton_error *failure, kiln_error *error) {
    if (!failure) return true;
    host_fail(error, "%s", TRITONSERVER_ErrorMessage(failure));
    TRITONSERVER_ErrorDelete(failure);
    return false;
}

void triton_log(int level, const char *message) {
    if (!TRITONSERVER_LogIsEnabled(level)) return;
    triton_error *failure = TRITONSERVER_LogMessage(level, "kiln", 0, message);
    if (failure) TRITONSERVER_ErrorDelete(failure);
}

void triton_log_failure(triton_error *failure) {
    kiln_error error;
    if (!triton_ok(failure, &error)) triton_log(TRITON_LOG_WARNING, error.message);
}

triton_error *triton_error_of(const kiln_error *error) {
    bool is_callers = error->code == KILN_ERROR_ARGUMENT || error->code == KILN_ERROR_DATA;
    return TRITONSERVER_ErrorNew(is_callers ? TRITON_INVALID_ARGUMENT : TRITON_INTERNAL,
                                 error->message);
}
