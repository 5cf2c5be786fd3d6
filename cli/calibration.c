#include "calibration.h"

#include "npy.h"

#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

/* The files of one input. Those of several inputs pair up in the order of their names. */
typedef struct {
    const char *input; /* NULL for a model's only input */
    const char *source;
    const char **paths;
    size_t count;
    void *data; /* of the file last read */
} sample_files;

typedef struct {
    sample_files *inputs;
    size_t count, next;
    char *batch_paths;
} samples;

static bool is_array_file(const char *name) {
    const char *extension = strrchr(name, '.'), *wanted = ".npy";
    if (*name == '.' || !extension) return false;
    while (*wanted && tolower((unsigned char)*extension) == *wanted) extension++, wanted++;
    return !*wanted && !*extension;
}

static int alphabetically(const void *a, const void *b) {
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

static void add_file(sample_files *files, const char *path) {
    cli_note_input(path);
    files->paths = cli_grow((void *)files->paths, files->count, sizeof path);
    files->paths[files->count++] = path;
}

static void list_files(sample_files *files) {
    cli_file_status source = cli_stat(files->source);
    if (source.kind != CLI_NO_FILE && source.kind != CLI_FOLDER) {
        add_file(files, files->source);
        return;
    }
    char **names = cli_list_folder(files->source);
    if (!names) cli_fail("cannot read %s: %s", files->source, strerror(errno));
    for (; *names; names++)
        if (is_array_file(*names)) add_file(files, cli_format("%s/%s", files->source, *names));
    if (!files->count)
        cli_fail(
            "the calibration data is empty: %s holds no .npy file (for images, use tensorkiln.ImageFolder in Python)",
            files->source);
    qsort((void *)files->paths, files->count, sizeof *files->paths, alphabetically);
}

static sample_files *files_for(const samples *all, const char *input, size_t input_count) {
    for (size_t i = 0; i < all->count; i++)
        if (all->inputs[i].input ? strcmp(all->inputs[i].input, input) == 0 : input_count == 1)
            return &all->inputs[i];
    cli_fail("input \"%s\" has no calibration data; give --calibration %s=FOLDER", input, input);
}

static int32_t next_batch(void *user, size_t count, const char *const *names,
                          kiln_tensor *tensors) {
    samples *all = user;
    cli_suspect(NULL);
    if (all->next == all->inputs[0].count) return 0;
    for (size_t i = 0; i < count; i++) {
        sample_files *files = files_for(all, names[i], count);
        free(files->data);
        tensors[i] = cli_read_npy(files->paths[all->next]);
        files->data = tensors[i].data;
        char *earlier = all->batch_paths;
        all->batch_paths =
            cli_format("%s%s%s", i ? earlier : "", i ? ", " : "", files->paths[all->next]);
        free(earlier);
    }
    for (size_t i = 0; i < all->count; i++)
        if (all->count > count && !all->inputs[i].data)
            cli_fail(
                "--calibration %s belongs to no input of the model, or to one that has data already",
                all->inputs[i].source);
    cli_suspect(all->batch_paths); /* the library cannot name the files that it refuses */
    all->next++;
    return 1;
}

void cli_use_calibration(const cli_arguments *arguments) {
    static samples all;
    all = (samples){0};
    for (const char *value; (value = cli_value_at(arguments, "calibration", all.count));) {
        all.inputs = cli_grow(all.inputs, all.count, sizeof(sample_files));
        sample_files *files = &all.inputs[all.count++];
        const char *equals = cli_stat(value).kind != CLI_NO_FILE ? NULL : strchr(value, '=');
        *files = (sample_files){.source = equals ? equals + 1 : value};
        if (equals) files->input = cli_format("%.*s", (int)(equals - value), value);
        list_files(files);
        if (files->count != all.inputs[0].count)
            cli_fail("%s has %zu samples, but %s has %zu; give each input as many", files->source,
                     files->count, all.inputs[0].source, all.inputs[0].count);
    }
    if (all.count)
        kiln_config_set_calibration(arguments->config, next_batch, &all,
                                    (int64_t)all.inputs[0].count);
}
