// The GPU's threads as fibers. One cluster, or one cooperative grid, runs at a time, and a warp
// runs until it must wait, so warps drift as far apart as their barriers allow. Asynchronous copies
// and products happen as late as they may. A missing wait thus gives wrong numbers, and a wrong one
// a reported deadlock.
#pragma once

#include "interface.h"

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <string>
#include <vector>

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using Action = std::function<void()>;

// Work that has been issued but not yet waited for, in committed groups.
struct Pending {
    std::vector<Action> open;
    std::deque<std::vector<Action>> groups;

    void commit();
    void finish_all_but(size_t newest);
};

struct Barrier {
    int arrived = 0, votes = 0, result = 0;
    u64 generation = 0;
};

struct TransactionBarrier {
    int count, pending;
    int64_t bytes = 0;
    u32 phase = 0;
};

struct Block {
    HostIndex index;
    u32 rank;
    int alive;
    char *window;
    bool waited_for_grid = false;
    Barrier named[16];
    std::map<u32, TransactionBarrier> transaction_barriers;
};

struct Warp {
    u32 alive = 0, waiting = 0;
    void *offers[32];
    const char *operations[32];
    Pending products;
};

struct Thread {
    void *stack_pointer;
    Block *block;
    Warp *warp;
    u32 index;
    bool done = false;
    const char *waits_for = "";
    u64 cluster_generation = 0;
    Pending copies, stores;

    int lane() const { return index % 32; }
};

struct Launch {
    void (*enter)(const void *parameters);
    std::vector<char> parameters;
    HostIndex grid;
    u32 block, cluster, shared_bytes;
    bool overlaps, is_cooperative;

    u32 blocks_at_once() const { return is_cooperative ? grid.x : cluster; }
};

extern HostMachine machine;
extern Thread *self;

// The empty string, or what went wrong.
std::string run_grid(const Launch &launch);
[[noreturn]] void fault(const char *format, ...) __attribute__((format(printf, 1, 2)));

void note_progress();
void yield(const char *waits_for);
template <class Condition> void wait_until(const char *what, Condition condition) {
    while (!condition()) yield(what);
    note_progress();
}

// Waits for the lanes of `mask`, and has one of them act on what they all offer.
void converge(const char *operation, u32 mask, void *offer,
              const std::function<void(void *const *offers)> &act);
// `count` 0 means the whole block.
int named_barrier(u32 id, int count, bool waits, bool vote);
void cluster_arrive();
void cluster_wait();
// Runs once no thread can go on without it.
void defer(Action action);

// A shared address is an offset in a window, with one more than a peer's rank in its top byte.
Block &block_at(u32 address);
u32 peer_address(u32 address, u32 rank);
char *shared_at(Block &block, u32 address, size_t size, size_t alignment);
inline char *shared_at(u32 address, size_t size) {
    return shared_at(block_at(address), address, size, size);
}
char *in_peer(char *pointer, u32 rank);
u32 cluster_size();

void run_ptx(void **parsed, const char *text, HostOperand *operands);
