// For recurrent_mma.cu: a team that is spread over the card, and exchanges its state through L2.
// The launch is cooperative, so all its blocks are resident and may wait for each other.
//
// A word of the MAILBOX holds both halves of one value, and in its lowest bit a mark that says
// which exchange it is from. Data that is its own flag needs no fence and no barrier across the
// grid. The mailbox starts as zeros, and has two sides because a block can be one exchange ahead. A
// warp fetches AHEAD chunks before it needs them, and again if they had not arrived.
#pragma once

struct State {
    static constexpr int ROW_TILES = (ROWS + 7) / 8, PIECES = 2 * ROW_TILES;
    static constexpr int COLUMNS = TEAM * UNITS, SIDE_WORDS = (COLUMNS + 31) / 32 * 32 * ROWS;

    struct Shared {
        struct alignas(GATES > 1 ? 16 : 4) {
            float of[GATES];
        } shares[SPLIT][ROWS][UNITS + 1];
    } & shared;
    u32 count = 0, mark;
    u32 *side;
    uint4 fetched[AHEAD][PIECES];

    DEVICE State(Shared &memory) : shared(memory) {}

    // So that each load of a warp is one run of memory.
    static DEVICE u32 place_of(u32 row, u32 column) {
        return ((column / 32 * 2 + column % 8 / 4) * ROWS + row) * 16 + column % 32 / 8 * 4 +
               column % 4;
    }

    static DEVICE bool exists(int column) {
        return SPLIT * CHUNKS * 32 == COLUMNS || column < COLUMNS;
    }

    DEVICE void fetch(int chunk) {
        const u32 *first = side + place_of(threadIdx.x % 32 / 4 % ROWS, own_column(0));
        UNROLL
        for (int i = 0; i < PIECES; i++)
            fetched[chunk % AHEAD][i] =
                exists(own_column(chunk))
                    ? load_fresh16(first + place_of(i / 2 * 8, 32 * chunk + i % 2 * 4))
                    : make_uint4(mark, mark, mark, mark);
    }

    DEVICE bool has_arrived(int chunk) const {
        u32 stale = 0;
        UNROLL
        for (const uint4 &four : fetched[chunk % AHEAD])
            stale |= (four.x ^ mark) | (four.y ^ mark) | (four.z ^ mark) | (four.w ^ mark);
        return __all_sync(ALL_LANES, stale % 2 == 0);
    }

    DEVICE void exchange(const Params &p, int first_row, const float (&values)[CELLS]) {
        side = (u32 *)MAILBOX + (blockIdx.x / TEAM * 2 + count % 2) * SIDE_WORDS;
        mark = ~count / 2 % 2, count++;
        UNROLL
        for (int cell = 0; cell < CELLS; cell++) {
            const Place at(p, first_row, cell);
            const float value = at.is_real() ? values[cell] : 0;
            if (at.is_in_block())
                store_fresh(side + place_of(at.row, first_unit() + at.index % UNITS),
                            (pack2<OPERAND>(left_over(value), value) & ~1u) | mark);
        }
        __syncthreads(); // the shares have been read
        // Watching the first chunk alone leaves L2 free until the rest is likely to be there.
        poll([&] { return fetch(0), has_arrived(0); });
        UNROLL
        for (int chunk = 1; chunk < AHEAD; chunk++) fetch(chunk);
    }

    // Both halves add to the same sums.
    DEVICE void read(int chunk, uint4 (&h)[PIECES]) {
        if (!has_arrived(chunk)) poll([&] { return fetch(chunk), has_arrived(chunk); });
        UNROLL
        for (int i = 0; i < PIECES; i++) {
            const uint4 &a = fetched[chunk % AHEAD][i % ROW_TILES * 2], &b = (&a)[1];
            const u32 half = i < ROW_TILES ? 0x7632 : 0x5410;
            h[i] = make_uint4(__byte_perm(a.x, a.y, half), __byte_perm(a.z, a.w, half),
                              __byte_perm(b.x, b.y, half), __byte_perm(b.z, b.w, half));
        }
        if (chunk + AHEAD < CHUNKS) fetch(chunk + AHEAD);
    }

    DEVICE float &share(int s, int gate, int row, int unit) const {
        return shared.shares[s][row][unit].of[gate];
    }

    template <int FIRST, int END>
    DEVICE void leave_shares(const float (&sums)[GATES][ROW_TILES][4]) const {
        UNROLL
        for (int i = 0; i < 4 * ROW_TILES; i++) {
            const int row = i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
            if (row >= ROWS) continue;
            UNROLL
            for (int g = FIRST; g < END; g++)
                share(own_share(), g, row, own_unit(i % 4 / 2)) = sums[g][i / 4][i % 4];
        }
    }
};
