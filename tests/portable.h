/* What the C tests need beyond standard C and base/. */
#pragma once

#include "base/os.h"
#include "base/text.h"

#include <stdio.h>
#include <stdlib.h>

#ifdef _WIN32
#include <direct.h>
#include <sys/utime.h>
#include <windows.h>

static inline void set_variable(const char *name, const char *value) { _putenv_s(name, value); }
#define utime _utime64
#define utimbuf __utimbuf64

static inline void sleep_ms(unsigned count) { Sleep(count); }

static inline double processor_seconds(void) {
    FILETIME start, end, kernel, user;
    GetProcessTimes(GetCurrentProcess(), &start, &end, &kernel, &user);
    return 1e-7 * ((double)kernel.dwLowDateTime + user.dwLowDateTime);
}
#else
#include <time.h>
#include <unistd.h>
#include <utime.h>

static inline void set_variable(const char *name, const char *value) { setenv(name, value, 1); }
static inline void sleep_ms(unsigned count) { usleep(1000 * count); }
static inline double processor_seconds(void) { return (double)clock() / CLOCKS_PER_SEC; }
#endif

/* Makes an empty folder in the working one. */
static inline bool make_own_folder(char *name, size_t size) {
    snprintf(name, size, "test-files-%.0f", 1e9 * kiln_seconds());
    return kiln_folder_make(name, true);
}
