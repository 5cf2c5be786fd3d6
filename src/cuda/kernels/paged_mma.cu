// Attention over a paged cache by mma.sync. A block takes one part of one tile. Each of its TEAMS
// holds all the tile's rows, and streams its own runs of keys through a ring. Decoding has teams of
// one warp, and prefill one team.
//
// Unless a kernel before has written the cache, new keys and values are never read from it: each
// block that needs them computes them, and the one with their token's first row stores them.
#include "paged_parts.cuh"
#include "paged_scores.cuh"

constexpr int TEAM_THREADS = 32 * TEAM_WARPS, THREADS = TEAM_THREADS * TEAMS;
#ifdef TILE_LIST
constexpr bool WRITES_CACHE = false;
#else
constexpr bool WRITES_CACHE = true;
#endif

// Rows in shared memory. A swizzle, or else an odd count of chunks, spreads a column over the
// banks.
template <class Element> struct Rows {
    static constexpr int CHUNKS = PADDED_SIZE * sizeof(Element) / 16;
    static constexpr int PITCH = 16 * (CHUNKS % 8 ? CHUNKS | 1 : CHUNKS);

    static DEVICE u32 place(u32 row, u32 chunk) {
        return row * PITCH + 16 * (CHUNKS % 8 ? chunk : chunk ^ row % 8);
    }
};
using QueryRows = Rows<OPERAND>;
using CacheRows = Rows<CACHE>;
constexpr int RUN_BYTES = KEYS * CacheRows::PITCH, TEAM_PITCH = PADDED_SIZE + 8;
constexpr int INBOX_ROWS = MERGES_IN_CLUSTER ? TILE_ROWS : 0;

struct Operands {
    char rings[TEAMS][STAGES][2][RUN_BYTES];
    char queries[TILE_ROWS * QueryRows::PITCH];
};

struct Shared {
    union {
        Operands in;
        float partials[TEAMS][TILE_ROWS][TEAM_PITCH];
    };
    float inbox[INBOX_ROWS * PARTIAL_PITCH + 2];
    u64 inbox_full;
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the family must size shared memory as it is here");
DEVICE Shared &shared() { return *(Shared *)dynamic_shared(); }

DEVICE u32 team() { return threadIdx.x / TEAM_THREADS; }
DEVICE u32 member() { return threadIdx.x % TEAM_THREADS; }
DEVICE int first_own_row() { return member() / 32 * 16 * BLOCKS_M; }
DEVICE void sync_team() {
    if constexpr (TEAM_WARPS == 1)
        __syncwarp();
    else
        sync_threads<TEAM_THREADS>(1 + team());
}

// A team's runs of keys, from the last backwards.
struct Stream {
    const Tile &tile;
    int begin, cached_end, end, last_key, step, turns;
    int pages; // of 32 turns, one in each lane

    DEVICE Stream(const Tile &tile, u32 part, u32 parts)
        : tile(tile), begin(tile.key_begin()), end(tile.key_end()) {
        const int number = team() * parts + part;
        cached_end = WRITES_CACHE ? tile.sequence.past : end;
        last_key = ((int)((u32)(end - 1) / KEYS) - number) * KEYS;
        step = parts * TEAMS * KEYS;
        turns = (u32)(runs_of(tile) - number + parts * TEAMS - 1) / TEAMS >> 31 - __clz(parts);
    }

    DEVICE int first_key(int turn) const { return last_key - turn * step; }
    static DEVICE u32 buffer(u32 turn) {
        return shared_address(shared().in.rings[team()][turn % STAGES]);
    }

    DEVICE void fetch(const Params &p, int turn) {
        if (turn < turns) copy(p, turn);
        copy_async_commit();
    }

    // Slots that the tile does not see may hold NaN, so they become zeros.
    DEVICE void copy(const Params &p, int turn) {
        constexpr int CHUNKS = CacheRows::CHUNKS, PER_CHUNK = 16 / sizeof(CACHE);
        constexpr int PASSES = (KEYS * CHUNKS + TEAM_THREADS - 1) / TEAM_THREADS;
        constexpr int HELD = PASSES < 4 ? PASSES : 4;
        const int first = first_key(turn), lane = threadIdx.x % 32;
        if (RUNS_LIE_IN_PAGES && turn % 32 == 0)
            pages = tile.sequence.page(p, first_key(min(turn + lane, turns - 1)));
        const u64 start = RUNS_LIE_IN_PAGES ? place_of(p, __shfl_sync(ALL_LANES, pages, turn % 32),
                                                       tile.head, first)
                                            : 0;
        const auto copy_all = [&](bool is_whole) {
            uint4 held[HELD][2];
            UNROLL
            for (int pass = 0; pass < PASSES + (HAS_ASYNC_COPY ? 0 : HELD); pass++) {
                const auto visit = [&](int pass, auto move) {
                    const u32 i = pass * TEAM_THREADS + member(), row = i / CHUNKS;
                    const int column = i % CHUNKS * PER_CHUNK, key = first + row;
                    const bool is_real = PADDED_SIZE == HEAD_SIZE || column < HEAD_SIZE;
                    const bool is_cached = is_whole || (key >= begin && key < cached_end);
                    if (pass < 0 || pass >= PASSES ||
                        (KEYS * CHUNKS % TEAM_THREADS && row >= KEYS) ||
                        (is_real && !is_whole && key >= max(cached_end, begin) && key < end))
                        return;
                    u64 place = 0;
                    if (is_real && is_cached)
                        place =
                            RUNS_LIE_IN_PAGES
                                ? start + (row * HEAD_SIZE + column)
                                : place_of(p, tile.sequence.page(p, key), tile.head, key) + column;
                    const u32 to = buffer(turn) + CacheRows::place(row, i % CHUNKS);
                    const int bytes = is_real && is_cached ? 16 : 0;
                    move(held[pass % HELD][0], to, KEY_POOL + place, bytes);
                    move(held[pass % HELD][1], to + RUN_BYTES, VALUE_POOL + place, bytes);
                };
                // Without cp.async, several loads are under way before the first store.
                if (!HAS_ASYNC_COPY)
                    visit(pass - HELD,
                          [](uint4 &x, u32 to, const CACHE *, int) { store_shared16(to, x); });
                visit(pass, [](uint4 &x, u32 to, const CACHE *from, int bytes) {
                    if (!HAS_ASYNC_COPY)
                        x = load_padded16(from, bytes);
                    else if (READS_ONCE)
                        stream_async16(to, from, bytes);
                    else
                        copy_async16(to, from, bytes);
                });
            }
        };
        if (first >= begin && first + KEYS <= cached_end)
            copy_all(true);
        else
            copy_all(false);
    }

    DEVICE void add_new_keys(const Params &p, int turn) const {
        constexpr u32 RUNS = HEAD_SIZE / 8;
        if (!WRITES_CACHE || turn >= turns) return;
        const Sequence &sequence = tile.sequence;
        const int first = first_key(turn), from = max(first, max(cached_end, begin));
        const int count = (min(first + KEYS, end) - from) * (int)RUNS;
        NO_UNROLL
        for (int i = member(); i < count; i += TEAM_THREADS) {
            const int key = from + i / RUNS, column = i % RUNS * 8, own = key - sequence.past;
            const int page = sequence.page(p, key);
            Run runs[2];
            read_value_checked(p, sequence.first_token + own, tile.head, column, runs[1]);
            read_key_checked(p, sequence.first_token + own, tile.head, column, runs[0]);
            const u32 byte = column * sizeof(CACHE);
            const u32 to = buffer(turn) + CacheRows::place(key - first, byte / 16) + byte % 16;
            UNROLL
            for (int j = 0; j < 2; j++) {
                Packed<CACHE, 8> packed;
                scale_for_cache(runs[j]);
                packed.pack(runs[j]);
                packed.store(shared_pointer<CACHE>(to + j * RUN_BYTES));
                if (own * HEADS_PER_KEY >= tile.first_row && page_exists(p, page))
                    packed.store((j ? VALUE_POOL : KEY_POOL) + place_of(p, page, tile.head, key) +
                                 column);
            }
        }
    }
};

// The last warps do this, while the first has the new keys. ldmatrix gives a thread four neighbours
// of an 8-bit key where the product wants two and two, so the queries are ordered likewise.
DEVICE void load_queries(const Params &p, const Tile &tile) {
    constexpr int CHUNKS = QueryRows::CHUNKS, PASSES = (TILE_ROWS * CHUNKS + THREADS - 1) / THREADS;
#pragma unroll(WRITES_CACHE ? 1 : 4)
    for (int pass = 0; pass < PASSES; pass++) {
        const u32 i = (pass + 1) * THREADS - 1 - threadIdx.x, row = i / CHUNKS, chunk = i % CHUNKS;
        if (row >= TILE_ROWS) continue;
        Run run = {};
        if (row < tile.rows && 8 * chunk < HEAD_SIZE)
            read_query_checked(p, tile.token(row), tile.query_head(row), 8 * chunk, run);
        char *rows = shared().in.queries;
        if constexpr (IS_FP8) {
            UNROLL
            for (int half = 0; half < 2; half++) {
                const float *pair = run + 2 * half,
                            ordered[] = {pair[0], pair[1], pair[4], pair[5]};
                const u32 place = QueryRows::place(row, chunk / 2 * 2 + half) + chunk % 2 * 8;
                store_lanes<4>((OPERAND *)(rows + place), ordered);
            }
        } else {
            store_lanes<8>((OPERAND *)(rows + QueryRows::place(row, chunk)), run);
        }
    }
}

// The two low bytes of a word, which every 16-bit type holds exactly.
template <class Wide> DEVICE u32 widen_pair(u32 bytes) {
    u32 pair;
#if HAS_FP8
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"((u16)bytes));
#else
    const u32 spread = __byte_perm(bytes, 0, 0x1404), size = spread >> 1 & 0x3F803F80;
    const u32 nan = size + 0x00800080 & 0x40004000, times_256 = 0x5C005C00;
    asm("mul.f16x2 %0, %1, %2;"
        : "=r"(pair)
        : "r"(spread & 0x80008000 | size | nan), "r"(times_256));
#endif
    if constexpr (is_same<Wide, f16>) return pair;
    const float2 wide = unpack2<f16>(pair);
    return pack2<Wide>(wide.x, wide.y);
}

DEVICE void score(Scores &scores, u32 keys) {
    constexpr int STEPS = IS_FP8 ? 2 : 1; // in 32 bytes of a key
    const u32 lane = threadIdx.x % 32, queries = shared_address(shared().in.queries);
    UNROLL
    for (int k = 0; k < CacheRows::CHUNKS / 2; k++) {
        u32 q[STEPS][BLOCKS_M][4], b[4];
        UNROLL
        for (int i = 0; i < STEPS * BLOCKS_M; i++)
            load_matrices(q[i / BLOCKS_M][i % BLOCKS_M],
                          queries +
                              QueryRows::place(first_own_row() + i % BLOCKS_M * 16 + lane % 16,
                                               2 * (k * STEPS + i / BLOCKS_M) + lane / 16));
        UNROLL
        for (int n = 0; n < KEYS / 16; n++) {
            load_matrices(b, keys + CacheRows::place(16 * n + lane / 16 * 8 + lane % 8,
                                                     2 * k + lane / 8 % 2));
            UNROLL
            for (int i = 0; i < 2 * STEPS; i++) {
                const int half = i % 2, step = i / 2;
                const u32 word = b[2 * half + step];
                const u32 low = IS_FP8 ? widen_pair<OPERAND>(word) : word;
                const u32 high = IS_FP8 ? widen_pair<OPERAND>(word >> 16) : b[2 * half + 1];
                UNROLL
                for (int m = 0; m < BLOCKS_M; m++)
                    mma(scores[m][2 * n + half], q[step][m], low, high, OPERAND{});
            }
        }
    }
}

// Of 16 columns of 8-bit values, the even ones go to one product and the odd ones to the next.
DEVICE void weigh(Result &result, const Scores &weights, u32 values) {
    constexpr int PRODUCTS = IS_FP8 ? 4 : 2; // in 32 bytes of a value
    const u32 lane = threadIdx.x % 32;
    UNROLL
    for (int k = 0; k < KEYS / 16; k++) {
        u32 a[BLOCKS_M][4], b[4];
        UNROLL
        for (int m = 0; m < BLOCKS_M; m++) pack_weights(a[m], weights[m], k);
        UNROLL
        for (int n = 0; n < CacheRows::CHUNKS / 2; n++) {
            load_matrices_transposed(
                b, values + CacheRows::place(16 * k + lane % 16, 2 * n + lane / 16));
            UNROLL
            for (int i = 0; i < PRODUCTS; i++) {
                const auto operand = [&](int half) {
                    if constexpr (!IS_FP8) return b[2 * i + half];
                    return widen_pair<OPERAND>(
                        __byte_perm(b[i / 2 * 2 + half], 0, 0x20 + i % 2 * 0x11));
                };
                const u32 low = operand(0), high = operand(1);
                UNROLL
                for (int m = 0; m < BLOCKS_M; m++)
                    mma(result[m][PRODUCTS * n + i], a[m], low, high, OPERAND{});
            }
        }
    }
}

using Softmax = RunningSoftmax<true>;

DEVICE void store_partial(const Tile &tile, const Result &result, const Softmax &softmax) {
    const u32 lane = threadIdx.x % 32;
    UNROLL
    for (int r = 0; r < 2 * BLOCKS_M; r++) {
        const int row = first_own_row() + 8 * r + lane / 4, at = r % 2 * 2;
        const float state[] = {softmax.peak[r] * SCORE_FACTOR, softmax.row_total(r)};
        if (row >= tile.rows) continue;
        float *to = shared().partials[team()][row];
        if (lane % 4 == 0) store_lanes<2>(to + PADDED_SIZE, state);
        UNROLL
        for (int n = 0; n < VALUE_STEPS; n++) {
            const float *first = result[r / 2][2 * n] + at, *second = result[r / 2][2 * n + 1] + at;
            const float mixed[] = {first[0], second[0], first[1], second[1]};
            if constexpr (IS_FP8) {
                store_lanes<4>(to + 16 * n + lane % 4 * 4, mixed);
            } else {
                store_lanes<2>(to + 16 * n + lane % 4 * 2, first);
                store_lanes<2>(to + 16 * n + 8 + lane % 4 * 2, second);
            }
        }
    }
}

// The rows of a tile are dealt round the blocks that share it, each of which merges its own.
#if MERGES_IN_CLUSTER
DEVICE void open_inbox(const Params &p) {
    if (SPLIT == 1) return;
    if (threadIdx.x == 0)
        barrier_init(shared_address(&shared().inbox_full), 1), barrier_init_fence();
    __syncwarp();
    cluster_arrive();
    cluster_wait();
}

DEVICE void pass_on(const Params &, const Partial &x, u32 row, int column, u32 part, u32 parts) {
    const u32 owner = row & parts - 1;
    const u32 to =
        peer_address(shared_address(shared().inbox + (row - owner + part) * PARTIAL_PITCH), owner);
    const u32 full = peer_address(shared_address(&shared().inbox_full), owner);
    const auto send = [&](int place, float a, float b, float c, float d) {
        send_to_peer(to + 4 * place, full,
                     make_uint4(__float_as_uint(a), __float_as_uint(b), __float_as_uint(c),
                                __float_as_uint(d)));
    };
    send(column, x.sums[0], x.sums[1], x.sums[2], x.sums[3]);
    if (column == 0) send(PADDED_SIZE, x.peak, x.total, 0, 0);
}

DEVICE void merge_parts(const Params &p, const Tile &tile, u32 part, u32 parts) {
    const int own_rows = (tile.rows - part + parts - 1) >> 31 - __clz(parts);
    if (own_rows == 0) return;
    const u32 full = shared_address(&shared().inbox_full);
    if (threadIdx.x == 0) barrier_arrive_expecting(full, own_rows * parts * (HEAD_SIZE + 4) * 4);
    each_four_columns(own_rows, [&](int own, int column) {
        barrier_wait(full, 0);
        const float *rows = shared().inbox + own * parts * PARTIAL_PITCH;
        (parts <= 4   ? Partial::merge<4>(rows, parts, PARTIAL_PITCH, column)
         : parts == 8 ? Partial::merge<8>(rows, 8, PARTIAL_PITCH, column)
                      : Partial::merge<16>(rows, 16, PARTIAL_PITCH, column))
            .finish(p, tile, own * parts + part, column);
    });
}
#else
DEVICE void open_inbox(const Params &) {}
DEVICE void merge_parts(const Params &, const Tile &, u32, u32) {}

DEVICE void pass_on(const Params &p, const Partial &x, u32 row, int column, u32 part, u32) {
#ifdef PARTIALS
    float *to = stored_partial(p, blockIdx.x / SPLIT, row, part);
    const float state[] = {x.peak, x.total};
    store_lanes<4>(to + column, x.sums);
    if (column == 0) store_lanes<2>(to + PADDED_SIZE, state);
#endif
}
#endif

// While the kernel before still runs, starts the first turns' keys towards L2. If that kernel is
// the one that writes the tables, this does no good and no harm.
DEVICE void prefetch_keys(const Params &p, u32 item, u32 part) {
    const Tile tile = find_tile<true>(p, item);
    if (tile.rows <= 0 || part >= parts_of(p, tile)) return;
    const Stream stream(tile, part, parts_of(p, tile));
    const int turn = member() / 2, first = stream.first_key(turn);
    if (turn >= min(stream.turns, PREFETCHED_TURNS) || first >= stream.cached_end) return;
    const u64 place = place_of(p, tile.sequence.page<true>(p, first), tile.head, first);
    prefetch_to_l2((member() % 2 ? VALUE_POOL : KEY_POOL) + place,
                   min(stream.cached_end - first, KEYS) * HEAD_SIZE * sizeof(CACHE));
}

DEVICE void attend(const Params &p, const Tile &tile, u32 part, u32 parts) {
    Stream stream(tile, part, parts);
    NO_UNROLL
    for (int turn = 0; turn < STAGES; turn++) stream.fetch(p, turn);
    stream.add_new_keys(p, 0);
    load_queries(p, tile);
    __syncthreads();

    Result result = {};
    Softmax softmax;
    NO_UNROLL
    for (int turn = 0; turn < stream.turns; turn++) {
        copy_async_wait<STAGES - 1>();
        sync_team();
        if (TEAM_WARPS == 1 || first_own_row() < tile.rows) {
            Scores scores = {};
            score(scores, stream.buffer(turn));
            mask(tile, scores, first_own_row(), stream.first_key(turn));
            softmax.absorb(scores);
            softmax.rescale(result);
            weigh(result, scores, stream.buffer(turn) + RUN_BYTES);
        }
        sync_team();
        stream.fetch(p, turn + STAGES);
        stream.add_new_keys(p, turn + 1);
    }
    copy_async_wait<0>();
    __syncthreads();
    store_partial(tile, result, softmax);
    __syncthreads();
    each_four_columns(tile.rows, [&](int row, int column) {
        Partial merged =
            Partial::merge<TEAMS>(shared().partials[0][row], TEAMS, TILE_ROWS * TEAM_PITCH, column);
        if (parts == 1)
            merged.finish(p, tile, row, column);
        else
            pass_on(p, merged, row, column, part, parts);
    });
    if (parts > 1) merge_parts(p, tile, part, parts);
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    kernel(const __grid_constant__ Params p) {
    const u32 item = blockIdx.x >> 31 - __clz(SPLIT), part = blockIdx.x & SPLIT - 1;
    if constexpr (PREFETCHED_TURNS > 0 && RUNS_LIE_IN_PAGES) prefetch_keys(p, item, part);
    open_inbox(p);
    grid_wait();
    grid_release();
    const Tile tile = find_tile(p, item);
    if (tile.rows > 0 && part < parts_of(p, tile)) attend(p, tile, part, parts_of(p, tile));
    if (WRITES_CACHE) clear_padding(p);
}
