// The biases and scales of a staged epilogue. A thread's sums in one row are numbered by `place`,
// and come in runs of RUN neighbouring columns.
#ifndef WGMMA_COLUMNS // a chain reads this once for each product
#define WGMMA_COLUMNS
#include "wgmma_block.cuh"

#if STAGED
// Vectors load before each tile's products, spread over the warp, and return by shuffle. That is a
// large part of an 8-bit product's epilogue, so a block that keeps to one column of tiles may load
// its constants once, into each thread's registers or each warp's table in shared memory.
enum { COLUMNS_SPREAD, COLUMNS_HELD, COLUMNS_IN_TABLE };

// The first CONSTANT_VECTORS are weights. The others may vary by image, and a warp's rows then lie
// in one.
template <int RUN> struct ColumnVectors {
    static constexpr int PLACES = TILE_N / 4, SPREAD = (TILE_N + 63) / 64 * 2;
    static constexpr int KEPT = COLUMN_HOME == COLUMNS_SPREAD ? 0 : CONSTANT_VECTORS;

    float spread[COLUMN_VECTORS + 1][SPREAD], held[KEPT + 1][PLACES];
    bool has_constants = false;

    static DEVICE int column_of(int place) {
        return (place / RUN * 4 + threadIdx.x % 4) * RUN + place % RUN;
    }

    static DEVICE float *table(int v) {
        return (float *)(dynamic_shared() + PARTS_AT) + (threadIdx.x / 32 * KEPT + v) * TILE_N;
    }

    DEVICE void keep_constants(const Params &p, int first_column) {
        has_constants = true;
        UNROLL
        for (int v = 0; v < KEPT; v++) {
            const float *vector = COLUMNS + v * FILTERS;
            UNROLL
            for (int place = 0; COLUMN_HOME == COLUMNS_HELD && place < PLACES; place += RUN)
                load_lanes<RUN, true>(vector + min(first_column + column_of(place), FILTERS - RUN),
                                      &held[v][place]);
            for (int i = threadIdx.x % 32; COLUMN_HOME == COLUMNS_IN_TABLE && i < TILE_N; i += 32)
                table(v)[i] = __ldg(vector + min(first_column + i, FILTERS - 1));
        }
        __syncwarp();
    }

    // Weights need not wait for the kernel ahead, as COMPUTED vectors do.
    template <bool COMPUTED> DEVICE void load(const Params &p, int row, int first_column) {
        if (!COMPUTED && KEPT && !has_constants) keep_constants(p, first_column);
        UNROLL
        for (int i = 0; i < SPREAD; i++) {
            const int place = i / 2 * 16 + threadIdx.x % 32 / 4 * 2 + i % 2;
            const int column = min(first_column + column_of(place), FILTERS - 1);
            UNROLL
            for (int v = KEPT; v < COLUMN_VECTORS; v++) {
                if (!COMPUTED && v < CONSTANT_VECTORS)
                    spread[v][i] = __ldg(COLUMNS + v * FILTERS + column);
                if (COMPUTED && v >= CONSTANT_VECTORS)
                    spread[v][i] = read_column(p, v, min(row, ROWS - 1), column);
            }
        }
    }

    DEVICE void get(float (&columns)[RUN][COLUMN_VECTORS + 1], int first_place) const {
        UNROLL
        for (int v = 0; v < COLUMN_VECTORS; v++) {
            float run[RUN];
            if (v < KEPT && COLUMN_HOME == COLUMNS_IN_TABLE)
                load_lanes<RUN>(table(v) + column_of(first_place), run);
            UNROLL
            for (int i = 0; i < RUN; i++) {
                const int place = first_place + i;
                if (v < KEPT)
                    columns[i][v] = COLUMN_HOME == COLUMNS_HELD ? held[v][place] : run[i];
                else
                    columns[i][v] = __shfl_sync(ALL_LANES, spread[v][place / 16 * 2 + place % 2],
                                                place / 2 % 8 * 4 + threadIdx.x % 4);
            }
        }
    }
};
#endif
#endif
