#include "base/seals.h"

#include "base/machine.h"
#include "base/map.h"
#include "base/numbers.h"
#include "base/threads.h"

enum { CHUNK = 1 << 20, CHUNKS_PER_THREAD = 8 };

typedef struct {
    const kiln_bytes *piece; /* where it starts */
    size_t offset, size;
} chunk;

typedef struct {
    KILN_LIST(chunk) chunks;
    uint64_t *hashes;
} hashing;

static void hash_chunk(void *user, size_t index) {
    hashing *job = user;
    chunk at = job->chunks.items[index];
    if (at.offset + at.size <= at.piece->size) {
        const char *data = (const char *)at.piece->data + at.offset;
        job->hashes[index] = kiln_hash(data, at.size, 0);
        if (at.piece->release) kiln_file_release_pages(data, at.size);
        return;
    }
    char *joined = kiln_alloc(kiln_scratch(), at.size, 1);
    for (size_t done = 0, part; done < at.size; done += part, at.piece++, at.offset = 0) {
        const char *data = (const char *)at.piece->data + at.offset;
        part = kiln_min((int64_t)(at.size - done), (int64_t)(at.piece->size - at.offset));
        memcpy(joined + done, data, part);
        if (at.piece->release) kiln_file_release_pages(data, part);
    }
    job->hashes[index] = kiln_hash(joined, at.size, 0);
}

uint64_t kiln_checksum(const kiln_bytes *pieces, size_t count) {
    kiln_arena *arena = kiln_arena_create(kiln_scratch());
    hashing job = {0};
    size_t left = 0, offset = 0;
    for (size_t i = 0; i < count; i++) left += pieces[i].size;
    for (size_t i = 0; i < count; offset -= pieces[i++].size)
        for (; offset < pieces[i].size; offset += CHUNK) {
            size_t size = kiln_min((int64_t)left, CHUNK);
            KILN_PUSH(arena, &job.chunks, (chunk){&pieces[i], offset, size});
            left -= size;
        }
    size_t chunks = job.chunks.count;
    job.hashes = KILN_NEW(arena, uint64_t, chunks);
    int threads = chunks > CHUNKS_PER_THREAD
                      ? (int)kiln_min(kiln_core_count(), (int64_t)chunks / CHUNKS_PER_THREAD)
                      : 1;
    kiln_parallel(threads, chunks, hash_chunk, &job);
    /* The system maps a page's neighbours with it, which may be those of a finished chunk. */
    for (size_t i = 0; i < count; i++)
        if (pieces[i].release) kiln_file_release_pages(pieces[i].data, pieces[i].size);
    uint64_t checksum = kiln_hash(job.hashes, chunks * sizeof(uint64_t), 0);
    kiln_arena_destroy(arena);
    return checksum;
}

kiln_bytes kiln_file_map_listed(kiln_arena *arena, const char *path, kiln_mapped_files *files) {
    kiln_mapped_file file = {kiln_absolute_path(arena, path)};
    file.mapping = kiln_mapping_open(arena, path, &file.bytes);
    KILN_PUSH(arena, files, file);
    return file.bytes;
}

static _Noreturn void refuse_changed(const kiln_mapped_file *file) {
    kiln_raise(KILN_ERROR_FILE,
               "%s was overwritten after it was read, and Kiln keeps no other copy of its weights; "
               "read it again, or write new files under another name",
               file->path);
}

static uint64_t checksum_of_mapped(kiln_bytes bytes) {
    bytes.release = true;
    return kiln_checksum(&bytes, 1);
}

void kiln_seal_files(kiln_arena *arena, kiln_mapped_files *files) {
    KILN_EACH (file, files) {
        KILN_PUSH(arena, &file->seals, {file->bytes, checksum_of_mapped(file->bytes)});
        if (kiln_mapping_state(file->mapping) >= KILN_FILE_WRITTEN) refuse_changed(file);
    }
}

static void verify(const kiln_mapped_files *files, kiln_file_state least_to_read) {
    KILN_EACH (file, files) {
        kiln_file_state state = kiln_mapping_state(file->mapping);
        if (state == KILN_FILE_CUT || (state == KILN_FILE_WRITTEN && !file->seals.count))
            refuse_changed(file);
        KILN_EACH (seal, &file->seals)
            if (state >= least_to_read && checksum_of_mapped(seal->bytes) != seal->checksum)
                refuse_changed(file);
    }
}

void kiln_demand_files_unchanged(const kiln_mapped_files *files) {
    verify(files, KILN_FILE_TOUCHED);
}

void kiln_verify_files(const kiln_mapped_files *files) { verify(files, KILN_FILE_UNTOUCHED); }
