#include "plan/container.h"

#include "base/map.h"
#include "base/numbers.h"

#include <inttypes.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "plans are little-endian");

enum { VERSION = 1 };
static const char magic[8] = {'K', 'I', 'L', 'N', 'P', 'L', 'A', 'N'};

typedef struct {
    char magic[8];
    uint64_t checksum; /* of everything from `version` up to the first section */
    uint32_t version, section_count;
    uint64_t file_size;
} file_header;

typedef struct {
    char kind[4];
    uint32_t version;
    uint64_t offset, size, checksum;
} table_entry;

static size_t head_size(size_t section_count) {
    return kiln_round_up((int64_t)(sizeof(file_header) + section_count * sizeof(table_entry)),
                         KILN_PLAN_ALIGNMENT);
}

static uint64_t head_checksum(const char *head, size_t size) {
    size_t skipped = offsetof(file_header, version);
    return kiln_hash(head + skipped, size - skipped, 0);
}

size_t kiln_pieces_add(kiln_arena *arena, kiln_pieces *pieces, kiln_bytes bytes) {
    static const char zeros[KILN_PLAN_ALIGNMENT];
    size_t padding = -bytes.size % KILN_PLAN_ALIGNMENT;
    if (bytes.size) KILN_PUSH(arena, pieces, bytes);
    if (padding) KILN_PUSH(arena, pieces, (kiln_bytes){zeros, padding});
    return bytes.size + padding;
}

size_t kiln_pieces_size(const kiln_pieces *pieces) {
    size_t size = 0;
    KILN_EACH (piece, pieces) size += piece->size;
    return size;
}

static uint64_t checksum(const kiln_pieces *pieces) {
    return kiln_checksum(pieces->items, pieces->count);
}

kiln_pieces kiln_container_write(kiln_arena *arena, const kiln_sections *sections) {
    size_t size = head_size(sections->count);
    file_header *header = kiln_alloc(arena, size, 1);
    table_entry *entry = (table_entry *)(header + 1);
    *header = (file_header){
        .version = VERSION, .section_count = (uint32_t)sections->count, .file_size = size};
    memcpy(header->magic, magic, sizeof magic);
    kiln_pieces file = {0};
    kiln_pieces_add(arena, &file, (kiln_bytes){header, size});
    KILN_EACH (section, sections) {
        *entry = (table_entry){"", section->version, header->file_size,
                               kiln_pieces_size(&section->pieces), checksum(&section->pieces)};
        memcpy(entry->kind, section->kind, sizeof entry->kind);
        KILN_EACH (piece, &section->pieces) KILN_PUSH(arena, &file, *piece);
        header->file_size += entry++->size;
    }
    header->checksum = head_checksum((const char *)header, size);
    return file;
}

static bool starts_with(kiln_bytes file, const char *prefix, size_t size) {
    return file.size >= size && !memcmp(file.data, prefix, size);
}

/* Ultralytics puts a 32-bit length and that many bytes of JSON before the plan. */
static kiln_bytes without_preface(kiln_bytes file) {
    const char *bytes = file.data;
    uint32_t length;
    if (file.size <= sizeof length || starts_with(file, magic, sizeof magic)) return file;
    memcpy(&length, bytes, sizeof length);
    size_t end = sizeof length + length;
    if (end > file.size || bytes[sizeof length] != '{' || bytes[end - 1] != '}') return file;
    return (kiln_bytes){bytes + end, file.size - end};
}

bool kiln_plan_recognize(kiln_bytes file) {
    return starts_with(without_preface(file), magic, sizeof magic);
}

static _Noreturn void refuse_stranger(kiln_bytes file, const char *name) {
    const char *what = "not a Kiln plan; make one from a model with `kiln build`";
    if (!file.size) what = "empty; build or copy the plan again";
    if (starts_with(file, "ftrt", 4) || starts_with(file, "ptrt", 4))
        what =
            "a TensorRT engine, which only TensorRT can open; build a Kiln plan from the ONNX model that it was made from";
    if (starts_with(file, "version https://git-lfs", 23))
        what = "a Git LFS pointer; fetch the plan with `git lfs pull`";
    kiln_raise(KILN_ERROR_PLAN, "%s is %s", name, what);
}

static void demand_intact(bool intact, const char *name) {
    if (!intact)
        kiln_raise(KILN_ERROR_PLAN,
                   "%s is damaged: a checksum does not match; build or copy it again", name);
}

static file_header read_header(kiln_bytes file, const char *name) {
    file_header header = {0};
    if (!starts_with(file, magic, sizeof magic)) refuse_stranger(file, name);
    if (file.size >= sizeof header) memcpy(&header, file.data, sizeof header);
    size_t size = head_size(header.section_count);
    if (file.size < size)
        kiln_raise(KILN_ERROR_PLAN,
                   "%s is cut off or damaged in its header; build or copy it again", name);
    demand_intact(header.checksum == head_checksum(file.data, size), name);
    if (header.version != VERSION)
        kiln_raise(KILN_ERROR_UNSUPPORTED,
                   "%s was written by a newer release of Kiln; upgrade, or build it again", name);
    if (header.file_size != file.size)
        kiln_raise(KILN_ERROR_PLAN,
                   "%s is %s: it has %zu bytes, not %" PRIu64 "; build or copy it again", name,
                   file.size < header.file_size ? "cut off" : "damaged", file.size,
                   header.file_size);
    return header;
}

kiln_sections kiln_container_read(kiln_arena *arena, kiln_bytes file, const char *name) {
    file = without_preface(file);
    file_header header = read_header(file, name);
    const char *bytes = file.data;
    size_t offset = head_size(header.section_count);
    kiln_sections sections = {0};
    for (size_t i = 0; i < header.section_count; i++) {
        table_entry entry;
        memcpy(&entry, bytes + sizeof header + i * sizeof entry, sizeof entry);
        demand_intact(entry.offset == offset && entry.size <= file.size - offset &&
                          entry.size % KILN_PLAN_ALIGNMENT == 0,
                      name);
        kiln_section section = {.version = entry.version, .checksum = entry.checksum};
        memcpy(section.kind, entry.kind, sizeof entry.kind);
        KILN_PUSH(arena, &section.pieces, (kiln_bytes){bytes + offset, entry.size});
        demand_intact(checksum(&section.pieces) == entry.checksum, name);
        KILN_PUSH(arena, &sections, section);
        offset += entry.size;
    }
    demand_intact(offset == file.size, name);
    return sections;
}
