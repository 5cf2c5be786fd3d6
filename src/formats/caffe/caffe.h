/* The Caffe reader. */
#pragma once

#include "formats/caffe/prototxt.h"
#include "formats/translation.h"

bool kiln_is_prototxt(kiln_bytes bytes);
bool kiln_is_caffemodel(kiln_bytes bytes);

typedef KILN_LIST(kiln_tensor) kiln_caffe_blobs;

typedef struct {
    enum { KILN_CAFFE_NO_WEIGHTS, KILN_CAFFE_TRAINED, KILN_CAFFE_INVENTED } kind;
    kiln_map layers; /* kiln_caffe_blobs by layer name */
    kiln_bytes file;
    uint64_t random_state;
} kiln_caffe_weights;

/* The bytes are a mapped file that lasts as long as the network. */
kiln_caffe_weights kiln_read_caffemodel(kiln_network *network, kiln_bytes bytes);
void kiln_read_caffe(kiln_network *network, kiln_bytes prototxt, kiln_caffe_weights *weights);

/* Between the reader's own files. */
typedef struct {
    const char *name;
    int rank;
    int64_t channels; /* 0 if not known */
} kiln_caffe_tensor;

typedef struct {
    kiln_translation *t;
    kiln_caffe_weights *weights;
    const kiln_text_field *settings; /* such as its convolution_param, or NULL */
    const char *variant;
    KILN_LIST(kiln_caffe_tensor) in;
    size_t out_count;
    kiln_caffe_tensor *out; /* each starts as the first input */
} kiln_caffe_layer;

typedef struct {
    const char *type, *settings;
    void (*translate)(kiln_caffe_layer *layer);
    size_t min_in, max_in, max_out;
    const char *variant;
} kiln_caffe_type;

extern const kiln_caffe_type kiln_caffe_types[];

/* The layer's weight `index`, in a shape where one size may be -1. If invented, it lies around
 * `typical`. */
const char *kiln_caffe_weight(kiln_caffe_layer *layer, size_t index, kiln_int_span shape,
                              double typical);
/* The weight as it is stored; NULL if weights are invented. */
const kiln_tensor *kiln_caffe_stored(const kiln_caffe_layer *layer, size_t index);
/* The product of the first input's axes first..end-1 if weights are invented, and else -1. */
int64_t kiln_caffe_open_size(const kiln_caffe_layer *layer, int first, int end);

/* A BlobProto, whose data may stay in the message. `layer` is for messages. */
kiln_tensor kiln_read_caffe_blob(kiln_arena *arena, kiln_bytes message, const char *layer);
