// What the double's entry points share. Work is done at once, though a test may have the
// streams pretend to be busy.
#pragma once

#include "machine.h"
#include "system.h"

#include <mutex>

enum {
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_IMAGE = 200,
    INVALID_CONTEXT = 201,
    ILLEGAL_STATE = 401,
    NOT_FOUND = 500,
    NOT_READY = 600,
    LAUNCH_FAILED = 719,
    NOT_SUPPORTED = 801,
    CAPTURE_UNSUPPORTED = 900,
    CAPTURE_INVALIDATED = 901,
    CAPTURE_UNJOINED = 904,
    CAPTURE_ISOLATION = 905,
    CAPTURE_IMPLICIT = 906,
    CAPTURED_EVENT = 907
};

struct Card {
    int driver, sm, multiprocessors, shared_bytes;
};
const Card &card();

struct Module {
    void *library;
    std::filesystem::path folder; // of its file, where a loaded one cannot be removed
    void (*enter)(const void *);
    size_t parameter_bytes;
    u64 number;
    u32 most_shared_bytes = 48 << 10, largest_cluster = 8;
    int carveout = -1;
};

extern std::recursive_mutex driver_lock;

// Keeps the reason for cuGetErrorString, and returns `code`.
int refuse(int code, const std::string &reason);
// A failed kernel spoils the context for good.
extern bool is_spoilt;
int check_context();

#define ENTER()                                                                                    \
    std::lock_guard held(driver_lock);                                                             \
    if (int refusal = check_context()) return refusal
#define REQUIRE(condition)                                                                         \
    if (!(condition)) return refuse(INVALID_VALUE, std::string(__func__) + " needs " #condition)

// For a call that is "potentially unsafe": spoils the captures that prohibit it to this thread.
int check_unsafe(const char *call);
#define UNSAFE()                                                                                   \
    if (int refusal = check_unsafe(__func__)) return refusal

// Whether a kernel's module is still loaded. Each has a number of its own, for ever.
bool is_loaded(u64 module);

// Whether the bytes lie within one allocation of the card's.
bool is_allocated(const void *start, size_t size);
// False if they begin in one and run out of it.
bool stays_in_allocation(const void *start, size_t size);
