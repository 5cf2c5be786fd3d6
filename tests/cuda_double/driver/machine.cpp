#include "machine.h"

#include "system.h"

#include <csignal>
#include <cstdarg>
#include <cstring>

// Saves the registers that a call preserves on this stack, and takes them from another.
extern "C" __attribute__((sysv_abi)) void switch_stacks(void **from, void *to);
asm(".text\nswitch_stacks:\n"
    "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
    "mov %rsp, (%rdi); mov %rsi, %rsp\n"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret\n");

Thread *self;

namespace {

constexpr size_t STACK_BYTES = (256 << 10) + 320, PAGE = 4096;
constexpr size_t WINDOW_BYTES = 512 << 10, STATIC_START = 256 << 10, MOST_STATIC = 48 << 10;
constexpr int POISON = 0xFF; // NaN in every float type

struct Grid {
    const Launch &launch;
    const void *parameters;
    std::vector<Block> blocks;
    std::vector<Warp> warps;
    std::vector<Thread> threads;
    std::deque<Action> deferred;
    std::map<const void *, size_t> static_offsets;
    size_t static_bytes = 0;
    int alive = 0;
    Barrier cluster_barrier;
    u64 progress = 0;
    void *scheduler;
    std::string failure;
} * grid;

struct Stop {};

// Pieces of one size, mapped 16 at a time as they are first wanted.
template <size_t BYTES> char *piece_at(size_t index) {
    static std::vector<char *> maps;
    while (maps.size() <= index / 16) maps.push_back(map_pages(16 * BYTES));
    return maps[index / 16] + index % 16 * BYTES;
}

char *window_of(u32 rank) { return piece_at<WINDOW_BYTES>(rank); }

void release_if_complete(Barrier &barrier, int count) {
    if (!barrier.arrived || barrier.arrived < count) return;
    barrier = {0, 0, barrier.votes, barrier.generation + 1};
}

[[noreturn]] __attribute__((sysv_abi)) void thread_main() {
    grid->launch.enter(grid->parameters);
    if (!self->stores.open.empty() || !self->stores.groups.empty())
        fault("the thread ended before its bulk stores had read shared memory");
    self->done = true;
    self->warp->alive &= ~(1u << self->lane());
    release_if_complete(self->block->named[0], --self->block->alive);
    release_if_complete(grid->cluster_barrier, --grid->alive);
    note_progress();
    yield("");
    abort();
}

void *new_stack(size_t slot) {
    char *stacks = piece_at<64 * STACK_BYTES>(slot / 64);
    void **top = reinterpret_cast<void **>(stacks + (slot % 64 + 1) * STACK_BYTES);
    top[-2] = reinterpret_cast<void *>(thread_main);
    return top - 8;
}

void start_cluster(HostIndex first) {
    const Launch &launch = grid->launch;
    size_t warps = (launch.block + 31) / 32;
    grid->blocks.assign(launch.blocks_at_once(), {});
    grid->warps.resize(launch.blocks_at_once() * warps);
    grid->threads.resize(launch.blocks_at_once() * launch.block);
    grid->alive = grid->threads.size();
    grid->cluster_barrier = {};
    for (u32 rank = 0; rank < launch.blocks_at_once(); rank++) {
        Block &block = grid->blocks[rank];
        block = {{first.x + rank, first.y, first.z}, rank, (int)launch.block, window_of(rank)};
        memset(block.window + HOST_DYNAMIC_SHARED_START, POISON, launch.shared_bytes);
        memset(block.window + STATIC_START, POISON, grid->static_bytes);
        for (u32 i = 0; i < launch.block; i++) {
            size_t slot = rank * launch.block + i;
            Thread &thread = grid->threads[slot];
            thread.stack_pointer = new_stack(slot);
            thread.block = &block;
            thread.warp = &grid->warps[rank * warps + i / 32];
            thread.warp->alive |= 1u << i % 32;
            thread.index = i;
            thread.done = false;
            thread.copies.open.clear();
            thread.copies.groups.clear();
        }
    }
}

void resume(Thread &thread) {
    self = &thread;
    machine.thread = {thread.index, 0, 0};
    machine.block = thread.block->index;
    machine.shared_window = thread.block->window;
    switch_stacks(&grid->scheduler, thread.stack_pointer);
    self = nullptr;
    if (!grid->failure.empty()) throw Stop();
}

// False if none of its threads could do anything.
bool run_warp(Thread *first, size_t count) {
    u64 start = grid->progress, before;
    // A warp that polls memory always seems to get on.
    u64 rounds_left = grid->launch.is_cooperative ? 16 : UINT64_MAX;
    do {
        before = grid->progress;
        for (Thread *thread = first; thread < first + count; thread++)
            if (!thread->done) resume(*thread);
    } while (grid->progress != before && first->warp->alive && --rounds_left);
    return grid->progress != start;
}

[[noreturn]] void report_deadlock() {
    std::string report;
    const Thread *previous = nullptr;
    for (const Thread &thread : grid->threads) {
        if (thread.done || (previous && previous->warp == thread.warp)) continue;
        previous = &thread;
        report += "\n  block " + std::to_string(thread.block->index.x) + ", thread " +
                  std::to_string(thread.index) + " waits for " + thread.waits_for;
    }
    fault("deadlock%s", report.c_str());
}

// Every other cluster runs its warps in reverse, to show races in both directions.
void run_cluster(bool reversed) {
    u32 size = grid->launch.block, per_block = (size + 31) / 32;
    while (grid->alive) {
        bool moved = false;
        for (size_t turn = 0; turn < grid->warps.size(); turn++) {
            size_t w = reversed ? grid->warps.size() - 1 - turn : turn;
            u32 first = w % per_block * 32;
            moved |=
                run_warp(&grid->threads[w / per_block * size + first], std::min(size - first, 32u));
        }
        if (moved) continue;
        if (grid->deferred.empty()) report_deadlock();
        grid->deferred.front()();
        grid->deferred.pop_front();
    }
    if (!grid->deferred.empty())
        fault("a block ended while a copy to its shared memory was under way");
    for (const Block &block : grid->blocks)
        if (grid->launch.overlaps && !block.waited_for_grid)
            fault("block %u may overlap the previous kernel, but never waits for it",
                  block.index.x);
}

#ifndef _WIN32
void on_signal(int number, siginfo_t *info, void *) {
    if (number == SIGSEGV) fault("illegal address %p", info->si_addr);
    fault(number == SIGFPE ? "division by zero"
                           : "a misaligned access, or an index outside an array");
}

// For the length of a launch, the kernel's crashes become faults.
class SignalTrap {
    static constexpr int numbers[] = {SIGSEGV, SIGILL, SIGFPE};
    struct sigaction saved[3];

  public:
    SignalTrap() {
        struct sigaction action = {};
        action.sa_sigaction = on_signal;
        action.sa_flags = SA_SIGINFO | SA_NODEFER;
        for (int i = 0; i < 3; i++) sigaction(numbers[i], &action, &saved[i]);
    }
    ~SignalTrap() {
        for (int i = 0; i < 3; i++) sigaction(numbers[i], &saved[i], nullptr);
    }
};
#endif

void protect_windows(const Launch &launch) {
    size_t end = (HOST_DYNAMIC_SHARED_START + launch.shared_bytes + PAGE - 1) / PAGE * PAGE;
    for (u32 rank = 0; rank < launch.blocks_at_once(); rank++) {
        protect_pages(window_of(rank), end, true);
        protect_pages(window_of(rank) + end, STATIC_START - end, false);
    }
}

void *static_shared(const void *key, unsigned long long size, unsigned long long alignment) {
    auto [entry, is_new] = grid->static_offsets.try_emplace(key);
    if (is_new) {
        entry->second = (grid->static_bytes + alignment - 1) / alignment * alignment;
        grid->static_bytes = entry->second + size;
        if (grid->static_bytes > MOST_STATIC) fault("over 48 KiB of static shared memory");
        for (Block &block : grid->blocks)
            memset(block.window + STATIC_START + entry->second, POISON, size);
    }
    return self->block->window + STATIC_START + entry->second;
}

unsigned long long shuffle(unsigned mask, unsigned long long value, int source) {
    struct Offer {
        u64 value;
        int source;
        u64 result;
    } offer{value, source, ~0ull};
    converge("a shuffle", mask, &offer, [](void *const *offers) {
        for (int lane = 0; lane < 32; lane++)
            if (auto *to = static_cast<Offer *>(offers[lane]); to && offers[to->source])
                to->result = static_cast<Offer *>(offers[to->source])->value;
    });
    return offer.result;
}

unsigned vote(unsigned mask, bool value) {
    u32 offer = value;
    converge("a vote", mask, &offer, [](void *const *offers) {
        u32 votes = 0;
        for (int lane = 0; lane < 32; lane++)
            if (offers[lane]) votes |= *static_cast<u32 *>(offers[lane]) << lane;
        for (int lane = 0; lane < 32; lane++)
            if (offers[lane]) *static_cast<u32 *>(offers[lane]) = votes;
    });
    return offer;
}

int sync_block(bool value) { return named_barrier(0, 0, true, value); }

} // namespace

HostMachine machine = {{}, {}, {}, {}, run_ptx, shuffle, vote, sync_block, static_shared};

void Pending::commit() {
    groups.push_back(std::move(open));
    open.clear();
}

void Pending::finish_all_but(size_t newest) {
    for (; groups.size() > newest; groups.pop_front())
        for (const Action &action : groups.front()) action();
}

std::string run_grid(const Launch &launch) {
    struct alignas(64) Line {
        char bytes[64];
    };
    std::vector<Line> parameters(launch.parameters.size() / sizeof(Line) + 1);
    memcpy(parameters.data(), launch.parameters.data(), launch.parameters.size());
    Grid state{launch, parameters.data()};
    grid = &state;
    machine.block_size = {launch.block, 1, 1};
    machine.grid_size = launch.grid;
    protect_windows(launch);
#ifndef _WIN32 // where a kernel's crash is the process's
    SignalTrap trap;
#endif
    try {
        bool reversed = false;
        for (u32 z = 0; z < launch.grid.z; z++)
            for (u32 y = 0; y < launch.grid.y; y++)
                for (u32 x = 0; x < launch.grid.x;
                     x += launch.blocks_at_once(), reversed = !reversed) {
                    start_cluster({x, y, z});
                    run_cluster(reversed);
                }
    } catch (const Stop &) {
    }
    grid = nullptr;
    return state.failure;
}

void fault(const char *format, ...) {
    char text[4096];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    grid->failure = text;
    if (!self) throw Stop();
    grid->failure += " in block " + std::to_string(self->block->index.x) + ", thread " +
                     std::to_string(self->index);
    yield("");
    abort();
}

void note_progress() { grid->progress++; }

void yield(const char *waits_for) {
    self->waits_for = waits_for;
    switch_stacks(&self->stack_pointer, grid->scheduler);
}

void converge(const char *operation, u32 mask, void *offer,
              const std::function<void(void *const *)> &act) {
    Warp &warp = *self->warp;
    u32 bit = 1u << self->lane();
    warp.offers[self->lane()] = offer;
    warp.operations[self->lane()] = operation;
    warp.waiting |= bit;
    note_progress();
    wait_until(operation,
               [&] { return !(warp.waiting & bit) || !(mask & warp.alive & ~warp.waiting); });
    if (!(warp.waiting & bit)) return;
    void *offers[32] = {};
    for (int lane = 0; lane < 32; lane++) {
        if (!((mask & warp.alive) >> lane & 1)) continue;
        if (warp.operations[lane] != operation)
            fault("%s meets %s in lane %d", operation, warp.operations[lane], lane);
        offers[lane] = warp.offers[lane];
    }
    act(offers);
    warp.waiting &= ~mask;
}

int named_barrier(u32 id, int count, bool waits, bool vote) {
    if (id >= 16 || count % 32) fault("barrier %u for %d threads", id, count);
    Barrier &barrier = self->block->named[id];
    u64 generation = barrier.generation;
    barrier.arrived++;
    barrier.votes += vote;
    release_if_complete(barrier, count ? count : self->block->alive);
    note_progress();
    if (waits) wait_until("a block's barrier", [&] { return barrier.generation != generation; });
    return barrier.result;
}

void cluster_arrive() {
    self->cluster_generation = grid->cluster_barrier.generation;
    grid->cluster_barrier.arrived++;
    release_if_complete(grid->cluster_barrier, grid->alive);
    note_progress();
}

void cluster_wait() {
    wait_until("the cluster",
               [] { return grid->cluster_barrier.generation != self->cluster_generation; });
}

void defer(Action action) { grid->deferred.push_back(std::move(action)); }

u32 cluster_size() { return grid->launch.cluster; }

u32 peer_address(u32 address, u32 rank) {
    if (rank >= cluster_size()) fault("there is no block %u in the cluster", rank);
    return (address & 0xFFFFFF) | (rank + 1) << 24;
}

Block &block_at(u32 address) {
    if (address >> 24 > cluster_size()) fault("shared address %#x is outside the cluster", address);
    return address >> 24 ? grid->blocks[(address >> 24) - 1] : *self->block;
}

char *shared_at(Block &block, u32 address, size_t size, size_t alignment) {
    size_t offset = address & 0xFFFFFF, start = HOST_DYNAMIC_SHARED_START;
    bool is_dynamic = offset >= start && offset + size <= start + grid->launch.shared_bytes;
    bool is_static = offset >= STATIC_START && offset + size <= STATIC_START + grid->static_bytes;
    if (!is_dynamic && !is_static)
        fault("%zu bytes at %#zx are outside shared memory", size, offset);
    if (offset % alignment) fault("shared address %#zx is not aligned to %zu", offset, alignment);
    if (!block.alive) fault("block %u of the cluster has already ended", block.rank);
    return block.window + offset;
}

char *in_peer(char *pointer, u32 rank) {
    u32 address = peer_address(pointer - self->block->window, rank);
    return shared_at(block_at(address), address, 1, 1);
}
