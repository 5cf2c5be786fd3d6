#include "cuda/driver/streams.h"

enum { LEGACY_STREAM = 1, CAPTURE_IS_ACTIVE = 1 };

/* The driver would refuse too, but would spoil the caller's capture. */
void kiln_cuda_wait(kiln_device *device, void *stream) {
    if (kiln_cuda_capture_of(device, stream))
        kiln_raise(KILN_ERROR_ARGUMENT, "nothing can wait for a stream that is being captured "
                                        "into a CUDA graph; end the capture first");
    KILN_CU(cuStreamSynchronize, stream);
}

static void *create(kiln_device *device, kiln_arena *arena, unsigned flags) {
    void **event = kiln_cuda_owned(device, arena, kiln_cu.cuEventDestroy_v2);
    KILN_CU(cuEventCreate, event, flags);
    return *event;
}

void *kiln_cuda_create_event(kiln_device *device, kiln_arena *arena) {
    return create(device, arena, 0);
}

void *kiln_cuda_create_fence(kiln_device *device, kiln_arena *arena) {
    return create(device, arena, KILN_CU_EVENT_DISABLE_TIMING);
}

void *kiln_cuda_create_stream(kiln_device *device, kiln_arena *arena) {
    void **stream = kiln_cuda_owned(device, arena, kiln_cu.cuStreamDestroy_v2);
    KILN_CU(cuStreamCreate, stream, KILN_CU_STREAM_NON_BLOCKING);
    return *stream;
}

void kiln_cuda_record(kiln_device *device, void *event, void *stream) {
    (void)device;
    KILN_CU(cuEventRecord, event, stream);
}

double kiln_cuda_elapsed(kiln_device *device, void *start, void *end) {
    (void)device;
    float milliseconds = 0;
    KILN_CU(cuEventSynchronize, end);
    if (start) KILN_CU(cuEventElapsedTime, &milliseconds, start, end);
    return milliseconds;
}

bool kiln_cuda_has_passed(kiln_device *device, void *event) {
    (void)device;
    int result = kiln_cu.cuEventQuery(event);
    if (result != KILN_CUDA_ERROR_NOT_READY) kiln_cuda_check(result, "cuEventQuery");
    return !result;
}

void kiln_cuda_follow(kiln_device *device, void *event, void *stream) {
    (void)device;
    KILN_CU(cuStreamWaitEvent, stream, event, 0);
}

uint64_t kiln_cuda_capture_of(kiln_device *device, void *stream) {
    (void)device;
    if ((uintptr_t)stream <= LEGACY_STREAM) return 0; /* which cannot be captured */
    int status = 0;
    uint64_t id = 0;
    KILN_CU(cuStreamGetCaptureInfo_v2, stream, &status, &id, NULL, NULL, NULL);
    if (status > CAPTURE_IS_ACTIVE)
        kiln_raise(KILN_ERROR_DEVICE,
                   "an earlier error spoilt the capture of this stream; end it, and capture again");
    return status ? id + 1 : 0;
}

void kiln_cuda_call_after_graph(kiln_device *device, void *stream, kiln_callback *call,
                                void *user) {
    (void)device;
    void *object = NULL, *graph = NULL;
    int status = 0;
    int result =
        kiln_cu.cuUserObjectCreate(&object, user, call, 1, KILN_CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
    if (result) call(user);
    kiln_cuda_check(result, "cuUserObjectCreate");
    result = kiln_cu.cuStreamGetCaptureInfo_v2(stream, &status, NULL, &graph, NULL, NULL);
    if (!result)
        result = kiln_cu.cuGraphRetainUserObject(graph, object, 1, KILN_CU_GRAPH_USER_OBJECT_MOVE);
    if (result) kiln_cu.cuUserObjectRelease(object, 1);
    kiln_cuda_check(result, "cuGraphRetainUserObject");
}

void kiln_cuda_call_in_graph(kiln_device *device, void *stream, kiln_callback *call, void *user) {
    (void)device;
    KILN_CU(cuLaunchHostFunc, stream, call, user);
}
