/* Tells a model's format by its content, and reads it. */
#include "base/ascii.h"
#include "formats/caffe/caffe.h"
#include "formats/onnx/onnx.h"
#include "formats/uff/uff.h"

#define SIGNATURE(text) text, sizeof(text) - 1

static const char pickle[] =
    "a pickle, such as a PyTorch checkpoint; export the network with torch.onnx.export";

/* Files that people give by mistake. */
static const struct {
    size_t offset;
    const char *bytes;
    size_t size;
    const char *what;
} mistakes[] = {
    {0, SIGNATURE("version https://git-lfs"),
     "a Git LFS pointer, not the model itself; fetch the model with `git lfs pull`"},
    {0, SIGNATURE("KILNPLAN"), "a plan, not a model; load it instead of building it"},
    {0, SIGNATURE("PK\x03\x04"),
     "a zip archive, such as a PyTorch checkpoint; export the network with torch.onnx.export, or unpack the archive"},
    {0, SIGNATURE("\x80\x02"), pickle},
    {0, SIGNATURE("\x80\x03"), pickle},
    {0, SIGNATURE("\x80\x04"), pickle},
    {0, SIGNATURE("\x80\x05"), pickle},
    {0, SIGNATURE("\x1F\x8B"), "a gzip archive; unpack it first"},
    {0, SIGNATURE("\x89HDF"), "an HDF5 file, such as a Keras model; export the network to ONNX"},
    {0, SIGNATURE("\x93NUMPY"), "a NumPy array, not a model"},
    {0, SIGNATURE("GGUF"), "a GGUF file; export the network to ONNX"},
    {0, SIGNATURE("ftrt"), "a TensorRT engine; build from the ONNX model that it was made from"},
    {0, SIGNATURE("ptrt"), "a TensorRT engine; build from the ONNX model that it was made from"},
    {4, SIGNATURE("TFL3"), "a TensorFlow Lite model; convert it to ONNX"},
    {4, SIGNATURE("ORTM"),
     "in ONNX Runtime's own format; use the ONNX model that it was made from"},
    {6, SIGNATURE("\0\0{\""),
     "a safetensors file, which holds only weights; export the network to ONNX"},
};

static bool is_web_page(kiln_bytes bytes) {
    const char *start =
        kiln_string(kiln_scratch(), bytes.data, bytes.size < 256 ? bytes.size : 256);
    start += strspn(start, "\xEF\xBB\xBF \t\r\n");
    return !strncmp(start, "<!", 2) || kiln_begins_with_word(start, "<html") ||
           kiln_begins_with_word(start, "<?xml");
}

static void refuse_mistakes(kiln_bytes bytes) {
    if (!bytes.size) kiln_raise(KILN_ERROR_MODEL, "the file is empty; download or export it again");
    if (is_web_page(bytes))
        kiln_raise(KILN_ERROR_MODEL,
                   "this is a web page, not a model; download the raw file instead");
    for (size_t i = 0; i < KILN_COUNT(mistakes); i++)
        if (bytes.size >= mistakes[i].offset + mistakes[i].size &&
            !memcmp((const char *)bytes.data + mistakes[i].offset, mistakes[i].bytes,
                    mistakes[i].size))
            kiln_raise(KILN_ERROR_MODEL, "this is %s", mistakes[i].what);
}

/* Writers put the IR version first. */
static bool is_onnx(kiln_bytes bytes) {
    kiln_wire_field first;
    return kiln_wire_try_next(&bytes, &first) && first.number == 1 &&
           first.wire == KILN_WIRE_VARINT;
}

static kiln_status try_read_weights(kiln_network *network, kiln_bytes bytes,
                                    kiln_caffe_weights *weights, kiln_error *error) {
    KILN_GUARD(error);
    refuse_mistakes(bytes);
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
    refuse_mistakes(file->bytes);
    if (kiln_is_prototxt(file->bytes)) {
        kiln_caffe_weights weights = read_weights(network, weights_path);
        kiln_read_caffe(network, file->bytes, &weights);
        return;
    }
    if (!is_onnx(file->bytes))
        kiln_raise(
            KILN_ERROR_MODEL,
            kiln_is_caffemodel(file->bytes)
                ? "this looks like a caffemodel; give its prototxt as the model, and this file with --weights"
                : "this is not an ONNX, Caffe or UFF model");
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
