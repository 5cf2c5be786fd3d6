/* Compiles modules in parallel, through a cache on disk. */
#include "base/machine.h"
#include "base/map.h"
#include "base/numbers.h"
#include "cuda/driver/nvrtc.h"
#include "cuda/kernel.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <stdlib.h>

enum { TRIVIAL_SPILL_BYTES = 64, CACHE_BYTES = 512 << 20 };
/* NVRTC parses under one lock, for a sixth of its time or more. A further instance takes about as
 * long to load as a few modules do to parse. */
enum { THREADS_PER_NVRTC = 5, MODULES_PER_NVRTC = 24 };
/* Modules go in order, so that the first can be timed meanwhile. Only the last few for each thread
 * go hardest first, so that the threads end together. */
enum { SORTED_PER_THREAD = 4 };

typedef KILN_LIST(const char *) strings;

typedef struct {
    kiln_module *module;
    kiln_arena *arena; /* its own, since another thread fills it */
    size_t effort;
    const char *name; /* in the cache */
    atomic_bool is_done;
} task;

typedef struct {
    kiln_nvrtc nvrtc;
    size_t instances;
    strings options, header_names, header_texts;
    uint64_t recipe; /* the hash of everything but the source that decides the code */
    const char *cache_folder, *dump_folder;
    task *tasks;
    KILN_LIST(task *) uncached;
    size_t count, ready;
    atomic_size_t done;
    atomic_bool cache_grew;
    uintptr_t caller;
    void (*tick)(void *user, size_t done, size_t ready);
    void *user;
} batch;

/* A cache file is this header, the log and the cubin, which is empty if the source was refused.
 * The folder's name carries the format's version. */
typedef struct {
    uint64_t checksum, log_size;
} cache_header;

typedef struct {
    const char *log;
    kiln_bytes code;
} outcome;

static uint64_t checksum(const char *name, kiln_bytes log, kiln_bytes code) {
    return kiln_hash(code.data, code.size,
                     kiln_hash(log.data, log.size, kiln_hash(name, strlen(name), 0)));
}

static const char *cache_path(const batch *work, const char *name) {
    return kiln_format(kiln_scratch(), "%s/%s", work->cache_folder, name);
}

static bool read_cache(const batch *work, const char *name, outcome *result) {
    if (!work->cache_folder) return false;
    kiln_bytes file = kiln_cache_read(kiln_scratch(), cache_path(work, name));
    cache_header header;
    if (file.size < sizeof header) return false;
    memcpy(&header, file.data, sizeof header);
    if (header.log_size > file.size - sizeof header) return false;
    kiln_bytes log = {(const char *)file.data + sizeof header, header.log_size};
    kiln_bytes code = {(const char *)log.data + log.size, file.size - sizeof header - log.size};
    *result = (outcome){kiln_string(kiln_scratch(), log.data, log.size), code};
    return header.checksum == checksum(name, log, code);
}

static void write_cache(batch *work, const char *name, outcome result) {
    if (!work->cache_folder) return;
    kiln_bytes log = {result.log, strlen(result.log)};
    cache_header header = {checksum(name, log, result.code), log.size};
    kiln_bytes pieces[] = {{&header, sizeof header}, log, result.code};
    if (kiln_cache_write(cache_path(work, name), pieces, KILN_COUNT(pieces)))
        work->cache_grew = true;
}

typedef struct {
    const kiln_nvrtc *nvrtc;
    const strings *options;
    void *handle;
    int result;
} nvrtc_program;

/* Left free, NVRTC up to 13.0 ends the process if a signal comes during its first program. It reads
 * PTX's decimals by the host's locale, which 11.8 changes, and 13.5 lifts a limit on processor
 * time. */
static void compile_confined(void *user) {
    nvrtc_program *program = user;
    program->result = program->nvrtc->nvrtcCompileProgram(
        program->handle, (int)program->options->count, program->options->items);
}

static void destroy_program(void *resource) {
    nvrtc_program *program = resource;
    if (program->handle) program->nvrtc->nvrtcDestroyProgram(&program->handle);
}

static void check(const kiln_nvrtc *nvrtc, int result, const char *log) {
    if (result)
        kiln_raise(KILN_ERROR_DEVICE,
                   "NVRTC (%s) failed with %s; `kiln doctor` looks for the cause\n%s", nvrtc->path,
                   nvrtc->nvrtcGetErrorString(result), log);
}

static outcome run_nvrtc(const batch *work, const kiln_nvrtc *nvrtc, const char *source) {
    nvrtc_program *program = KILN_NEW(kiln_scratch(), nvrtc_program, 1);
    *program = (nvrtc_program){nvrtc, &work->options};
    kiln_arena_defer(kiln_scratch(), destroy_program, program);
    check(nvrtc,
          nvrtc->nvrtcCreateProgram(&program->handle, source, "stub.cu",
                                    (int)work->header_names.count, work->header_texts.items,
                                    work->header_names.items),
          "");
    kiln_library_call_confined(nvrtc->library, compile_confined, program);
    size_t size = 0;
    check(nvrtc, nvrtc->nvrtcGetProgramLogSize(program->handle, &size), "");
    char *log = kiln_alloc(kiln_scratch(), size + 1, 1);
    check(nvrtc, nvrtc->nvrtcGetProgramLog(program->handle, log), "");
    if (program->result == KILN_NVRTC_ERROR_COMPILATION) return (outcome){log};
    check(nvrtc, program->result, log);
    check(nvrtc, nvrtc->nvrtcGetCUBINSize(program->handle, &size), log);
    char *code = kiln_alloc(kiln_scratch(), size, 1);
    check(nvrtc, nvrtc->nvrtcGetCUBIN(program->handle, code), log);
    return (outcome){log, {code, size}};
}

static bool spills(const char *log) {
    for (const char *at = log; (at = strstr(at, "bytes stack frame,")); at++)
        if (strtol(strchr(at, ',') + 1, NULL, 10) > TRIVIAL_SPILL_BYTES) return true;
    return false;
}

static void dump(const batch *work, const char *name, const char *extension, kiln_bytes content) {
    kiln_file_write(kiln_format(kiln_scratch(), "%s/%.16s.%s", work->dump_folder, name, extension),
                    &content, 1, false);
}

static void finish(batch *work, task *job, outcome result) {
    kiln_module *module = job->module;
    if (work->dump_folder) {
        dump(work, job->name, "cu", (kiln_bytes){module->source, strlen(module->source)});
        dump(work, job->name, "log", (kiln_bytes){result.log, strlen(result.log)});
        dump(work, job->name, "cubin", result.code);
    }
    /* With a C75xx note, ptxas has serialised the wgmma pipeline or ignored a register request. */
    if (!result.code.size || strstr(result.log, "(C75"))
        module->failure = kiln_format(job->arena, "%s", result.log);
    else
        module->code = (kiln_bytes){kiln_copy(job->arena, result.code.data, result.code.size, 1),
                                    result.code.size};
    module->is_refused = !result.code.size;
    module->spills = spills(result.log);
    job->is_done = true;
    work->done++;
}

static void report(batch *work) {
    if (!work->tick || kiln_thread_id() != work->caller) return;
    while (work->ready < work->count && work->tasks[work->ready].is_done) work->ready++;
    work->tick(work->user, work->done, work->ready);
}

static void recall_task(void *user, size_t index) {
    batch *work = user;
    task *job = &work->tasks[index];
    const char *source = job->module->source;
    size_t length = strlen(source);
    job->name = kiln_format(job->arena, "%016" PRIx64 "%016" PRIx64,
                            kiln_hash(source, length, work->recipe),
                            kiln_hash(source + 1, length, work->recipe));
    outcome result;
    if (read_cache(work, job->name, &result)) finish(work, job, result);
}

static void compile_task(void *user, size_t index) {
    batch *work = user;
    task *job = work->uncached.items[index];
    kiln_nvrtc nvrtc = kiln_nvrtc_instance(&work->nvrtc, index % work->instances);
    outcome result = run_nvrtc(work, &nvrtc, job->module->source);
    write_cache(work, job->name, result);
    finish(work, job, result);
    report(work);
}

static void choose_recipe(batch *work, kiln_arena *arena, const kiln_target *target) {
    int version = work->nvrtc.version;
    bool is_specific = kiln_target_has(target, KILN_HAS_WGMMA); /* to this one architecture */
    KILN_PUSH(arena, &work->options,
              kiln_format(arena, "-arch=sm_%d%s", target->sm, is_specific ? "a" : ""));
    KILN_PUSH(arena, &work->options, "-std=c++17");
    KILN_PUSH(arena, &work->options, "-default-device");
    KILN_PUSH(arena, &work->options, "--ptxas-options=-v");
    if (version >= 12040) KILN_PUSH(arena, &work->options, "-minimal");
    if (version >= 12090) KILN_PUSH(arena, &work->options, "-no-cache");
    for (const kiln_cuda_file *file = kiln_cuda_files; file->name; file++) {
        KILN_PUSH(arena, &work->header_names, file->name);
        KILN_PUSH(arena, &work->header_texts, file->text);
    }
    work->recipe = (uint64_t)version;
    const strings *parts[] = {&work->options, &work->header_names, &work->header_texts};
    for (size_t i = 0; i < KILN_COUNT(parts); i++)
        KILN_EACH (text, parts[i]) work->recipe = kiln_hash(*text, strlen(*text), work->recipe);
}

/* A guess: the length of the stub and of the files that it names. */
static size_t effort_of(const char *source) {
    size_t effort = strlen(source);
    for (const kiln_cuda_file *file = kiln_cuda_files; file->name; file++)
        if (strstr(source, file->name)) effort += strlen(file->text);
    return effort;
}

static int hardest_first(const void *a, const void *b) {
    size_t left = (*(task *const *)a)->effort, right = (*(task *const *)b)->effort;
    return (left < right) - (left > right);
}

static void compile_uncached(batch *work, kiln_arena *arena, int threads) {
    for (size_t i = 0; i < work->count; i++)
        if (!work->tasks[i].is_done) KILN_PUSH(arena, &work->uncached, &work->tasks[i]);
    int64_t count = (int64_t)work->uncached.count;
    if (!count) return;
    if (threads <= 0) threads = kiln_core_count();
    int64_t sorted = kiln_min(count, (int64_t)threads * SORTED_PER_THREAD);
    qsort((void *)(work->uncached.items + count - sorted), (size_t)sorted, sizeof(task *),
          hardest_first);
    int64_t wanted = kiln_min(kiln_ceil_div(threads, THREADS_PER_NVRTC), count / MODULES_PER_NVRTC);
    work->instances = (size_t)kiln_max(1, kiln_min(wanted, 1 + KILN_MOST_LIBRARY_COPIES));
    kiln_parallel(threads, (size_t)count, compile_task, work);
}

int kiln_cuda_compile(const kiln_target *target, int threads, kiln_arena *arena,
                      kiln_module *const *modules, size_t count,
                      void (*tick)(void *user, size_t done, size_t ready), void *user) {
    kiln_arena *scratch = kiln_arena_create(kiln_scratch());
    batch work = {.count = count, .caller = kiln_thread_id(), .tick = tick, .user = user};
    work.nvrtc = kiln_nvrtc_find(scratch, target);
    work.tasks = KILN_NEW(scratch, task, count);
    for (size_t i = 0; i < count; i++)
        work.tasks[i] = (task){modules[i], kiln_arena_create(arena), effort_of(modules[i]->source)};
    choose_recipe(&work, scratch, target);
    work.cache_folder = kiln_cache_folder(scratch, "cubins-1");
    work.dump_folder = kiln_environment("KILN_DUMP_KERNELS");
    if (work.dump_folder) kiln_folder_make(work.dump_folder, false);
    kiln_parallel(threads, count, recall_task, &work);
    compile_uncached(&work, scratch, threads);
    if (work.cache_grew) kiln_cache_trim(work.cache_folder, CACHE_BYTES);
    report(&work);
    kiln_arena_destroy(scratch);
    return work.nvrtc.version;
}
