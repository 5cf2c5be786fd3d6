/* Checksums, and mapped files that are held to them. */
#pragma once

#include "base/files.h"

/* The hash of the hashes of each megabyte of the pieces joined, so that threads can share the work.
 */
uint64_t kiln_checksum(const kiln_bytes *pieces, size_t count);

/* Weights stay in the files that they were read from. Such a file is sealed with checksums once it
 * has been read, and whatever reads it later verifies them before giving a result. Deleting it, or
 * renaming another over it, changes nothing. */
typedef struct {
    kiln_bytes bytes;
    uint64_t checksum;
} kiln_seal;

typedef struct {
    const char *path; /* absolute */
    kiln_bytes bytes;
    const kiln_mapping *mapping;
    KILN_LIST(kiln_seal) seals;
} kiln_mapped_file;

typedef KILN_LIST(kiln_mapped_file) kiln_mapped_files;
kiln_bytes kiln_file_map_listed(kiln_arena *arena, const char *path, kiln_mapped_files *files);
/* Seals each file whole. */
void kiln_seal_files(kiln_arena *arena, kiln_mapped_files *files);
/* The first is quick, as it reads only files that were touched. The second reads them all. */
void kiln_demand_files_unchanged(const kiln_mapped_files *files);
void kiln_verify_files(const kiln_mapped_files *files);
