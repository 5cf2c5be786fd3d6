/* The part of Triton's back-end interface that Kiln uses. Its handles are opaque and the server
 * supplies the functions when it loads us, so the build needs nothing of Triton's. */
#ifndef KILN_TRITON_SERVER_H
#define KILN_TRITON_SERVER_H

#include "../shared/gpu.h"

enum { TRITON_MAJOR = 1, TRITON_MINOR = 19, TRITON_CONFIG_VERSION = 1 };
enum { TRITON_MEMORY_CPU = 0, TRITON_MEMORY_GPU = 2 };
enum { TRITON_KIND_CPU = 1, TRITON_KIND_GPU = 2 };
enum { TRITON_LOG_WARNING = 1, TRITON_LOG_VERBOSE = 3 };
enum { TRITON_INTERNAL = 1, TRITON_INVALID_ARGUMENT = 3 };
enum { TRITON_LAST_RESPONSE = 1, TRITON_RELEASE_ALL = 1 };

typedef struct triton_error triton_error; /* NULL for success */
typedef struct triton_message triton_message;
typedef struct triton_backend triton_backend;
typedef struct triton_model triton_model;
typedef struct triton_instance triton_instance;
typedef struct triton_request triton_request;
typedef struct triton_response triton_response;
typedef struct triton_input triton_input;
typedef struct triton_output triton_output;
typedef struct triton_state triton_state;

triton_error *TRITONSERVER_ErrorNew(int code, const char *message);
const char *TRITONSERVER_ErrorMessage(triton_error *);
void TRITONSERVER_ErrorDelete(triton_error *);
triton_error *TRITONSERVER_LogMessage(int level, const char *file, int line, const char *message);
bool TRITONSERVER_LogIsEnabled(int level);
triton_error *TRITONSERVER_MessageNewFromSerializedJson(triton_message **, const char *, size_t);
triton_error *TRITONSERVER_MessageSerializeToJson(triton_message *, const char **, size_t *);
triton_error *TRITONSERVER_MessageDelete(triton_message *);

triton_error *TRITONBACKEND_ApiVersion(uint32_t *major, uint32_t *minor);
triton_error *TRITONBACKEND_BackendConfig(triton_backend *, triton_message **borrowed);

triton_error *TRITONBACKEND_ModelBackend(triton_model *, triton_backend **);
triton_error *TRITONBACKEND_ModelVersion(triton_model *, uint64_t *);
triton_error *TRITONBACKEND_ModelRepository(triton_model *, int *kind, const char **folder);
triton_error *TRITONBACKEND_ModelConfig(triton_model *, uint32_t version, triton_message **);
triton_error *TRITONBACKEND_ModelSetConfig(triton_model *, uint32_t version, triton_message *);
triton_error *TRITONBACKEND_ModelAutoCompleteConfig(triton_model *, bool *);
triton_error *TRITONBACKEND_ModelState(triton_model *, void **);
triton_error *TRITONBACKEND_ModelSetState(triton_model *, void *);

triton_error *TRITONBACKEND_ModelInstanceModel(triton_instance *, triton_model **);
triton_error *TRITONBACKEND_ModelInstanceKind(triton_instance *, int *);
triton_error *TRITONBACKEND_ModelInstanceDeviceId(triton_instance *, int32_t *);
triton_error *TRITONBACKEND_ModelInstanceState(triton_instance *, void **);
triton_error *TRITONBACKEND_ModelInstanceSetState(triton_instance *, void *);
triton_error *TRITONBACKEND_ModelInstanceReportStatistics(triton_instance *, triton_request *,
                                                          bool succeeded, uint64_t start,
                                                          uint64_t run_start, uint64_t run_end,
                                                          uint64_t end);
triton_error *TRITONBACKEND_ModelInstanceReportBatchStatistics(triton_instance *, uint64_t rows,
                                                               uint64_t start, uint64_t run_start,
                                                               uint64_t run_end, uint64_t end);

triton_error *TRITONBACKEND_RequestInput(triton_request *, const char *name, triton_input **);
triton_error *TRITONBACKEND_RequestOutputCount(triton_request *, uint32_t *);
triton_error *TRITONBACKEND_RequestOutputName(triton_request *, uint32_t index, const char **);
triton_error *TRITONBACKEND_RequestRelease(triton_request *, uint32_t flags);
triton_error *TRITONBACKEND_InputProperties(triton_input *, const char **name, int *type,
                                            const int64_t **shape, uint32_t *rank, uint64_t *size,
                                            uint32_t *buffer_count);
triton_error *TRITONBACKEND_InputBuffer(triton_input *, uint32_t index, const void **data,
                                        uint64_t *size, int *memory, int64_t *device);

triton_error *TRITONBACKEND_ResponseNew(triton_response **, triton_request *);
triton_error *TRITONBACKEND_ResponseOutput(triton_response *, triton_output **, const char *name,
                                           int type, const int64_t *shape, uint32_t rank);
triton_error *TRITONBACKEND_OutputBuffer(triton_output *, void **data, uint64_t size, int *memory,
                                         int64_t *device);
triton_error *TRITONBACKEND_ResponseSend(triton_response *, uint32_t flags, triton_error *);
triton_error *TRITONBACKEND_StateNew(triton_state **, triton_request *, const char *name, int type,
                                     const int64_t *shape, uint32_t rank);
triton_error *TRITONBACKEND_StateBuffer(triton_state *, void **data, uint64_t size, int *memory,
                                        int64_t *device);
triton_error *TRITONBACKEND_StateUpdate(triton_state *);

/* What the server calls. */
KILN_API triton_error *TRITONBACKEND_Initialize(triton_backend *backend);
KILN_API triton_error *TRITONBACKEND_ModelInitialize(triton_model *handle);
KILN_API triton_error *TRITONBACKEND_ModelFinalize(triton_model *handle);
KILN_API triton_error *TRITONBACKEND_ModelInstanceInitialize(triton_instance *handle);
KILN_API triton_error *TRITONBACKEND_ModelInstanceFinalize(triton_instance *handle);
KILN_API triton_error *TRITONBACKEND_ModelInstanceExecute(triton_instance *handle,
                                                          triton_request **requests,
                                                          uint32_t count);

/* Deletes `failure`. Gives false once it has filled `error`. */
bool triton_ok(triton_error *failure, kiln_error *error);

/* For a failure that no caller can be told of. */
void triton_log_failure(triton_error *failure);
void triton_log(int level, const char *message);
triton_error *triton_error_of(const kiln_error *error);

/* Each gives 0 or NULL for a type that the other side lacks. */
int triton_type_of(kiln_dtype dtype);
const char *triton_type_name(kiln_dtype dtype);
kiln_dtype triton_dtype_of(int type);

#endif
