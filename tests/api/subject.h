/* The model that test_c_api.py writes, and its right answers, which are small integers:
 *     y[n,16] = relu(relu(x W) W) W,    and optionally where = NonZero(the first column of x > 0)
 */
#pragma once

#include "kiln/kiln.h"

#include <stdbool.h>

enum { WIDTH = 16, MOST_ROWS = 64, MOST_ELEMENTS = WIDTH * MOST_ROWS };

extern const char *model_path, *device_name;
extern _Thread_local kiln_error error;

_Noreturn void fail(const char *file, int line, const char *condition);
#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))
#define OK(call) CHECK((call) == KILN_OK)

kiln_status make_config(kiln_config **config);
kiln_status try_build(kiln_engine **engine);
kiln_engine *build_engine(void);

void fill_input(float *x, int rows, int seed);
kiln_status set_input(kiln_context *context, const float *x, int rows, kiln_memory memory);
bool is_right(const float *x, const float *y, int rows);

/* Runs from host memory, and checks both outputs unless the run fails. */
kiln_status run_and_check(kiln_context *context, int rows, int seed);

/* Fails every `stride`th allocation of `life` in turn. It must give an error, and leak nothing. */
void fail_each_allocation(kiln_status (*life)(void), int stride);

/* Room for the C library's caches, which is far less than a leak on every turn. */
enum { HEAP_NOISE = 64 << 10 };

/* In use: the library's part of the heap, the whole heap, and all the address space. */
size_t library_bytes(void);
size_t host_bytes(void);
size_t mapped_bytes(void);
/* In use on the GPU; 0 on the CPU. */
size_t device_bytes(void);
