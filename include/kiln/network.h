/* A network: named layers in ONNX's vocabulary, read from a file or added one by one. */
#ifndef KILN_NETWORK_H
#define KILN_NETWORK_H

#include "kiln/types.h"

typedef struct kiln_network kiln_network;

/* Reads an ONNX, Caffe or UFF model, told apart by content. `weights_path` names a prototxt's
 * caffemodel, and is NULL otherwise. */
KILN_API kiln_status kiln_network_read(const char *path, const char *weights_path,
                                       kiln_network **network, kiln_error *error);

/* Reads a model from memory, which it copies. External data is sought in `folder`, or refused if
 * that is NULL. */
KILN_API kiln_status kiln_network_read_bytes(const void *data, size_t size, const char *folder,
                                             kiln_network **network, kiln_error *error);

KILN_API void kiln_network_release(kiln_network *network);

#endif
