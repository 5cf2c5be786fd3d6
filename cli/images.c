#include "images.h"

#include "npy.h"
#include "paths.h"
#include "tensors.h"

#include <stdlib.h>
#include <string.h>

/* Nothing is imported from the working folder, which may hold anybody's files. */
static const char program[] = "import sys\n"
                              "sys.path = [folder for folder in sys.path if folder]\n"
                              "try: from tensorkiln._image_input import main\n"
                              "except ImportError: sys.exit(1)\n"
                              "main(*sys.argv[1:])";

bool cli_is_image(const char *path, const char *bytes, size_t size) {
    static const char *const suffixes[] = {".jpg",  ".jpeg", ".png",  ".bmp",  ".gif",
                                           ".webp", ".tif",  ".tiff", ".pbm",  ".pgm",
                                           ".ppm",  ".tga",  ".jp2",  ".avif", ".heic"};
    static const char *const signatures[] = {"\xFF\xD8\xFF", "\x89PNG", "GIF8", "II*"};
    for (size_t i = 0; i < CLI_COUNT(suffixes); i++)
        if (cli_has_suffix(path, suffixes[i])) return true;
    for (size_t i = 0; i < CLI_COUNT(signatures); i++)
        if (size >= 4 && strncmp(bytes, signatures[i], strlen(signatures[i])) == 0) return true;
    return size >= 12 && memcmp(bytes + 8, "WEBP", 4) == 0;
}

static const char *flag_or(const cli_arguments *arguments, const char *key, const char *fallback) {
    return cli_value(arguments, key) ? cli_value(arguments, key) : fallback;
}

kiln_tensor cli_read_image(const cli_arguments *arguments, const char *path,
                           const kiln_tensor *form) {
    const char *python = cli_environment("KILN_PYTHON");
    if (!python) python = cli_system.python;
    const char *words[] = {python,
                           "-c",
                           program,
                           path,
                           cli_shape_text(form->shape, form->rank),
                           cli_is_float(form->dtype) ? "float64" : kiln_dtype_name(form->dtype),
                           flag_or(arguments, "pixels", ""),
                           flag_or(arguments, "resize", "stretch"),
                           flag_or(arguments, "channels", "RGB"),
                           NULL};
    size_t size;
    bool succeeded;
    char *answer = cli_output_of(words, &size, &succeeded);
    if (!answer || !size)
        cli_fail(
            "cannot read %s: images need Python with tensorkiln[images] installed, and %s is not that; set KILN_PYTHON, or give a .npy file",
            path, python);
    if (!succeeded) cli_fail("%s", answer);
    kiln_tensor tensor;
    const char *problem = cli_parse_npy(answer, size, &tensor);
    if (problem) cli_fail("cannot read what %s made of %s: %s", python, path, problem);
    free(answer);
    if (cli_is_float(form->dtype) && !cli_value(arguments, "pixels"))
        cli_warn(
            "the pixels of %s are scaled to run from 0 to 1; if the model wants others, give --pixels MEAN:SCALE",
            path);
    return tensor;
}
