/* The ONNX reader. */
#pragma once

#include "formats/protobuf.h"
#include "network/network.h"

typedef struct {
    kiln_bytes bytes;   /* they outlive the network */
    bool mapped;        /* whether they are a mapped file */
    const char *folder; /* where external data lies, or NULL to refuse it */
    const char *path;   /* NULL if it came from memory */
} kiln_model_file;

void kiln_read_onnx(kiln_network *network, const kiln_model_file *file);

/* Between the reader's own files. */
typedef struct {
    kiln_arena *arena;
    const kiln_model_file *file;
    kiln_mapped_files *files;
    kiln_map external_files; /* kiln_bytes by location */
    kiln_map *opsets;        /* int32_t by domain, for the layers being read */
    int depth;
} kiln_onnx_reader;

kiln_weight kiln_read_onnx_tensor(kiln_onnx_reader *reader, kiln_bytes message);
kiln_weight kiln_read_onnx_sparse_tensor(kiln_onnx_reader *reader, kiln_bytes message);

/* The key and value of a StringStringEntryProto. */
kiln_metadata kiln_read_onnx_entry(kiln_arena *arena, kiln_bytes message);
