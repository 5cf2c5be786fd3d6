// Asynchronous copies, the tensor memory accelerator, and the barriers that count their bytes.
#include "ptx.h"

#include <array>

namespace {

using Coordinates = std::array<int64_t, 5>;

TransactionBarrier &barrier_at(Block &block, u32 address) {
    shared_at(block, address, 8, 8);
    auto found = block.transaction_barriers.find(address & 0xFFFFFF);
    if (found == block.transaction_barriers.end()) fault("no mbarrier was made at %#x", address);
    return found->second;
}

void update(Block &block, u32 address, int arrivals, int64_t bytes) {
    TransactionBarrier &barrier = barrier_at(block, address);
    barrier.pending -= arrivals;
    barrier.bytes += bytes;
    if (barrier.pending < 0) fault("too many arrivals at the mbarrier at %#x", address);
    if (std::abs(barrier.bytes) >= 1 << 20) fault("too many bytes at the mbarrier at %#x", address);
    if (!barrier.pending && !barrier.bytes)
        barrier = {barrier.count, barrier.count, 0, barrier.phase ^ 1};
    note_progress();
}

void initialise(const Step &s) {
    shared_at(s.address(0), 8);
    self->block->transaction_barriers[s.address(0)] = {(int)s.get(1), (int)s.get(1)};
}

void arrive(const Step &s) {
    bool expects = s.instruction.has("expect_tx");
    update(block_at(s.address(1)), s.address(1), !expects && s.count(2) ? s.get(2) : 1,
           expects ? s.get(2) : 0);
}

void try_wait(const Step &s) {
    bool ended = barrier_at(*self->block, s.address(1)).phase != (s.get(2) & 1);
    s.set(0, 0, ended);
    if (ended) return note_progress();
    char what[64];
    snprintf(what, sizeof what, "parity %d of the mbarrier at offset %d", (int)s.get(2),
             (int)s.address(1) - HOST_DYNAMIC_SHARED_START);
    yield(what);
}

void store_to_peer(const Step &s) {
    std::vector<u32> words;
    for (size_t i = 0; i < s.count(1); i++) words.push_back(s.get(1, i));
    u32 to = s.address(0), barrier = s.address(2), size = 4 * words.size();
    Block &block = block_at(to);
    memcpy(shared_at(block, to, size, size), words.data(), size);
    update(block, barrier, 0, -(int64_t)size);
}

void copy_async(const Step &s) {
    size_t size = s.get(2), used = s.count(3) ? s.get(3) : size;
    char *to = shared_at(s.address(0), size);
    if (used > size || (used && s.address(1) % size)) fault("a misaligned or overlong cp.async");
    std::array<char, 16> data{};
    if (used) memcpy(data.data(), reinterpret_cast<const char *>(s.address(1)), used);
    memset(to, 0xFF, size);
    self->copies.open.push_back([=] { memcpy(to, data.data(), size); });
}

// The elements of a box in the order in which they lie in shared memory: rows that start at these
// addresses, which are null outside the tensor.
struct Box {
    TensorMap map;
    int64_t first;
    std::vector<char *> rows;

    size_t row_bytes() const { return (size_t)map.box[0] * map.element_bytes; }
    size_t bytes() const { return rows.size() * row_bytes(); }

    void add_row(const Coordinates &at) {
        char *row = map.base;
        for (int i = 1; i < map.rank && row; i++)
            row = at[i] >= 0 && at[i] < map.size[i] ? row + at[i] * map.stride[i] : nullptr;
        rows.push_back(row);
    }

    template <class Visit> void each_element(Block &block, u32 address, Visit visit) const {
        shared_at(block, address, bytes(), 128);
        address &= 0xFFFFFF;
        for (char *row : rows)
            for (int64_t c = first; c < first + map.box[0]; c++, address += map.element_bytes)
                visit(block.window + swizzle(address, map.swizzle_bytes),
                      row && c >= 0 && c < map.size[0] ? row + c * map.element_bytes : nullptr);
    }
};

void add_tiled_rows(Box &box, Coordinates at, int axis) {
    if (!axis) return box.add_row(at);
    for (int64_t end = at[axis] + box.map.box[axis]; at[axis] < end;
         at[axis] += box.map.element_stride[axis])
        add_tiled_rows(box, at, axis - 1);
}

void add_im2col_rows(Box &box, Coordinates at, const Step &s) {
    const TensorMap &map = box.map;
    int spatial = map.rank - 2;
    auto end = [&](int i) { return (int64_t)map.size[i + 1] + map.upper[i]; };
    for (int i = 0; i < spatial; i++)
        if (at[i + 1] < map.lower[i] || at[i + 1] >= end(i))
            fault("im2col starts outside its corners");
    for (int pixel = 0; pixel < map.box[1]; pixel++) {
        Coordinates tap = at;
        for (int i = 0; i < spatial; i++) tap[i + 1] += s.get(3, i);
        box.add_row(tap);
        int i = 0;
        for (; i < spatial && (at[i + 1] += map.element_stride[i + 1]) >= end(i); i++)
            at[i + 1] = map.lower[i];
        if (i == spatial) at[i + 1]++;
    }
}

Box find_box(const Step &s, size_t argument, bool stores) {
    if (s.get(argument) % 64) fault("a tensor map is not aligned to 64 bytes");
    Box box{*reinterpret_cast<const TensorMap *>(s.get(argument))};
    const TensorMap &map = box.map;
    if (s.count(argument) != map.rank + 1u || s.instruction.has("im2col") != map.im2col)
        fault("%s does not suit its map", s.instruction.name.c_str());
    Coordinates at{};
    for (int i = 0; i < map.rank; i++) {
        at[i] = (int32_t)s.get(argument, i + 1);
        if (stores && at[i] < 0) fault("a TMA store at a negative coordinate");
    }
    box.first = at[0];
    // A store is clipped only to whole runs of 16 bytes, as seen on an H100.
    while (stores && box.map.size[0] * map.element_bytes % 16) box.map.size[0]++;
    if (at[0] * map.element_bytes % 16) fault("TMA's innermost coordinate is not on 16 bytes");
    if (map.swizzle_bytes && box.row_bytes() != map.swizzle_bytes)
        fault("the double knows only boxes as wide as their swizzle");
    map.im2col ? add_im2col_rows(box, at, s) : add_tiled_rows(box, at, map.rank - 1);
    return box;
}

void fill(const Box &box, Block &block, u32 to) {
    size_t size = box.map.element_bytes;
    box.each_element(block, to, [&](char *shared, const char *global) {
        u64 bits = 0;
        if (global) memcpy(&bits, global, size);
        if (box.map.rounds_to_tf32) bits = (bits + 0x1000) & ~0x1FFFu;
        memcpy(shared, &bits, size);
    });
}

// The destination is spoilt at once and filled later, for each block that `mask_argument` names.
void load_later(const Step &s, size_t barrier_argument, size_t mask_argument, size_t bytes,
                const std::function<void(Block &, u32)> &load) {
    u32 to = s.address(0), barrier = s.address(barrier_argument);
    u32 mask =
        s.instruction.has("multicast::cluster") ? s.get(mask_argument) : 1u << block_at(to).rank;
    for (u32 rank = 0; mask >> rank; rank++) {
        if (!(mask >> rank & 1)) continue;
        Block &block = block_at(peer_address(to, rank));
        memset(shared_at(block, to, bytes, 16), 0xFF, bytes);
        defer([=, &block] {
            load(block, to);
            update(block, barrier, 0, -(int64_t)bytes);
        });
    }
}

void copy_tensor(const Step &s) {
    if (s.instruction.has("bulk_group")) {
        self->stores.open.push_back([box = find_box(s, 0, true), from = s.address(1)] {
            box.each_element(*self->block, from, [&](const char *shared, char *global) {
                if (global) memcpy(global, shared, box.map.element_bytes);
            });
        });
        return;
    }
    Box box = find_box(s, 1, false);
    load_later(s, 2, 3 + box.map.im2col, box.bytes(),
               [=](Block &block, u32 to) { fill(box, block, to); });
}

void copy_bulk(const Step &s) {
    size_t bytes = s.get(2);
    bool stores = s.instruction.has("bulk_group");
    char *global = reinterpret_cast<char *>(s.address(!stores));
    if ((s.address(!stores) | bytes) % 16) fault("a bulk copy is not on 16 bytes");
    if (stores) {
        const char *from = shared_at(*self->block, s.address(1), bytes, 16);
        return self->stores.open.push_back([=] { memcpy(global, from, bytes); });
    }
    load_later(s, 3, 4, bytes, [=](Block &block, u32 to) {
        memcpy(shared_at(block, to, bytes, 16), global, bytes);
    });
}

void prefetch_bulk(const Step &s) {
    if (s.instruction.has("tensor")) return;
    if ((s.address(0) | s.get(1)) % 16) fault("a bulk prefetch is not on 16 bytes");
    if (s.get(1)) (void)*reinterpret_cast<const volatile char *>(s.address(0) + s.get(1) - 1);
}

} // namespace

const std::vector<Handler> copy_handlers = {
    {"mbarrier.init", initialise},
    {"mbarrier.arrive", arrive},
    {"mbarrier.expect_tx",
     [](const Step &s) { update(block_at(s.address(0)), s.address(0), 0, s.get(1)); }},
    {"mbarrier.try_wait.parity", try_wait},
    {"mbarrier.test_wait.parity", try_wait},
    {"st.async", store_to_peer},
    {"cp.async.bulk.prefetch", prefetch_bulk},
    {"cp.async.bulk.commit_group", [](const Step &) { self->stores.commit(); }},
    {"cp.async.bulk.wait_group", [](const Step &s) { self->stores.finish_all_but(s.get(0)); }},
    {"cp.async.bulk.tensor", copy_tensor},
    {"cp.async.bulk", copy_bulk},
    {"cp.async.commit_group", [](const Step &) { self->copies.commit(); }},
    {"cp.async.wait_group", [](const Step &s) { self->copies.finish_all_but(s.get(0)); }},
    {"cp.async.wait_all",
     [](const Step &) { self->copies.commit(), self->copies.finish_all_but(0); }},
    {"cp.async.c", copy_async}};
