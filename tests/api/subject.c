#include "subject.h"

#include "base/arena.h"

#include <malloc.h>
#include <math.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef _WIN32
#include <windows.h>
#define malloc_usable_size(memory) ((memory) ? _msize(memory) : 0)
#define loaded_driver() GetModuleHandleW(L"nvcuda.dll")
#define dlsym (void *)GetProcAddress
#else
#include <dlfcn.h>
#include <unistd.h>
#define loaded_driver() dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD)
#endif

const char *model_path, *device_name;
_Thread_local kiln_error error;

void fail(const char *file, int line, const char *condition) {
    fprintf(stderr, "%s:%d: %s\nlast error: %s\n", file, line, condition, error.message);
    fflush(stdout);
    _Exit(1);
}

kiln_status make_config(kiln_config **config) {
    const char *const options[][2] = {{"device", device_name},
                                      {"shape", "x=0x16,8x16,64x16"},
                                      {"threads", "2"},
                                      {"optimization-level", "0"}};
    kiln_status status = kiln_config_create(config, &error);
    for (size_t i = 0; !status && i < sizeof options / sizeof *options; i++)
        status = kiln_config_set(*config, options[i][0], options[i][1], &error);
    return status;
}

kiln_status try_build(kiln_engine **engine) {
    kiln_config *config = NULL;
    kiln_network *network = NULL;
    kiln_status status = make_config(&config);
    if (!status) status = kiln_network_read(model_path, NULL, &network, &error);
    if (!status) status = kiln_build(network, config, engine, &error);
    kiln_network_release(network);
    kiln_config_release(config);
    return status;
}

kiln_engine *build_engine(void) {
    kiln_engine *engine = NULL;
    OK(try_build(&engine));
    return engine;
}

void fill_input(float *x, int rows, int seed) {
    for (int i = 0; i < rows * WIDTH; i++) x[i] = (float)((i * 7 + i / WIDTH + seed) % 5 - 2);
}

kiln_status set_input(kiln_context *context, const float *x, int rows, kiln_memory memory) {
    kiln_tensor tensor = {KILN_FLOAT32, 2, {rows, WIDTH}, (void *)x, memory};
    return kiln_context_set_input(context, "x", &tensor, &error);
}

static void multiply(float *row, bool relu) {
    float product[WIDTH] = {0};
    for (int i = 0; i < WIDTH * WIDTH; i++)
        product[i % WIDTH] += row[i / WIDTH] * (float)(i % 7 - 3);
    for (int i = 0; i < WIDTH; i++) row[i] = relu ? fmaxf(product[i], 0) : product[i];
}

bool is_right(const float *x, const float *y, int rows) {
    for (size_t start = 0; start < (size_t)rows * WIDTH; start += WIDTH) {
        float row[WIDTH];
        memcpy(row, x + start, sizeof row);
        for (int layer = 0; layer < 3; layer++) multiply(row, layer < 2);
        for (size_t i = 0; i < WIDTH; i++)
            if (row[i] != y[start + i]) return false;
    }
    return true;
}

kiln_status run_and_check(kiln_context *context, int rows, int seed) {
    float x[MOST_ELEMENTS];
    fill_input(x, rows, seed);
    kiln_status status = set_input(context, x, rows, KILN_MEMORY_HOST);
    if (!status) status = kiln_context_run(context, &error);
    if (status) return status;
    kiln_tensor y, where;
    OK(kiln_context_get_output(context, "y", &y, &error));
    CHECK(y.shape[0] == rows && is_right(x, y.data, rows));
    if (kiln_context_get_output(context, "where", &where, NULL)) return KILN_OK;
    int64_t found = 0;
    for (int64_t row = 0; row < rows; row++)
        if (x[row * WIDTH] > 0)
            CHECK(found < where.shape[1] && ((int64_t *)where.data)[found++] == row);
    CHECK(found == where.shape[1]);
    return KILN_OK;
}

/* The linker sends the library's calls here, but not those of the C library or the driver. */
// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp,readability-identifier-naming)
void *__real_calloc(size_t count, size_t size), *__wrap_calloc(size_t count, size_t size);
void __real_free(void *memory), __wrap_free(void *memory);

static atomic_size_t held;

void *__wrap_calloc(size_t count, size_t size) {
    void *memory = __real_calloc(count, size);
    atomic_fetch_add_explicit(&held, malloc_usable_size(memory), memory_order_relaxed);
    return memory;
}

void __wrap_free(void *memory) {
    atomic_fetch_sub_explicit(&held, malloc_usable_size(memory), memory_order_relaxed);
    __real_free(memory);
}
// NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp,readability-identifier-naming)

size_t library_bytes(void) { return held; }

void fail_each_allocation(kiln_status (*life)(void), int stride) {
    OK(life());
    size_t before = library_bytes(), heap = host_bytes(), device = device_bytes();
    long nth = 1;
    for (bool is_reached = true; is_reached; nth += stride) {
        kiln_fail_allocation(nth);
        kiln_status status = life(); /* a failure inside a cache is no error */
        is_reached = kiln_fail_allocation(0) <= 0;
        CHECK(!status ||
              (status == KILN_ERROR_MEMORY && strstr(error.message, "out of host memory")));
        CHECK(library_bytes() == before);
    }
    printf("%ld allocations; growth in bytes: heap %td, device %td\n", nth,
           (ptrdiff_t)(host_bytes() - heap), (ptrdiff_t)(device_bytes() - device));
    /* A driver's heap moves by itself, and a card's free memory with other processes. */
    CHECK(nth > 100 && (device || host_bytes() < heap + HEAP_NOISE));
}

#ifdef _WIN32
size_t mapped_bytes(void) {
    MEMORY_BASIC_INFORMATION region;
    size_t bytes = 0;
    for (char *at = NULL; VirtualQuery(at, &region, sizeof region); at += region.RegionSize)
        if (region.State != MEM_FREE) bytes += region.RegionSize;
    return bytes;
}

size_t host_bytes(void) {
    size_t bytes = 0;
    for (_HEAPINFO block = {0}; _heapwalk(&block) == _HEAPOK;)
        if (block._useflag == _USEDENTRY) bytes += block._size;
    return bytes;
}
#else
size_t mapped_bytes(void) {
    char pages[32];
    FILE *file = fopen("/proc/self/statm", "r");
    CHECK(file && fgets(pages, sizeof pages, file) && !fclose(file));
    return strtoul(pages, NULL, 10) * (size_t)sysconf(_SC_PAGESIZE);
}

size_t host_bytes(void) {
    struct mallinfo2 heap = mallinfo2();
    return heap.uordblks + heap.hblkhd;
}
#endif

size_t device_bytes(void) {
    void *driver = loaded_driver(), *context = NULL;
    if (!driver) return 0;
    size_t unused = 0, total = 0;
    CHECK(!((int (*)(void **, int))dlsym(driver, "cuDevicePrimaryCtxRetain"))(&context, 0));
    CHECK(!((int (*)(void *))dlsym(driver, "cuCtxPushCurrent_v2"))(context));
    CHECK(!((int (*)(size_t *, size_t *))dlsym(driver, "cuMemGetInfo_v2"))(&unused, &total));
    CHECK(!((int (*)(void **))dlsym(driver, "cuCtxPopCurrent_v2"))(&context));
    return total - unused;
}
