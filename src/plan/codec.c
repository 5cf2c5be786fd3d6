#include "plan/codec.h"

#include "base/dtype.h"
#include "base/numbers.h"
#include "graph/dim_node.h"

enum { ABSENT, NEW, FIRST_NUMBER, MAX_SIZE_DEPTH = 1024 };

kiln_codec kiln_codec_start(kiln_arena *arena, kiln_arena *work, kiln_store *store,
                            kiln_dims *dims) {
    kiln_catalog empty = {.numbers.arena = work};
    return (kiln_codec){arena,
                        work,
                        .out.arena = arena,
                        .store = store,
                        .dims = dims,
                        .symbols.first = SIZE_MAX,
                        .strings = empty,
                        .sizes = empty,
                        .sources = empty};
}

void *kiln_codec_item(kiln_codec *c, void *list, size_t index, size_t size) {
    KILN_LIST(char) any;
    memcpy(&any, list, sizeof any);
    if (c->reading) {
        any.items = kiln_grow(c->arena, any.items, any.count++, &any.capacity, size);
        memcpy(list, &any, sizeof any);
    }
    return any.items + index * size;
}

static const void *take(kiln_codec *c, size_t size) {
    KILN_VALID(size <= c->in.size, "a section's length");
    const char *data = c->in.data;
    c->in = (kiln_bytes){data + size, c->in.size - size};
    return data;
}

static uint64_t code_number(kiln_codec *c, uint64_t value) {
    if (!c->reading) {
        uint64_t rest = value;
        for (; rest >= 0x80; rest >>= 7) kiln_append_bytes(&c->out, &(uint8_t){rest | 0x80}, 1);
        kiln_append_bytes(&c->out, &(uint8_t){rest}, 1);
        return value;
    }
    value = 0;
    for (int shift = 0;; shift += 7) {
        KILN_VALID(shift < 64, "a number");
        uint8_t byte = *(const uint8_t *)take(c, 1);
        value |= (uint64_t)(byte & 0x7F) << shift;
        if (byte < 0x80) return value;
    }
}

uint64_t kiln_code_below(kiln_codec *c, uint64_t value, uint64_t limit) {
    value = code_number(c, value);
    KILN_VALID(value < limit, "an index or a count");
    return value;
}

size_t kiln_code_count(kiln_codec *c, size_t count) {
    return kiln_code_below(c, count, c->reading ? c->in.size : SIZE_MAX);
}
bool kiln_code_bool(kiln_codec *c, bool value) { return kiln_code_below(c, value, 2); }

int64_t kiln_code_int(kiln_codec *c, int64_t value) {
    uint64_t zigzag = code_number(c, (uint64_t)value << 1 ^ -(uint64_t)(value < 0));
    return (int64_t)(zigzag >> 1 ^ -(zigzag & 1));
}

double kiln_code_real(kiln_codec *c, double value) {
    if (c->reading)
        memcpy(&value, take(c, sizeof value), sizeof value);
    else
        kiln_append_bytes(&c->out, &value, sizeof value);
    return value;
}

kiln_bytes kiln_code_bytes(kiln_codec *c, kiln_bytes bytes) {
    bytes.size = kiln_code_count(c, bytes.size);
    if (c->reading)
        bytes.data = take(c, bytes.size);
    else if (bytes.size)
        kiln_append_bytes(&c->out, bytes.data, bytes.size);
    return bytes;
}

/* Codes a reference to `*thing`, which `key` identifies. True if its definition must follow. */
static bool is_new(kiln_codec *c, const kiln_catalog *catalog, const void **thing, kiln_bytes key) {
    uint64_t number = ABSENT;
    if (!c->reading && *thing) {
        const uint64_t *known = kiln_map_find(&catalog->numbers, key.data, key.size);
        number = known ? *known : NEW;
    }
    number = kiln_code_below(c, number, FIRST_NUMBER + catalog->items.count);
    if (number != NEW)
        *thing = number == ABSENT ? NULL : catalog->items.items[number - FIRST_NUMBER];
    return number == NEW;
}

static const void *enlist(kiln_codec *c, kiln_catalog *catalog, const void *thing, kiln_bytes key) {
    uint64_t number = FIRST_NUMBER + catalog->items.count;
    if (!c->reading) {
        void *copy = kiln_copy(c->work, &number, 1, sizeof number);
        *kiln_map_slot(&catalog->numbers, key.data, key.size) = copy;
    }
    KILN_PUSH(c->work, &catalog->items, thing);
    return thing;
}

const char *kiln_code_maybe_string(kiln_codec *c, const char *string) {
    const void *thing = string;
    kiln_bytes text = {string, string && !c->reading ? strlen(string) : 0};
    if (!is_new(c, &c->strings, &thing, text)) return thing;
    text = kiln_code_bytes(c, text);
    return enlist(c, &c->strings, c->reading ? kiln_string(c->arena, text.data, text.size) : string,
                  text);
}

const char *kiln_code_string(kiln_codec *c, const char *string) {
    string = kiln_code_maybe_string(c, string ? string : "");
    KILN_VALID(string, "a name");
    return string;
}

kiln_dtype kiln_code_maybe_dtype(kiln_codec *c, kiln_dtype dtype) {
    const char *name = kiln_code_maybe_string(c, kiln_dtype_name(dtype));
    dtype = name ? kiln_dtype_named(name) : 0;
    if (name && !dtype) kiln_raise(KILN_ERROR_UNSUPPORTED, "it uses the type \"%s\"", name);
    return dtype;
}

kiln_dtype kiln_code_dtype(kiln_codec *c, kiln_dtype dtype) {
    dtype = kiln_code_maybe_dtype(c, dtype);
    KILN_VALID(dtype, "a type");
    return dtype;
}

size_t kiln_code_symbol(kiln_codec *c, size_t index, size_t count) {
    index = kiln_code_below(c, index, INT32_MAX);
    if (!count || index + count <= c->symbols.shared) return index;
    if (c->reading) {
        KILN_VALID(index >= c->symbols.first && index + count <= c->symbols.end, "a symbol");
        return c->symbols.base + index - c->symbols.first;
    }
    if (index < c->symbols.first) c->symbols.first = index;
    if (index + count > c->symbols.end) c->symbols.end = index + count;
    return index;
}

static kiln_dim code_sum(kiln_codec *c, kiln_dim dim) {
    int64_t constant = kiln_code_int(c, dim->constant);
    kiln_dim sum = c->reading ? kiln_dim_constant(c->dims, constant) : dim;
    for (size_t i = 0, count = kiln_code_count(c, dim->count); i < count; i++) {
        kiln_dim_term term = c->reading ? (kiln_dim_term){0} : dim->terms[i];
        term.coefficient = kiln_code_int(c, term.coefficient);
        term.product = kiln_code_dim(c, term.product);
        if (c->reading) sum = kiln_dim_combine(1, sum, term.coefficient, term.product);
    }
    return c->reading ? kiln_dim_refine(sum) : sum;
}

/* A reader makes each size again by arithmetic, so the canonical form is free to change. */
static kiln_dim code_definition(kiln_codec *c, kiln_dim dim) {
    static const char *const forms[] = {
        [KILN_DIM_SYMBOL] = "symbol", [KILN_DIM_DIV] = "div",         [KILN_DIM_MIN] = "min",
        [KILN_DIM_MAX] = "max",       [KILN_DIM_PRODUCT] = "product", [KILN_DIM_SUM] = "sum"};
    static kiln_dim (*const makers[])(kiln_dim, kiln_dim) = {[KILN_DIM_DIV] = kiln_dim_div,
                                                             [KILN_DIM_MIN] = kiln_dim_min,
                                                             [KILN_DIM_MAX] = kiln_dim_max,
                                                             [KILN_DIM_PRODUCT] = kiln_dim_mul};
    const char *form = kiln_code_string(c, forms[dim->kind]);
    size_t kind = 0;
    while (kind < KILN_COUNT(forms) && strcmp(forms[kind], form) != 0) kind++;
    if (kind == KILN_COUNT(forms))
        kiln_raise(KILN_ERROR_UNSUPPORTED, "it computes a size by \"%s\"", form);
    if (kind == KILN_DIM_SUM) return code_sum(c, dim);
    if (kind == KILN_DIM_SYMBOL) {
        size_t index = kiln_code_symbol(c, dim->constant, 1);
        return c->reading ? kiln_dim_symbol(c->dims, index) : dim;
    }
    kiln_dim a = kiln_code_dim(c, dim->a), b = kiln_code_dim(c, dim->b);
    return c->reading ? makers[kind](a, b) : dim;
}

kiln_dim kiln_code_maybe_dim(kiln_codec *c, kiln_dim dim) {
    static const struct kiln_dim_node blank;
    const void *thing = dim;
    kiln_bytes key = {&dim, sizeof(kiln_dim)};
    if (!is_new(c, &c->sizes, &thing, key)) return thing;
    KILN_VALID(++c->depth < MAX_SIZE_DEPTH, "the depth of a size");
    dim = code_definition(c, c->reading ? &blank : dim);
    c->depth--;
    return enlist(c, &c->sizes, dim, key);
}

kiln_dim kiln_code_dim(kiln_codec *c, kiln_dim dim) {
    dim = kiln_code_maybe_dim(c, dim);
    KILN_VALID(dim, "a size");
    return dim;
}

const kiln_source *kiln_code_source(kiln_codec *c, const kiln_source *source) {
    const void *thing = source;
    kiln_bytes key = {&source, sizeof(kiln_source *)};
    if (!is_new(c, &c->sources, &thing, key)) {
        KILN_VALID(thing, "a layer");
        return thing;
    }
    kiln_source *fresh = c->reading ? KILN_NEW(c->arena, kiln_source, 1) : (kiln_source *)source;
    KILN_CODE(c, string, fresh->name);
    KILN_CODE(c, string, fresh->type);
    return c->sources_are_closed ? fresh : enlist(c, &c->sources, fresh, key);
}

void kiln_code_origin(kiln_codec *c, kiln_origin *origin) {
    size_t count = kiln_code_count(c, origin->count);
    const kiln_source **items = c->reading ? KILN_NEW(c->arena, const kiln_source *, count)
                                           : (const kiln_source **)origin->items;
    for (size_t i = 0; i < count; i++) KILN_CODE(c, source, items[i]);
    if (c->reading) *origin = (kiln_origin){count, items};
}

typedef struct {
    uint64_t pool, offset, size;
} location;

typedef struct {
    location at;
    const kiln_blob *blob;
    bool is_hashed;
} stored;

/* Blobs are read a part at a time, so that a large one in a file is never resident whole. */
enum { PART_BYTES = 32 << 20, END_BYTES = 1024 };

static kiln_blob part_of(const kiln_blob *blob, size_t at) {
    size_t size = (size_t)kiln_min(PART_BYTES, (int64_t)(blob->size - at));
    return (kiln_blob){(const char *)blob->data + at, size, blob->mapped};
}

static uint64_t hash_blob(const kiln_blob *blob) {
    uint64_t hash = 0;
    for (size_t at = 0; at < blob->size; at += PART_BYTES) {
        kiln_blob part = part_of(blob, at);
        hash = kiln_hash(part.data, part.size, hash);
        kiln_blob_release_pages(&part);
    }
    return hash;
}

static bool hold_equal_bytes(const kiln_blob *a, const kiln_blob *b) {
    bool equal = true;
    for (size_t at = 0; equal && at < a->size; at += PART_BYTES) {
        kiln_blob left = part_of(a, at), right = part_of(b, at);
        equal = !memcmp(left.data, right.data, left.size);
        kiln_blob_release_pages(&left);
        kiln_blob_release_pages(&right);
    }
    return equal;
}

static stored **slot_by_hash(kiln_store *store, const kiln_blob *blob) {
    uint64_t key[] = {blob->size, hash_blob(blob)};
    return (stored **)kiln_map_slot(&store->known, key, sizeof key);
}

/* Where an equal blob would be. Most differ at their ends, and so are never hashed whole. */
static stored **slot_by_content(kiln_store *store, const kiln_blob *blob) {
    size_t end = (size_t)kiln_min(END_BYTES, (int64_t)blob->size);
    uint64_t key[] = {blob->size, kiln_hash(blob->data, end, 0),
                      kiln_hash((const char *)blob->data + blob->size - end, end, 0)};
    kiln_blob_release_pages(blob);
    stored **slot = (stored **)kiln_map_slot(&store->known, key, sizeof key), *first = *slot;
    if (!first || blob->size <= 2 * end) return slot;
    if (!first->is_hashed) *slot_by_hash(store, first->blob) = first;
    first->is_hashed = true;
    return slot_by_hash(store, blob);
}

/* Equal bytes are stored once, whichever constants hold them. */
static location store_blob(kiln_codec *c, const kiln_blob *blob) {
    kiln_store *store = c->store;
    if (!blob->size) return (location){0};
    stored *entry = kiln_map_find(&store->known, &blob, sizeof(kiln_blob *));
    if (entry) return entry->at;
    stored **slot = slot_by_content(store, blob);
    entry = *slot;
    if (!entry || !hold_equal_bytes(entry->blob, blob)) {
        entry = KILN_NEW(c->work, stored, 1);
        *entry = (stored){{c->pool, store->pools[c->pool].size, blob->size}, blob};
        store->pools[c->pool].size +=
            kiln_pieces_add(c->arena, &store->pools[c->pool].pieces,
                            (kiln_bytes){blob->data, blob->size, blob->mapped});
        *slot = entry;
    }
    *kiln_map_slot(&store->known, &blob, sizeof(kiln_blob *)) = entry;
    return entry->at;
}

kiln_blob *kiln_code_blob(kiln_codec *c, const kiln_blob *blob) {
    kiln_store *store = c->store;
    location at = c->reading ? (location){0} : store_blob(c, blob);
    at.pool = kiln_code_below(c, at.pool, c->pool + 1);
    at.offset = kiln_code_below(c, at.offset, store->pools[at.pool].size + 1);
    at.size = kiln_code_below(c, at.size, store->pools[at.pool].size - at.offset + 1);
    if (!c->reading) return (kiln_blob *)blob;
    KILN_VALID(at.offset % KILN_PLAN_ALIGNMENT == 0, "a constant's alignment");
    kiln_blob fresh = {(const char *)store->pools[at.pool].pieces.items->data + at.offset, at.size,
                       store->mapped};
    void **slot = kiln_map_slot(&store->known, &at, sizeof at);
    if (!*slot) *slot = kiln_copy(c->arena, &fresh, 1, sizeof fresh);
    return *slot;
}

static void code_symbols(kiln_codec *c) {
    c->symbols.base = kiln_symbol_count(c->dims);
    c->symbols.first = kiln_code_below(c, c->symbols.first, INT32_MAX);
    c->symbols.end = c->symbols.first + kiln_code_count(c, c->symbols.end - c->symbols.first);
    for (size_t i = c->symbols.first; i < c->symbols.end; i++) {
        kiln_symbol symbol = c->reading ? (kiln_symbol){""} : *kiln_symbol_at(c->dims, i);
        kiln_bytes name = kiln_code_bytes(c, (kiln_bytes){symbol.name, strlen(symbol.name)});
        symbol.name = kiln_string(c->work, name.data, name.size);
        KILN_CODE(c, int, symbol.min);
        KILN_CODE(c, int, symbol.max);
        KILN_CODE(c, int, symbol.usual);
        KILN_CODE(c, bool, symbol.late);
        KILN_VALID(symbol.min <= symbol.max && (symbol.late || symbol.min >= 0),
                   "a symbol's range");
        if (c->reading) kiln_dim_new_symbol(c->dims, symbol);
    }
}

void kiln_codec_open(kiln_codec *c, const kiln_section *section) {
    c->reading = true;
    c->in = section->pieces.items[0];
    code_symbols(c);
}

kiln_pieces kiln_codec_close(kiln_codec *c) {
    kiln_text body = c->out;
    c->out = (kiln_text){.arena = c->arena};
    if (c->symbols.first > c->symbols.end) c->symbols.first = c->symbols.end;
    code_symbols(c);
    kiln_append_bytes(&c->out, body.data, body.length);
    kiln_pieces pieces = {0};
    kiln_pieces_add(c->arena, &pieces, (kiln_bytes){c->out.data, c->out.length});
    return pieces;
}
