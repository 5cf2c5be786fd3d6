#include "formats/mistakes.h"

#include "base/ascii.h"
#include "formats/caffe/caffe.h"
#include "formats/caffe/prototxt.h"
#include "formats/protobuf.h"

#include <string.h>

#define SIGNATURE(text) text, sizeof(text) - 1

static const char pickle[] =
    "a pickle, such as a PyTorch checkpoint; export the network with torch.onnx.export";

static const char utf16[] = "text in UTF-16; save it as UTF-8";

static const struct {
    size_t offset;
    const char *bytes;
    size_t size;
    const char *what;
} mistakes[] = {
    {0, SIGNATURE("\xFF\xFE"), utf16},
    {0, SIGNATURE("\xFE\xFF"), utf16},
    {0, SIGNATURE("7767517"), "an ncnn model; use the ONNX model that it was made from"},
    {0, SIGNATURE("\0\0\0\0\2\0\0\0"), "Darknet's weights; convert them and their .cfg to ONNX"},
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

static bool has_at(kiln_bytes bytes, size_t offset, const char *signature, size_t size) {
    return bytes.size >= offset + size &&
           !memcmp((const char *)bytes.data + offset, signature, size);
}

bool kiln_is_lfs_pointer(kiln_bytes bytes) {
    return has_at(bytes, 0, SIGNATURE("version https://git-lfs"));
}

/* The first of its text that is not blank. */
static const char *opening(kiln_bytes bytes) {
    const char *start =
        kiln_string(kiln_scratch(), bytes.data, bytes.size < 4096 ? bytes.size : 4096);
    return start + strspn(start, "\xEF\xBB\xBF \t\r\n");
}

static _Noreturn void refuse(const char *what) { kiln_raise(KILN_ERROR_MODEL, "this is %s", what); }

/* Ultralytics writes the length of some JSON, the JSON, and then the engine. */
static void refuse_prefaced_engine(kiln_bytes bytes) {
    if (!has_at(bytes, 3, SIGNATURE("\0{\""))) return;
    const unsigned char *length = bytes.data;
    size_t end = 4 + (length[0] | (size_t)length[1] << 8 | (size_t)length[2] << 16);
    if (has_at(bytes, end, SIGNATURE("KILNPLAN")))
        refuse(
            "a plan behind Ultralytics' preface; open it with Ultralytics, or build from its ONNX model");
    if (has_at(bytes, end - 1, SIGNATURE("}")))
        refuse(
            "a TensorRT engine that Ultralytics exported; export with format=onnx, and build from that");
}

void kiln_refuse_mistakes(kiln_bytes bytes) {
    if (!bytes.size) kiln_raise(KILN_ERROR_MODEL, "the file is empty; download or export it again");
    if (kiln_is_lfs_pointer(bytes))
        refuse("a Git LFS pointer, not the model itself; fetch the model with `git lfs pull`");
    const char *text = opening(bytes);
    bool is_xml = kiln_begins_with_word(text, "<?xml");
    if (is_xml && strstr(text, "<net "))
        refuse("an OpenVINO model; use the ONNX model that it was made from");
    if (is_xml || !strncmp(text, "<!", 2) || kiln_begins_with_word(text, "<html"))
        refuse("a web page, not a model; download the raw file instead");
    for (size_t i = 0; i < KILN_COUNT(mistakes); i++)
        if (has_at(bytes, mistakes[i].offset, mistakes[i].bytes, mistakes[i].size))
            refuse(mistakes[i].what);
    if (kiln_is_prototxt(bytes) && !strstr(text, "layer") &&
        (strstr(text, "\nmax_batch_size") || strstr(text, "\nplatform") ||
         strstr(text, "\nbackend")))
        refuse("a Triton model's configuration; give the model's own file");
}

/* A count of tensors, and then lines that hold a name, a count and hexadecimal floats. */
static bool is_wts(const char *text) {
    static const char digits[] = "0123456789";
    size_t count = strspn(text, digits), gap = strspn(text + count, "\r\n");
    const char *blank = strchr(text, ' ');
    return count && gap && blank && strspn(blank + 1, digits);
}

/* A GraphDef starts with a node, which starts with its name and its operation. */
static bool is_frozen_graph(kiln_bytes bytes) {
    kiln_wire_field node, field;
    if (!kiln_wire_try_next(&bytes, &node) || node.number != 1 || node.wire != KILN_WIRE_BYTES)
        return false;
    kiln_bytes fields = kiln_wire_bytes(&node);
    for (uint32_t number = 1; number <= 2; number++)
        if (!kiln_wire_try_next(&fields, &field) || field.number != number ||
            field.wire != KILN_WIRE_BYTES)
            return false;
    return true;
}

#define BEGINS_WITH(bytes, ...)                                                                    \
    kiln_prototxt_begins_with(bytes, (const char *[]){__VA_ARGS__, NULL})

void kiln_refuse_unknown_format(kiln_bytes bytes) {
    const char *text = opening(bytes);
    refuse_prefaced_engine(bytes);
    if (BEGINS_WITH(bytes, "net", "net_param", "train_net", "test_net", "test_iter",
                    "test_interval", "test_initialization", "base_lr", "lr_policy", "max_iter",
                    "display", "momentum", "weight_decay", "snapshot", "snapshot_prefix",
                    "solver_mode", "type"))
        refuse(
            "a Caffe solver, which says how to train; give the network's own prototxt, often deploy.prototxt");
    if (BEGINS_WITH(bytes, "node", "versions", "library", "saved_model_schema_version"))
        refuse("a TensorFlow graph as text; convert the frozen graph to ONNX with tf2onnx");
    if (BEGINS_WITH(bytes, "ir_version"))
        refuse("an ONNX model as text; save it in binary, with onnx.save");
    if (BEGINS_WITH(bytes, "item")) refuse("a TensorFlow label map, not a model");
    if (strstr(text, "[net]") || strstr(text, "[network]"))
        refuse("a Darknet configuration; convert it and its weights to ONNX");
    if (is_wts(text))
        refuse(
            "a .wts file, which holds only weights; export the network that it came from to ONNX");
    if (*text == '{') refuse("JSON, such as a model's configuration; export the network to ONNX");
    if (is_frozen_graph(bytes))
        refuse("a frozen TensorFlow graph; convert it to ONNX with tf2onnx");
    if (kiln_is_caffemodel(bytes))
        kiln_raise(
            KILN_ERROR_MODEL,
            "this looks like a caffemodel; give its prototxt as the model, and this file with --weights");
    refuse("not an ONNX, Caffe or UFF model");
}
