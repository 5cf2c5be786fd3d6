#include "base/machine.h"

#include "base/matrix_unit.h"
#include "base/numbers.h"
#include "base/text.h"
#include "base/threads.h"
#include "base/windows/system.h"

#include <stdlib.h>
#include <string.h>

/* Takes `text`, and gives a copy that lasts as long as the process; one for each distinct text. */
static const char *kept(char *text) {
    static struct entry {
        struct entry *next;
        char *text;
    } * entries;
    static kiln_mutex lock;
    kiln_mutex_lock(&lock);
    struct entry *found = entries;
    while (found && strcmp(found->text, text) != 0) found = found->next;
    if (!found && (found = malloc(sizeof *found))) {
        *found = (struct entry){entries, text};
        entries = found;
        text = NULL;
    }
    kiln_mutex_unlock(&lock);
    free(text);
    return found ? found->text : NULL;
}

/* The process's own, since each C runtime in it has a copy that may be stale. */
const char *kiln_environment(const char *name) {
    wchar_t *key = kiln_to_utf16(name);
    DWORD size = key ? GetEnvironmentVariableW(key, NULL, 0) : 0;
    wchar_t *value = size ? calloc(size, sizeof *value) : NULL;
    DWORD length = value ? GetEnvironmentVariableW(key, value, size) : 0;
    char *text = length && length < size ? kiln_to_utf8(value) : NULL;
    free(value);
    free(key);
    return text ? kept(text) : NULL;
}

const char *kiln_system_cache_folder(kiln_arena *arena) {
    (void)arena;
    return kiln_environment("LOCALAPPDATA");
}

double kiln_seconds(void) {
    LARGE_INTEGER now, frequency;
    QueryPerformanceCounter(&now);
    QueryPerformanceFrequency(&frequency);
    return (double)now.QuadPart / (double)frequency.QuadPart;
}

static void free_pages(void *pages) { VirtualFree(pages, 0, MEM_RELEASE); }

/* Large pages need a privilege that users lack. */
void *kiln_pages(kiln_arena *arena, size_t size) {
    void *pages = VirtualAlloc(NULL, size ? size : 1, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
    if (!pages) kiln_raise(KILN_ERROR_MEMORY, "out of host memory (%zu bytes wanted)", size);
    kiln_arena_defer(arena, free_pages, pages);
    return pages;
}

const char *kiln_processor_name(kiln_arena *arena) {
    char name[256];
    DWORD size = sizeof name;
    if (RegGetValueA(HKEY_LOCAL_MACHINE, "HARDWARE\\DESCRIPTION\\System\\CentralProcessor\\0",
                     "ProcessorNameString", RRF_RT_REG_SZ, NULL, name, &size))
        return "CPU";
    size_t length = strlen(name);
    while (length && name[length - 1] == ' ') length--;
    return kiln_string(arena, name, length);
}

/* The second figure is what may yet be committed, which a job's limit lowers. */
size_t kiln_available_memory(void) {
    MEMORYSTATUSEX status = {.dwLength = sizeof status};
    GlobalMemoryStatusEx(&status);
    return (size_t)kiln_min((int64_t)status.ullAvailPhys, (int64_t)status.ullAvailPageFile);
}

/* A mask covers one group of up to 64 cores, which is where Windows 10 keeps a process. */
int kiln_core_count(void) {
    DWORD_PTR allowed = 0, all;
    GetProcessAffinityMask(GetCurrentProcess(), &allowed, &all);
    int64_t machine = GetActiveProcessorCount(ALL_PROCESSOR_GROUPS);
    int64_t cores = allowed ? __builtin_popcountll(allowed) : machine;
    JOBOBJECT_CPU_RATE_CONTROL_INFORMATION rate;
    const DWORD capped = JOB_OBJECT_CPU_RATE_CONTROL_ENABLE | JOB_OBJECT_CPU_RATE_CONTROL_HARD_CAP;
    if (QueryInformationJobObject(NULL, JobObjectCpuRateControlInformation, &rate, sizeof rate,
                                  NULL) &&
        rate.ControlFlags == capped)
        cores = kiln_min(cores, kiln_ceil_div(machine * rate.CpuRate, 10000));
    return (int)kiln_max(cores, 1);
}

bool kiln_system_has_arm_dot_product(void) {
    enum { ARM_DOT_PRODUCT = 43 };
    return IsProcessorFeaturePresent(ARM_DOT_PRODUCT);
}

/* Where Windows lists the tiles' state, it gives a thread room for it on first use. */
bool kiln_system_grants_matrix_unit(void) {
    enum { TILE_STATE = 1 << 17 | 1 << 18 };
    return (GetEnabledXStateFeatures() & TILE_STATE) == TILE_STATE;
}
