/* Errors, element types and tensors: what every other header uses. */
#ifndef KILN_TYPES_H
#define KILN_TYPES_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
#define KILN_EXTERN_C extern "C"
#else
#define KILN_EXTERN_C
#endif

#ifdef _WIN32
#define KILN_EXPORT KILN_EXTERN_C __declspec(dllexport)
#else
#define KILN_EXPORT KILN_EXTERN_C __attribute__((visibility("default")))
#endif

#if defined(_WIN32) && !defined(KILN_BUILDING_LIBRARY)
#define KILN_API KILN_EXTERN_C
#else
#define KILN_API KILN_EXPORT
#endif

typedef int32_t kiln_status;
enum {
    KILN_OK = 0,
    KILN_ERROR_ARGUMENT = 1,    /* a wrong name, type, shape or option from the caller */
    KILN_ERROR_FILE = 2,        /* a file cannot be read or written */
    KILN_ERROR_MODEL = 3,       /* the model is damaged or inconsistent */
    KILN_ERROR_UNSUPPORTED = 4, /* the model is valid, but Kiln cannot run it as asked */
    KILN_ERROR_PLAN = 5,        /* the plan is damaged, or is no plan */
    KILN_ERROR_DEVICE = 6,      /* the GPU, its driver or NVRTC is missing or failed */
    KILN_ERROR_MEMORY = 7,      /* out of host or device memory */
    KILN_ERROR_CANCELLED = 8,   /* a callback asked to stop */
    KILN_ERROR_INTERNAL = 9,    /* a fault in Kiln */
    KILN_ERROR_DATA = 10        /* a run met a bad index, a zero divisor or an FP16 overflow */
};

typedef struct {
    kiln_status code;
    char message[4092];
} kiln_error;

/* Element types, numbered as in ONNX. A bool or a 4-bit element takes one byte. */
typedef int32_t kiln_dtype;
enum {
    KILN_FLOAT32 = 1,
    KILN_UINT8 = 2,
    KILN_INT8 = 3,
    KILN_UINT16 = 4,
    KILN_INT16 = 5,
    KILN_INT32 = 6,
    KILN_INT64 = 7,
    KILN_BOOL = 9,
    KILN_FLOAT16 = 10,
    KILN_FLOAT64 = 11,
    KILN_UINT32 = 12,
    KILN_UINT64 = 13,
    KILN_BFLOAT16 = 16,
    KILN_FLOAT8_E4M3 = 17,
    KILN_FLOAT8_E5M2 = 19,
    KILN_UINT4 = 21,
    KILN_INT4 = 22
};

#define KILN_MAX_RANK 8

/* Where a tensor's data lives. On a CPU engine the two are the same. */
typedef int32_t kiln_memory;
enum { KILN_MEMORY_HOST = 0, KILN_MEMORY_DEVICE = 1 };

/* A dense row-major tensor. Where it describes a signature, an open size is -1 and data is NULL. */
typedef struct {
    kiln_dtype dtype;
    int32_t rank;
    int64_t shape[KILN_MAX_RANK];
    void *data;
    kiln_memory memory;
} kiln_tensor;

/* What an engine's input or output is, besides a tensor. */
enum {
    KILN_PORT_OPTIONAL = 1,       /* it may be absent */
    KILN_PORT_SEQUENCE = 2,       /* a sequence along the first axis, padded to its largest item */
    KILN_PORT_SEQUENCE_SIZES = 4, /* "NAME.sizes": for each item, 1 and then its true sizes */
    KILN_PORT_SEQUENCE_ITEM = 8,  /* "NAME.INDEX", of a sequence whose length is known */
    KILN_PORT_RANK_VARIES = 16    /* a run may leave out leading axes of the signature */
};

/* The library's version, such as "0.1.0". */
KILN_API const char *kiln_version(void);

/* NumPy's name for the type, such as "float32"; NULL if there is no such type. */
KILN_API const char *kiln_dtype_name(kiln_dtype dtype);

/* Bytes in one element; 0 if there is no such type. */
KILN_API size_t kiln_dtype_size(kiln_dtype dtype);

#endif
