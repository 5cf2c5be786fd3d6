// Turns weights of 4 or 8 bits into pairs of 16-bit floats, in registers. No instruction converts
// pairs of integers, so a code goes into the mantissa of a power of two, which is then subtracted.
//
// The stub defines CODE_BITS, CODING, BLOCK, ZEROS and ZERO. FACTORS holds each block's scale, and
// its zero point if there are any, as [filter / 8][block][filter % 8]. With no BLOCK_FACTORS the
// sums are multiplied by FILTER_SCALES instead.
#pragma once
#include "product.cuh"

enum { UNSIGNED_CODES, SIGNED_CODES, E4M3_CODES, PLAIN_WEIGHTS };
enum { SAME_ZERO, WHOLE_ZEROS, REAL_ZEROS };

constexpr bool IS_BF16 = is_same<OPERAND, bf16>;
constexpr bool CONVERTS_PAIRS = HAS_FP8 && CODING == E4M3_CODES && !IS_BF16;
constexpr int ROW_BYTES = DEPTH * CODE_BITS / 8, BLOCKS = (DEPTH + BLOCK - 1) / BLOCK;
constexpr int FACTOR_BYTES = !BLOCK_FACTORS ? 0 : ZEROS == SAME_ZERO ? 2 : 4;

DEVICE u32 both(float x) { return pack2<OPERAND>(x, x); }

DEVICE u32 permute_bytes(u32 low, u32 high, u32 picks) {
    asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(picks));
    return low;
}

DEVICE u32 multiply_add(u32 a, u32 b, u32 c) {
    if constexpr (IS_BF16)
        asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    else
        asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}

// (a & mask) ^ flip. The compiler spends two instructions on two constants.
DEVICE u32 mask_and_flip(u32 a, u32 mask, u32 flip) {
    asm("lop3.b32 %0, %0, %1, %2, 0x6A;" : "+r"(a) : "r"(mask), "r"(flip));
    return a;
}

// What the codes of one block need, each number twice over.
struct Factors {
    static constexpr u32 TWICE = 0x10001, ONE = TWICE * (IS_BF16 ? 0x3F80 : 0x3C00),
                         MINUS_ONE = ONE | TWICE << 15;
    static constexpr u32 POWER = TWICE * (IS_BF16 ? 0x4300 : 0x6400); // 128, or 1024
    static constexpr u32 TOP_BIT = TWICE << (CODE_BITS - 1) % 16;
    // BF16 has no room for eight bits beside the power.
    static constexpr bool IS_SPLIT = IS_BF16 && CODE_BITS == 8;
    // By how much widened() exceeds the code.
    static constexpr int EXCESS =
        CODING == E4M3_CODES ? 0
        : IS_SPLIT           ? (CODING == SIGNED_CODES ? 0 : -128)
                   : (IS_BF16 ? 128 : 1024) + (CODING == SIGNED_CODES ? 1 << (CODE_BITS - 1) : 0);
    // FP16 also has room for a code of 4 bits one place up, beside 64, which saves a shift.
    static constexpr bool TAKES_UPPER = !IS_BF16 && CODE_BITS == 4;
    u32 bias = both(-EXCESS - ZERO), upper_bias = both(1024 - 64 - EXCESS - ZERO);
    u32 scale = ONE, offset = 0;

    Factors() = default;
    DEVICE explicit Factors(const char *from) {
        if constexpr (FACTOR_BYTES == 0) return;
        const u32 stored = FACTOR_BYTES == 2 ? *(const u16 *)from : *(const u32 *)from;
        const u32 zero = permute_bytes(stored, 0, 0x3232);
        scale = permute_bytes(stored, 0, 0x1010);
        if (ZEROS == WHOLE_ZEROS) {
            bias = multiply_add(zero, MINUS_ONE, bias);
            upper_bias = multiply_add(zero, MINUS_ONE, upper_bias);
        }
        if (ZEROS == REAL_ZEROS) offset = multiply_add(zero ^ TWICE << 15, scale, 0);
    }

    // The two codes at the low end of the word's halves, less their zero point. This much is exact.
    DEVICE u32 centred(u32 codes) const {
        if constexpr (CODING == E4M3_CODES) {
            constexpr int SHIFT = IS_BF16 ? 4 : 7;
            const u32 bits = codes << 8 & TWICE << 15 | codes << SHIFT & TWICE * 0x7F << SHIFT;
            return multiply_add(bits, both(IS_BF16 ? 0x1p120f : 0x1p8f), bias);
        } else if constexpr (IS_SPLIT) {
            const u32 top =
                mask_and_flip(codes, TOP_BIT, CODING == SIGNED_CODES ? POWER : POWER | TOP_BIT);
            const u32 whole =
                multiply_add(top, MINUS_ONE, mask_and_flip(codes, TWICE * 0x7F, POWER));
            return EXCESS + ZERO == 0 && ZEROS != WHOLE_ZEROS ? whole
                                                              : multiply_add(whole, ONE, bias);
        } else {
            const u32 widened = mask_and_flip(codes, 2 * TOP_BIT - TWICE,
                                              CODING == SIGNED_CODES ? POWER | TOP_BIT : POWER);
            return multiply_add(widened, ONE, bias);
        }
    }

    DEVICE u32 centred_upper(u32 codes) const {
        const u32 flip = TWICE * 0x5400 | (CODING == SIGNED_CODES ? TOP_BIT << 4 : 0);
        return multiply_add(mask_and_flip(codes, TWICE * 0xF0, flip), ONE, upper_bias);
    }

    DEVICE u32 scaled(u32 exact) const {
        return BLOCK_FACTORS ? multiply_add(exact, scale, offset) : exact;
    }

    DEVICE u32 converted(u16 codes) const {
        u32 pair;
        asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(codes));
        return scaled(ZEROS == WHOLE_ZEROS || ZERO ? multiply_add(pair, ONE, bias) : pair);
    }

    // Of two neighbouring codes: the pair numbered `index` of the four that start at `low`.
    DEVICE u32 neighbours(u32 low, u32 high, u32 index) const {
        if constexpr (CONVERTS_PAIRS) {
            return converted(permute_bytes(low, high, 0x10 + 0x22 * index));
        } else if constexpr (CODE_BITS == 8) {
            return weights(permute_bytes(low, high, 0x100 + 0x202 * index));
        } else if constexpr (TAKES_UPPER) {
            const u32 widened = mask_and_flip(permute_bytes(low, high, 0x101 * index), 0xF0000F,
                                              0x54006400 | (CODING == SIGNED_CODES ? 0x800008 : 0));
            return scaled(multiply_add(widened, ONE, permute_bytes(bias, upper_bias, 0x7610)));
        } else {
            return weights(permute_bytes(low, 0, 0x4440 + index) * 0x1001);
        }
    }

    // Of the code at `place` in each half of the word.
    DEVICE u32 weights(u32 word, int place = 0) const {
        if constexpr (CODING == PLAIN_WEIGHTS) {
            return word;
        } else {
            const u32 exact = TAKES_UPPER && place % 2 ? centred_upper(word >> (place - 1) * 4)
                                                       : centred(word >> place * CODE_BITS);
            return scaled(exact);
        }
    }
};

// Of a kernel's two matrices, the second is its sibling's.
#ifdef SIBLING_WEIGHTS
constexpr int MATRICES = 2;
#define OF_MATRIX(matrix, name) ((matrix) ? SIBLING_##name : name)
#else
constexpr int MATRICES = 1;
#define OF_MATRIX(matrix, name) name
#endif

DEVICE float filter_scale(const Params &p, int filter, int matrix = 0) {
#ifdef FILTER_SCALES
    return __ldg(OF_MATRIX(matrix, FILTER_SCALES) + min(filter, FILTERS - 1));
#else
    return 1;
#endif
}
