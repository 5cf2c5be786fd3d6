/* The stream inside a section. One function both writes and reads each thing, so that the two
 * cannot drift apart: it takes the thing to write, and returns it or what it read. */
#pragma once

#include "base/map.h"
#include "plan/container.h"

/* Constants' bytes. Pool 0 is the graph's, and pool 1 holds what only programs use. */
typedef struct {
    struct {
        kiln_pieces pieces;
        size_t size;
    } pools[2];
    kiln_map known;
    bool mapped;
} kiln_store;

/* Things that are written out once, and by number from then on. */
typedef struct {
    kiln_map numbers;
    KILN_LIST(const void *) items;
} kiln_catalog;

typedef struct {
    kiln_arena *arena; /* of the result */
    kiln_arena *work;
    bool reading;
    kiln_text out;
    kiln_bytes in;

    kiln_store *store;
    int pool; /* for new constants */
    kiln_dims *dims;
    /* Symbols below `shared` are the graph's. The section's own run from `first` up to `end`, and
     * begin at `base` in the table that it is read into. */
    struct {
        size_t shared, first, end, base;
    } symbols;
    kiln_catalog strings, sizes, sources;
    bool sources_are_closed; /* they are the graph's, and this section adds none */
    int depth;
} kiln_codec;

kiln_codec kiln_codec_start(kiln_arena *arena, kiln_arena *work, kiln_store *store,
                            kiln_dims *dims);

/* Refuses a stream that breaks the format. */
#define KILN_VALID(condition, what)                                                                \
    ((condition) ? (void)0 : kiln_raise(KILN_ERROR_PLAN, "%s is invalid", what))

/* Codes a field in place, and leaves it untouched when writing, as other threads may be reading. */
#define KILN_CODE(c, kind, field, ...)                                                             \
    do {                                                                                           \
        __typeof__(field) coded_ = (__typeof__(field))kiln_code_##kind(c, field, ##__VA_ARGS__);   \
        if ((c)->reading) (field) = coded_;                                                        \
    } while (0)

/* Codes a list's length, then visits its items, which start as zeros when reading. */
#define KILN_CODE_EACH(c, item, list)                                                              \
    for (size_t at_ = 0, count_ = kiln_code_count(c, (list)->count); at_ < count_; at_++)          \
        for (__typeof__((list)->items) item = kiln_codec_item(c, list, at_, sizeof *item); item;   \
             item = NULL)
void *kiln_codec_item(kiln_codec *c, void *list, size_t index, size_t size);

uint64_t kiln_code_below(kiln_codec *c, uint64_t value, uint64_t limit);
/* Of things that each take a byte or more. */
size_t kiln_code_count(kiln_codec *c, size_t count);
bool kiln_code_bool(kiln_codec *c, bool value);
int64_t kiln_code_int(kiln_codec *c, int64_t value);
double kiln_code_real(kiln_codec *c, double value);
kiln_bytes kiln_code_bytes(kiln_codec *c, kiln_bytes bytes); /* reads a view of the section */
const char *kiln_code_string(kiln_codec *c, const char *string);
const char *kiln_code_maybe_string(kiln_codec *c, const char *string);
kiln_dtype kiln_code_dtype(kiln_codec *c, kiln_dtype dtype);
kiln_dtype kiln_code_maybe_dtype(kiln_codec *c, kiln_dtype dtype);
kiln_dim kiln_code_dim(kiln_codec *c, kiln_dim dim);
kiln_dim kiln_code_maybe_dim(kiln_codec *c, kiln_dim dim);
/* The first of `count` consecutive symbols. */
size_t kiln_code_symbol(kiln_codec *c, size_t index, size_t count);
const kiln_source *kiln_code_source(kiln_codec *c, const kiln_source *source);
void kiln_code_origin(kiln_codec *c, kiln_origin *origin);
kiln_blob *kiln_code_blob(kiln_codec *c, const kiln_blob *blob);

/* A section begins with its symbols, which the writer knows only at the end. */
void kiln_codec_open(kiln_codec *c, const kiln_section *section);
kiln_pieces kiln_codec_close(kiln_codec *c);

/* The portable section, and a target section. */
void kiln_code_portable(kiln_codec *c, kiln_plan *plan);
void kiln_code_program(kiln_codec *c, const kiln_graph *graph, kiln_program *program,
                       uint32_t version);
