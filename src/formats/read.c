/* Tells a model's format by its content, and reads it. */
#include "base/ascii.h"
#include "formats/caffe/caffe.h"
#include "formats/mistakes.h"
#include "formats/onnx/onnx.h"
#include "formats/uff/uff.h"

/* Writers put the IR version first. */
static bool is_onnx(kiln_bytes bytes) {
    kiln_wire_field first;
    return kiln_wire_try_next(&bytes, &first) && first.number == 1 &&
           first.wire == KILN_WIRE_VARINT;
}

static kiln_status try_read_weights(kiln_network *network, kiln_bytes bytes,
                                    kiln_caffe_weights *weights, kiln_error *error) {
    KILN_GUARD(error);
    kiln_refuse_mistakes(bytes);
    *weights = kiln_read_caffemodel(network, bytes);
    return kiln_guard_leave();
}

static kiln_caffe_weights read_weights(kiln_network *network, const char *path) {
    kiln_caffe_weights weights = {path ? KILN_CAFFE_INVENTED : KILN_CAFFE_NO_WEIGHTS};
    kiln_error cause;
    if (path && *path &&
        try_read_weights(network, kiln_file_map_listed(network->arena, path, &network->files),
                         &weights, &cause))
        kiln_raise(cause.code, "its weights, %s: %s", path, cause.message);
    return weights;
}

static void read_model(kiln_network *network, const kiln_model_file *file,
                       const char *weights_path) {
    kiln_refuse_mistakes(file->bytes);
    if (kiln_is_prototxt(file->bytes)) {
        kiln_caffe_weights weights = read_weights(network, weights_path);
        kiln_read_caffe(network, file->bytes, &weights);
        return;
    }
    if (!is_onnx(file->bytes)) kiln_refuse_unknown_format(file->bytes);
    if (weights_path)
        kiln_raise(KILN_ERROR_ARGUMENT, "only a Caffe prototxt takes a separate weights file");
    if (kiln_is_uff(file->bytes))
        kiln_read_uff(network, file->bytes, file->mapped);
    else
        kiln_read_onnx(network, file);
}

static kiln_status try_read_model(kiln_network *network, const kiln_model_file *file,
                                  const char *weights_path, kiln_error *error) {
    KILN_GUARD(error);
    read_model(network, file, weights_path);
    return kiln_guard_leave();
}

kiln_status kiln_network_read(const char *path, const char *weights_path, kiln_network **network,
                              kiln_error *error) {
    KILN_GUARD(error);
    if (!path || !network) kiln_raise(KILN_ERROR_ARGUMENT, "kiln_network_read was given NULL");
    *network = NULL;
    kiln_network *fresh = kiln_network_new(kiln_scratch());
    kiln_model_file file = {kiln_file_map_listed(fresh->arena, path, &fresh->files), true,
                            kiln_folder_of(kiln_scratch(), path), path};
    kiln_error cause;
    if (try_read_model(fresh, &file, weights_path, &cause)) {
        kiln_demand_files_unchanged(&fresh->files);
        /* Its first bytes are just like an ONNX or UFF file's. */
        if (kiln_is_same_word(kiln_file_name(path), "saved_model.pb"))
            kiln_raise(
                KILN_ERROR_MODEL,
                "%s: this is a TensorFlow SavedModel; convert its folder to ONNX with tf2onnx",
                path);
        kiln_raise(cause.code, "%s: %s", path, cause.message);
    }
    kiln_seal_files(fresh->arena, &fresh->files);
    kiln_arena_adopt(NULL, fresh->arena);
    *network = fresh;
    return kiln_guard_leave();
}

kiln_status kiln_network_read_bytes(const void *data, size_t size, const char *folder,
                                    kiln_network **network, kiln_error *error) {
    KILN_GUARD(error);
    if ((!data && size) || !network)
        kiln_raise(KILN_ERROR_ARGUMENT, "kiln_network_read_bytes was given NULL");
    *network = NULL;
    kiln_network *fresh = kiln_network_new(kiln_scratch());
    kiln_model_file file = {{kiln_copy(fresh->arena, data, size, 1), size}, false, folder, NULL};
    read_model(fresh, &file, NULL);
    kiln_seal_files(fresh->arena, &fresh->files);
    kiln_arena_adopt(NULL, fresh->arena);
    *network = fresh;
    return kiln_guard_leave();
}

const char *kiln_network_file(const kiln_network *network, size_t index) {
    return index < network->files.count ? network->files.items[index].path : NULL;
}
