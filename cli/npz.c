#include "npz.h"

#include "cli.h"
#include "inflate.h"
#include "npy.h"

#include <stdlib.h>
#include <string.h>

/* The sizes of zip's records, the methods that NumPy uses, and the most that DEFLATE can shrink. */
enum { END = 22, LOCATOR = 20, END_64 = 56, ENTRY = 46, LOCAL = 30, LONGEST_COMMENT = 0xFFFF };
enum { STORED = 0, DEFLATED = 8, BEST_RATIO = 1032 };

static const char *const damaged = "the archive is damaged or cut off";

typedef struct {
    const char *bytes;
    size_t size;
} archive;

static bool holds(archive zip, uint64_t at, uint64_t size) {
    return at <= zip.size && size <= zip.size - at;
}

static bool has_record(archive zip, uint64_t at, size_t size, const char *signature) {
    return holds(zip, at, size) && memcmp(zip.bytes + at, signature, 4) == 0;
}

/* 0 outside the archive. */
static uint64_t number_at(archive zip, uint64_t at, size_t width) {
    uint64_t number = 0;
    if (!holds(zip, at, width)) return 0;
    while (width--) number = number << 8 | (unsigned char)zip.bytes[at + width];
    return number;
}

static uint32_t checksum(const char *data, size_t size) {
    uint32_t table[256], sum = UINT32_MAX;
    for (uint32_t byte = 0; byte < 256; byte++) {
        table[byte] = byte;
        for (int bit = 0; bit < 8; bit++)
            table[byte] = table[byte] >> 1 ^ (table[byte] & 1) * 0xEDB88320U;
    }
    for (size_t i = 0; i < size; i++) sum = sum >> 8 ^ table[(sum ^ (unsigned char)data[i]) & 0xFF];
    return ~sum;
}

/* A figure that does not fit 32 bits stands in the entry's Zip64 field. */
static void widen(archive zip, uint64_t extra, uint64_t end, uint64_t figures[3]) {
    while (extra < end && number_at(zip, extra, 2) != 1) extra += 4 + number_at(zip, extra + 2, 2);
    for (uint64_t i = 0, at = extra + 4; extra < end && i < 3; i++) {
        if (figures[i] != UINT32_MAX) continue;
        figures[i] = number_at(zip, at, 8);
        at += 8;
    }
}

/* Members may not overlap, so `unclaimed` bounds what a small archive can expand to. */
static const char *read_member(archive zip, uint64_t entry, size_t *unclaimed, cli_array *array) {
    uint64_t method = number_at(zip, entry + 10, 2),
             extra = entry + ENTRY + number_at(zip, entry + 28, 2);
    uint64_t figures[] = {number_at(zip, entry + 24, 4), number_at(zip, entry + 20, 4),
                          number_at(zip, entry + 42, 4)};
    widen(zip, extra, extra + number_at(zip, entry + 30, 2), figures);
    uint64_t size = figures[0], packed = figures[1], local = figures[2];
    if (!has_record(zip, local, LOCAL, "PK\3\4")) return damaged;
    uint64_t start = local + LOCAL + number_at(zip, local + 26, 2) + number_at(zip, local + 28, 2);
    if (!holds(zip, start, packed) || packed > *unclaimed) return damaged;
    *unclaimed -= packed;
    if ((method != STORED && method != DEFLATED) || number_at(zip, entry + 8, 2) & 1)
        return "it is not packed as numpy.savez or savez_compressed would pack it";
    if (method == STORED ? size != packed : size / BEST_RATIO > packed) return damaged;

    char *expanded = method == DEFLATED ? malloc(size + 1) : NULL;
    if (method == DEFLATED && !expanded) return "there is not enough memory for it";
    const char *data = expanded ? expanded : zip.bytes + start;
    bool is_sound = (!expanded || cli_inflate(zip.bytes + start, packed, expanded, size)) &&
                    checksum(data, size) == number_at(zip, entry + 16, 4);
    if (is_sound) array->problem = cli_parse_npy(data, size, &array->tensor);
    free(expanded);
    return is_sound ? NULL : damaged;
}

static cli_array *add_array(cli_arrays *arrays) {
    arrays->items = cli_grow(arrays->items, arrays->count, sizeof(cli_array));
    arrays->items[arrays->count] = (cli_array){0};
    return &arrays->items[arrays->count++];
}

static const char *read_archive(archive zip, cli_arrays *arrays) {
    size_t end = zip.size, unclaimed = zip.size;
    while (!has_record(zip, end, END, "PK\5\6"))
        if (!end-- || zip.size - end > END + LONGEST_COMMENT) return damaged;
    uint64_t count = number_at(zip, end + 10, 2), entry = number_at(zip, end + 16, 4);
    if (end >= LOCATOR && has_record(zip, end - LOCATOR, LOCATOR, "PK\6\7")) {
        uint64_t wide = number_at(zip, end - LOCATOR + 8, 8);
        if (!has_record(zip, wide, END_64, "PK\6\6")) return damaged;
        count = number_at(zip, wide + 32, 8);
        entry = number_at(zip, wide + 48, 8);
    }
    for (; count; count--) {
        if (!has_record(zip, entry, ENTRY, "PK\1\2")) return damaged;
        size_t length = number_at(zip, entry + 28, 2);
        if (!holds(zip, entry + ENTRY, length)) return damaged;
        const char *name = zip.bytes + entry + ENTRY;
        if (length >= 4 && memcmp(name + length - 4, ".npy", 4) == 0) {
            cli_array *array = add_array(arrays);
            array->name = cli_format("%.*s", (int)length - 4, name);
            const char *problem = read_member(zip, entry, &unclaimed, array);
            if (problem) return problem;
        }
        entry += ENTRY + length + number_at(zip, entry + 30, 2) + number_at(zip, entry + 32, 2);
    }
    return arrays->count ? NULL : "the archive holds no array; save them with numpy.savez";
}

static bool is_archive(const char *bytes, size_t size) {
    archive zip = {bytes, size};
    return has_record(zip, 0, 4, "PK\3\4") || has_record(zip, 0, 4, "PK\5\6");
}

bool cli_holds_arrays(const char *bytes, size_t size) {
    return is_archive(bytes, size) || (size >= 6 && memcmp(bytes, "\x93NUMPY", 6) == 0);
}

const char *cli_parse_arrays(const char *bytes, size_t size, cli_arrays *arrays) {
    *arrays = (cli_arrays){0};
    if (is_archive(bytes, size)) return read_archive((archive){bytes, size}, arrays);
    return cli_parse_npy(bytes, size, &add_array(arrays)->tensor);
}

void cli_free_arrays(cli_arrays *arrays) {
    for (size_t i = 0; i < arrays->count; i++) {
        free(arrays->items[i].name);
        free(arrays->items[i].tensor.data);
    }
    free(arrays->items);
    *arrays = (cli_arrays){0};
}

cli_arrays cli_arrays_in(const char *path, const char *bytes, size_t size) {
    cli_arrays arrays;
    const char *problem = cli_parse_arrays(bytes, size, &arrays);
    if (problem) cli_fail("cannot read %s: %s", path, problem);
    return arrays;
}

kiln_tensor cli_array_for(const cli_arrays *arrays, const char *path, const char *name,
                          bool takes_only) {
    for (size_t i = 0; i < arrays->count; i++) {
        const cli_array *array = &arrays->items[i];
        if (!(takes_only && arrays->count == 1) && (!array->name || strcmp(array->name, name) != 0))
            continue;
        if (array->problem)
            cli_fail("cannot read \"%s\" in %s: %s", array->name, path, array->problem);
        return array->tensor;
    }
    if (!arrays->items[0].name)
        cli_fail(
            "%s holds one array, but the model has several inputs; say which it is for, as in %s=%s",
            path, name, path);
    enum { SHOWN = 20 };
    const char *names = "";
    for (size_t i = 0; i < arrays->count && i < SHOWN; i++)
        names = cli_format("%s%s\"%s\"", names, i ? ", " : "", arrays->items[i].name);
    cli_fail("%s lacks input \"%s\": it has %s%s", path, name, names,
             arrays->count > SHOWN ? " and more" : "");
}
