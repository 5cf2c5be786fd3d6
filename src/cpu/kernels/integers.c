/* Functions of integers and truths. Bytes are widened to lanes, and wrap as they are stored. */
#include "cpu/kernels/blocks.h"

INLINE ivec least(ivec a, ivec b) { return (ivec)choose(a < b, (vec)a, (vec)b); }
INLINE ivec greatest(ivec a, ivec b) { return (ivec)choose(a < b, (vec)b, (vec)a); }

#define ON_BYTES(name, value) BLOCK_FUNCTION(name, 1, 1, 1, 0, store_bytes(out, n, value))

ARITHMETIC(add_words, WORDS(a) + WORDS(b))
ARITHMETIC(subtract_words, WORDS(a) - WORDS(b))
ARITHMETIC(multiply_words, WORDS(a) * WORDS(b))
ARITHMETIC(smaller_word, least(INTEGERS(a), INTEGERS(b)))
ARITHMETIC(larger_word, greatest(INTEGERS(a), INTEGERS(b)))
ARITHMETIC(and_words, WORDS(a) & WORDS(b))
ARITHMETIC(or_words, WORDS(a) | WORDS(b))
ARITHMETIC(xor_words, WORDS(a) ^ WORDS(b))
/* A shift by 32 or more gives zero. */
#define SHIFTED(operator) ((WORDS(a) operator(WORDS(b) & 31)) & (uvec)(WORDS(b) < 32))
ARITHMETIC(shift_left, SHIFTED(<<))
ARITHMETIC(shift_right, SHIFTED(>>))
COMPARISON(equal_words, INTEGERS(a) == INTEGERS(b))
COMPARISON(less_words, INTEGERS(a) < INTEGERS(b))
COMPARISON(less_equal_words, INTEGERS(a) <= INTEGERS(b))

ON_BYTES(add_bytes, UNSIGNED(a) + UNSIGNED(b))
ON_BYTES(subtract_bytes, UNSIGNED(a) - UNSIGNED(b))
ON_BYTES(smaller_int8, least(SIGNED(a), SIGNED(b)))
ON_BYTES(larger_int8, greatest(SIGNED(a), SIGNED(b)))
ON_BYTES(smaller_uint8, least(UNSIGNED(a), UNSIGNED(b)))
ON_BYTES(larger_uint8, greatest(UNSIGNED(a), UNSIGNED(b)))
ON_BYTES(and_bytes, UNSIGNED(a) & UNSIGNED(b))
ON_BYTES(or_bytes, UNSIGNED(a) | UNSIGNED(b))
ON_BYTES(xor_bytes, UNSIGNED(a) ^ UNSIGNED(b))
ON_BYTES(equal_bytes, (UNSIGNED(a) == UNSIGNED(b)) & 1)

ON_BYTES(both, TRUTHS(a) & TRUTHS(b))
ON_BYTES(either, TRUTHS(a) | TRUTHS(b))
ON_BYTES(differ, TRUTHS(a) ^ TRUTHS(b))
ON_BYTES(agree, TRUTHS(a) ^ TRUTHS(b) ^ 1)

static int64_t quotient(int64_t a, int64_t b) {
    return b == 0 ? 0 : b == -1 ? (int64_t) - (uint64_t)a : a / b;
}
static int64_t modulus(int64_t a, int64_t b) {
    int64_t rest = b == 0 || b == -1 ? 0 : a % b;
    return rest && (rest < 0) != (b < 0) ? rest + b : rest;
}

#define INDEX_FUNCTION(name, type, value)                                                          \
    static void name(const kiln_cpu_block *block) {                                                \
        for (int64_t row = 0; row < block->rows; row++)                                            \
            for (int64_t i = 0; i < block->columns; i++) {                                         \
                int64_t a = *(const int64_t *)element(block->in[0], row, i, 8);                    \
                int64_t b = *(const int64_t *)element(block->in[1], row, i, 8);                    \
                ((type *)(block->out + row * block->out_pitch))[i] = (value);                      \
            }                                                                                      \
    }
INDEX_FUNCTION(add_indices, uint64_t, (uint64_t)a + (uint64_t)b)
INDEX_FUNCTION(subtract_indices, uint64_t, (uint64_t)a - (uint64_t)b)
INDEX_FUNCTION(multiply_indices, uint64_t, (uint64_t)a *(uint64_t)b)
INDEX_FUNCTION(divide_indices, int64_t, quotient(a, b))
INDEX_FUNCTION(wrap_indices, int64_t, modulus(a, b))
INDEX_FUNCTION(smaller_index, int64_t, a < b ? a : b)
INDEX_FUNCTION(larger_index, int64_t, a < b ? b : a)
INDEX_FUNCTION(equal_indices, uint8_t, a == b)
INDEX_FUNCTION(less_indices, uint8_t, a < b)
INDEX_FUNCTION(less_equal_indices, uint8_t, a <= b)

static kiln_block_fn *binary(kiln_binary_function function, kiln_dtype dtype) {
    static const struct {
        kiln_block_fn *indices, *words, *int8, *uint8, *truths;
    } table[] = {
        [KILN_ADD] = {add_indices, add_words, add_bytes, add_bytes},
        [KILN_SUB] = {subtract_indices, subtract_words, subtract_bytes, subtract_bytes},
        [KILN_MUL] = {multiply_indices, multiply_words},
        [KILN_DIV] = {divide_indices},
        [KILN_MOD] = {wrap_indices},
        [KILN_MIN] = {smaller_index, smaller_word, smaller_int8, smaller_uint8, both},
        [KILN_MAX] = {larger_index, larger_word, larger_int8, larger_uint8, either},
        [KILN_EQUAL] = {equal_indices, equal_words, equal_bytes, equal_bytes, agree},
        [KILN_LESS] = {less_indices, less_words},
        [KILN_LESS_EQUAL] = {less_equal_indices, less_equal_words},
        [KILN_AND] = {NULL, and_words, and_bytes, and_bytes, both},
        [KILN_OR] = {NULL, or_words, or_bytes, or_bytes, either},
        [KILN_XOR] = {NULL, xor_words, xor_bytes, xor_bytes, differ},
    };
    static kiln_block_fn *const unsigned_words[] = {
        [KILN_ADD] = add_words,          [KILN_SUB] = subtract_words,
        [KILN_MUL] = multiply_words,     [KILN_EQUAL] = equal_words,
        [KILN_AND] = and_words,          [KILN_OR] = or_words,
        [KILN_XOR] = xor_words,          [KILN_SHIFT_LEFT] = shift_left,
        [KILN_SHIFT_RIGHT] = shift_right};
    if (dtype == KILN_UINT32 && function < KILN_COUNT(unsigned_words))
        return unsigned_words[function];
    if (function >= KILN_COUNT(table)) return NULL;
    switch (dtype) {
    case KILN_INT64: return table[function].indices;
    case KILN_INT32: return table[function].words;
    case KILN_INT8: return table[function].int8;
    case KILN_UINT8: return table[function].uint8;
    case KILN_BOOL: return table[function].truths;
    default: return NULL;
    }
}

SCALAR_FUNCTION(negate_index, uint64_t, uint64_t, -a)
SCALAR_FUNCTION(index_magnitude, uint64_t, int64_t, a < 0 ? -(uint64_t)a : (uint64_t)a)
BLOCK_FUNCTION(deny, 1, 1, 0, 0, store_bytes(out, n, TRUTHS(a) ^ 1))

static kiln_block_fn *unary(kiln_unary_function function, kiln_dtype dtype) {
    if (dtype == KILN_INT64 && function == KILN_NEG) return negate_index;
    if (dtype == KILN_INT64 && function == KILN_ABS) return index_magnitude;
    return dtype == KILN_BOOL && function == KILN_NOT ? deny : NULL;
}

const kiln_integer_kernels FOR_ISA(kiln_integer) = {unary, binary};
