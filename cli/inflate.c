#include "inflate.h"

#include <stdint.h>
#include <string.h>

enum { LONGEST_CODE = 15, END_OF_BLOCK = 256, SYMBOLS = 288, DISTANCES = 32 };

typedef struct {
    const unsigned char *at, *end;
    uint32_t bits;
    int bit_count;
    bool failed;
    char *data;
    size_t filled, size;
} inflater;

/* A canonical Huffman code: its symbols by length, and how many have each length. */
typedef struct {
    uint16_t counts[LONGEST_CODE + 1], symbols[SYMBOLS];
} code;

static unsigned take(inflater *z, int count) {
    for (; z->bit_count < count; z->bit_count += 8) {
        z->failed |= z->at == z->end;
        if (z->failed) return 0;
        z->bits |= (uint32_t)*z->at++ << z->bit_count;
    }
    unsigned value = z->bits & ((1U << count) - 1);
    z->bits >>= count;
    z->bit_count -= count;
    return value;
}

static code code_of(const uint8_t *lengths, unsigned count) {
    code result = {0};
    for (unsigned length = 1, next = 0; length <= LONGEST_CODE; length++)
        for (unsigned symbol = 0; symbol < count; symbol++) {
            if (lengths[symbol] != length) continue;
            result.symbols[next++] = (uint16_t)symbol;
            result.counts[length]++;
        }
    return result;
}

static unsigned take_symbol(inflater *z, const code *table) {
    unsigned place = 0, shorter = 0; /* among the codes of this length; how many are shorter */
    for (int length = 1; length <= LONGEST_CODE; length++) {
        place = place << 1 | take(z, 1);
        if (place < table->counts[length]) return table->symbols[shorter + place];
        place -= table->counts[length];
        shorter += table->counts[length];
    }
    z->failed = true;
    return 0;
}

/* Lengths and distances come in groups of `group` symbols, each with one more extra bit. */
static unsigned take_offset(inflater *z, unsigned symbol, unsigned group) {
    if (symbol < group) return symbol;
    int extra = (int)(symbol / group) - 1;
    return ((group + symbol % group) << extra) + take(z, extra);
}

static bool expand(inflater *z, const uint8_t *lengths, unsigned symbols, unsigned distances) {
    code literals = code_of(lengths, symbols), far = code_of(lengths + symbols, distances);
    for (unsigned symbol; (symbol = take_symbol(z, &literals)) != END_OF_BLOCK;) {
        if (z->failed || z->filled == z->size || symbol > 285) return false;
        if (symbol < END_OF_BLOCK) {
            z->data[z->filled++] = (char)symbol;
            continue;
        }
        size_t length = symbol == 285 ? 258 : 3 + take_offset(z, symbol - END_OF_BLOCK - 1, 4);
        size_t distance = 1 + (size_t)take_offset(z, take_symbol(z, &far), 2);
        if (distance > z->filled || length > z->size - z->filled) return false;
        for (; length; length--, z->filled++) z->data[z->filled] = z->data[z->filled - distance];
    }
    return true;
}

static bool stored_block(inflater *z) {
    take(z, z->bit_count);
    size_t length = take(z, 16);
    if ((length ^ take(z, 16)) != 0xFFFF || length > (size_t)(z->end - z->at) ||
        length > z->size - z->filled)
        return false;
    memcpy(z->data + z->filled, z->at, length);
    z->at += length;
    z->filled += length;
    return true;
}

static bool fixed_block(inflater *z) {
    uint8_t lengths[SYMBOLS + DISTANCES];
    for (int i = 0; i < SYMBOLS + DISTANCES; i++)
        lengths[i] = i < 144 ? 8 : i < 256 ? 9 : i < 280 ? 7 : i < SYMBOLS ? 8 : 5;
    return expand(z, lengths, SYMBOLS, DISTANCES);
}

static bool dynamic_block(inflater *z) {
    static const uint8_t order[] = {16, 17, 18, 0, 8,  7, 9,  6, 10, 5,
                                    11, 4,  12, 3, 13, 2, 14, 1, 15};
    uint8_t lengths[SYMBOLS + DISTANCES] = {0};
    unsigned symbols = 257 + take(z, 5), distances = 1 + take(z, 5), listed = 4 + take(z, 4);
    for (unsigned i = 0; i < listed; i++) lengths[order[i]] = (uint8_t)take(z, 3);
    code of_lengths = code_of(lengths, sizeof order);
    for (unsigned i = 0, run; i < symbols + distances; i += run) {
        unsigned symbol = take_symbol(z, &of_lengths);
        run = symbol < 16 ? 1 : symbol < 18 ? 3 + take(z, (int)symbol - 14) : 11 + take(z, 7);
        if (z->failed || (symbol == 16 && !i) || i + run > symbols + distances) return false;
        memset(lengths + i, symbol < 16 ? (int)symbol : symbol == 16 ? lengths[i - 1] : 0, run);
    }
    return expand(z, lengths, symbols, distances);
}

bool cli_inflate(const char *stream, size_t stream_size, char *data, size_t size) {
    static bool (*const blocks[])(inflater *) = {stored_block, fixed_block, dynamic_block, NULL};
    inflater z = {(const unsigned char *)stream, (const unsigned char *)stream + stream_size,
                  .size = size};
    z.data = data;
    for (bool is_last = false; !is_last;) {
        is_last = take(&z, 1);
        unsigned kind = take(&z, 2);
        if (!blocks[kind] || !blocks[kind](&z) || z.failed) return false;
    }
    return z.filled == size;
}
