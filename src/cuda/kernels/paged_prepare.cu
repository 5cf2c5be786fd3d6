// Writes new keys and values to the cache, with a thread for LANES elements of one head. For the
// prefill kernels, the first block lists the tiles, and the queries may be stored in their rows.
#include "paged.cuh"

#ifdef TILE_LIST
// A counting sort, with eight classes of length to an octave. The order within a class varies from
// run to run, but only decides which multiprocessor gets a tile.
DEVICE void list_tiles(const Params &p) {
    static_assert(BLOCK == 256, "a thread for each class");
    __shared__ u32 counts[BLOCK];
    __shared__ u32 places[BLOCK];
    TileList &list = *(TileList *)TILE_LIST;
    const auto each_tile = [&](auto visit) {
        for (int index = threadIdx.x; index < SEQUENCES; index += BLOCK) {
            const Sequence sequence = Sequence::at(p, index);
            if (sequence.rows() <= SHORT_ROWS) continue;
            for (int row = (sequence.rows() - 1) / TILE_ROWS * TILE_ROWS; row >= 0;
                 row -= TILE_ROWS) {
                const Tile tile{sequence, row, min(sequence.rows() - row, TILE_ROWS)};
                const float keys = tile.key_end() - tile.key_begin();
                visit(tile, BLOCK - 1 - ((__float_as_uint(keys) >> 20) - 127 * 8));
            }
        }
    };
    counts[threadIdx.x] = 0;
    __syncthreads();
    each_tile([&](const Tile &, u32 rank) { atomicAdd(&counts[rank], 1); });
    __syncthreads();
    u32 before = 0;
    for (u32 i = 0; i < threadIdx.x; i++) before += counts[i];
    places[threadIdx.x] = before;
    if (threadIdx.x == BLOCK - 1)
        list.count = min(before + counts[threadIdx.x], (u32)MOST_TILES), list.next = 0;
    __syncthreads();
    each_tile([&](const Tile &tile, u32 rank) {
        const u32 place = atomicAdd(&places[rank], 1);
        if (place < MOST_TILES) list.tiles[place] = tile;
    });
}
#endif

extern "C" __global__ void __launch_bounds__(BLOCK) kernel(const __grid_constant__ Params p) {
    constexpr u32 RUNS = HEAD_SIZE / LANES;
    grid_wait();
    grid_release();
#ifdef TILE_LIST
    if (blockIdx.x == 0) return list_tiles(p);
    const u32 item = (blockIdx.x - 1) * BLOCK + threadIdx.x;
#else
    const u32 item = blockIdx.x * BLOCK + threadIdx.x;
#endif
    const int column = item % RUNS * LANES, head = item / RUNS % KEY_HEADS;
    const int token = item / RUNS / KEY_HEADS;
    if (token >= TOKENS || SEQUENCES == 0) return;
    const Sequence sequence = Sequence::of_token(p, token);
    if (!sequence.has(token)) return;
    const int position = sequence.past + token - sequence.first_token;
    const int page = sequence.page(p, position);
    Run key, value;
    read_value_checked(p, token, head, column, value);
    read_key_checked(p, token, head, column, key);
    scale_for_cache(key), scale_for_cache(value);
    if (page_exists(p, page)) {
        const u64 place = place_of(p, page, head, position) + column;
        store_lanes<LANES>(KEY_POOL + place, key);
        store_lanes<LANES>(VALUE_POOL + place, value);
    }
#ifdef QUERY_ROWS
    constexpr int BATCH = HEADS_PER_KEY % 4 == 0 ? 4 : HEADS_PER_KEY % 2 == 0 ? 2 : 1;
    OPERAND *rows = QUERY_ROWS + (head * TOKENS + token) * HEADS_PER_KEY * HEAD_SIZE + column;
    NO_UNROLL
    for (int first = 0; first < HEADS_PER_KEY; first += BATCH) {
        Run queries[BATCH];
        UNROLL
        for (int i = 0; i < BATCH; i++)
            read_query_checked(p, token, head * HEADS_PER_KEY + first + i, column, queries[i]);
        UNROLL
        for (int i = 0; i < BATCH; i++)
            store_lanes<LANES>(rows + (first + i) * HEAD_SIZE, queries[i]);
    }
#endif
}
