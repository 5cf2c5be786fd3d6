// The sums of a warp of streaming.cu, a unit at a time. Two stretches of a unit take the upper and
// lower rows of an mma, and each input row two of its columns, so that a thread ends with both
// stretches of one filter and row. The order of terms is free, since both operands share it.

DEVICE void store_part(const Cursor &at, u32 row, float sum) {
    if (row < MOST_ROWS)
        shared().parts[at.item % PARTS][row][at.item / PARTS * 8 + threadIdx.x % 32 / 4] = sum;
}

// Turns each code into its weight.
template <bool DEFERS_SCALES> struct Products {
    // Successive products go to different sums, so that none waits for the one before.
    float sums[ROW_GROUPS][2][4] = {};

    // Columns past the last row repeat it, which costs less than leaving them out.
    DEVICE void add(const char *slot, u32 step, u32 rows) {
        const u32 lane = threadIdx.x % 32, filter = lane / 4, part = lane % 4;
        u32 words[16];
        UNROLL
        for (int i = 0; i < 4; i++) {
            const uint4 chunk = *(const uint4 *)(slot + place(filter, 4 * part + i));
            words[4 * i] = chunk.x, words[4 * i + 1] = chunk.y;
            words[4 * i + 2] = chunk.z, words[4 * i + 3] = chunk.w;
        }
        const char *own_factors =
            slot + 8 * UNIT_BYTES + (part * 16 * PER_WORD / BLOCK * 8 + filter) * FACTOR_BYTES;
        const auto pair = [&](int half, int index) {
            const int word = 8 * half + index / (PER_WORD / 2);
            const Factors factors(own_factors + word * PER_WORD / BLOCK * 8 * FACTOR_BYTES);
            if constexpr (CONVERTS_PAIRS) return factors.converted(words[word] >> index % 2 * 16);
            return factors.weights(words[word], index % (PER_WORD / 2));
        };
        const uint4 *inputs[ROW_GROUPS];
        UNROLL
        for (int group = 0; group < ROW_GROUPS; group++)
            inputs[group] =
                shared().rows[MOST_ROWS == 1 ? 0 : min(4 * group + lane / 8, rows - 1)] + 2 * part +
                filter % 2 + step * PER_WORD * 8;
        UNROLL
        for (int vector = 0; vector < PER_WORD; vector++) {
            u32 a[2][4];
            UNROLL
            for (int i = 0; i < 8; i++) a[i / 4][i % 4] = pair(i % 2, 4 * vector + i / 2);
            UNROLL
            for (int group = 0; group < ROW_GROUPS; group++) {
                const uint4 x = inputs[group][vector * 8];
                mma(sums[group][0], a[0], x.x, x.y, OPERAND{});
                mma(sums[group][1], a[1], x.z, x.w, OPERAND{});
            }
        }
    }

    DEVICE void store(const Cursor &at) {
        UNROLL
        for (int group = 0; group < ROW_GROUPS; group++) {
            float sum = 0;
            UNROLL
            for (float(&chain)[4] : sums[group]) {
                sum += chain[0] + chain[3];
                chain[0] = chain[1] = chain[2] = chain[3] = 0;
            }
            store_part(at, 4 * group + threadIdx.x % 4, sum);
        }
    }
};

// Unpacking 4 bits takes longer than fetching them. But a masked code is already a number, its
// multiple of FP16's least, so this multiplies 32 such at a time, and gives their sum the scale and
// the zero point. Columns that no row needs take other stretches, and threads share that work.
template <> struct Products<true> {
    static constexpr int SETS = MOST_ROWS < 4 ? 4 / MOST_ROWS : 1;
    static constexpr u32 ONES = 0x10001, FLIP = CODING == SIGNED_CODES ? 8 * ONES : 0;
    float sum = 0;

    // The codes that lie `shift` bits up in each byte, times 2^shift.
    DEVICE static void multiply(float (&to)[4], const u32 *words, int shift, u32 x0, u32 x1) {
        u32 a[4];
        UNROLL
        for (int i = 0; i < 4; i++)
            a[i] = mask_and_flip(words[i % 2] >> i / 2 * 8, 15 * ONES << shift, FLIP << shift);
        mma(to, a, x0, x1, OPERAND{});
    }

    DEVICE void add_stretch(const char *slot, u32 stretch, float codes, float inputs) {
        const char *from = slot + 8 * UNIT_BYTES +
                           (stretch * 32 / BLOCK * 8 + threadIdx.x % 32 / 4) * FACTOR_BYTES;
        float2 factors = {1, 0};
        if (FACTOR_BYTES)
            factors = unpack2<OPERAND>(FACTOR_BYTES == 2 ? *(const u16 *)from : *(const u32 *)from);
        const float zero = ZERO + (FLIP ? 8 : 0) + (FACTOR_BYTES == 4 ? factors.y : 0);
        sum = fmaf(factors.x, fmaf(-zero, inputs, codes), sum);
    }

    DEVICE void add(const char *slot, u32 step, u32 rows) {
        const u32 lane = threadIdx.x % 32, set = lane % SETS;
        u32 words[4][4];
        UNROLL
        for (int i = 0; i < 4; i++)
            load_matrices(words[i], shared_address(slot) + place(lane % 8, 4 * i + lane / 8));
        const uint4 *inputs = shared().rows[MOST_ROWS == 1 ? 0 : min(lane / 8 / SETS, rows - 1)] +
                              step * UNIT_DEPTH / 8 + lane % (8 * SETS);
        UNROLL
        for (int first = 0; first < 8; first += SETS) {
            const uint4 x = inputs[8 * first];
            const u32 ones[4] = {ONES, ONES, ONES, ONES};
            float totals[4] = {}, own[2] = {};
            mma(totals, ones, x.x, x.y, OPERAND{});
            mma(totals, ones, x.z, x.w, OPERAND{});
            UNROLL
            for (int pair = first; pair < first + SETS; pair++) {
                float low[4] = {}, high[4] = {};
                multiply(low, words[pair / 2] + pair % 2 * 2, 0, x.x, x.y);
                multiply(high, words[pair / 2] + pair % 2 * 2, 4, x.z, x.w);
                UNROLL
                for (int i = 0; i < 2; i++)
                    if (pair == first + set) own[i] = fmaf(high[3 * i], 0x1p-4f, low[3 * i]);
            }
            UNROLL
            for (int i = 0; i < 2; i++) add_stretch(slot, 2 * (first + set) + i, own[i], totals[i]);
        }
    }

    DEVICE void store(const Cursor &at) {
        UNROLL
        for (int mask = 1; mask < SETS; mask *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, mask);
        if (threadIdx.x % SETS == 0) store_part(at, threadIdx.x % 4 / SETS, sum * 0x1p24f);
        sum = 0;
    }
};
