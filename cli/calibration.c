#include "calibration.h"

#include "images.h"
#include "npz.h"
#include "paths.h"
#include "tensors.h"

#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

/* The files of one input. Those of several inputs pair up in their order. */
typedef struct {
    const char *input; /* NULL for a model's only input, or for archives that name theirs */
    const char *source;
    const char **paths;
    size_t count;
    cli_arrays arrays; /* of the file last read */
} sample_files;

typedef struct {
    sample_files *inputs;
    size_t count, next;
    char *batch_paths;
} samples;

static const char for_images[] = "for images, use tensorkiln.ImageFolder in Python";

static bool is_array_file(const char *path) {
    return cli_has_suffix(path, ".npy") || cli_has_suffix(path, ".npz");
}

static int alphabetically(const void *a, const void *b) {
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

static void add_file(sample_files *files, const char *path) {
    cli_note_input(path);
    files->paths = cli_grow((void *)files->paths, files->count, sizeof path);
    files->paths[files->count++] = path;
}

typedef struct folder {
    const char *path;
    const struct folder *parent;
} folder;

/* Hidden files are left out. Links are followed, short of a loop. */
static void add_folder(sample_files *files, const folder *here) {
    for (const folder *above = here->parent; above; above = above->parent)
        if (cli_is_same_file(above->path, here->path)) return;
    char **names = cli_list_folder(here->path);
    if (!names) cli_fail("cannot read %s: %s", here->path, strerror(errno));
    size_t count = 0;
    while (names[count]) count++;
    qsort((void *)names, count, sizeof *names, alphabetically);
    for (; *names; names++) {
        if (**names == '.') continue;
        const char *path = cli_format("%s/%s", here->path, *names);
        if (cli_stat(path).kind == CLI_FOLDER)
            add_folder(files, &(folder){path, here});
        else if (is_array_file(path))
            add_file(files, path);
    }
}

/* A path that is not absolute starts from the list's folder or, failing that, the working one. */
static void add_list(sample_files *files, char *text) {
    const char *list = files->source;
    cli_note_input(list);
    if (strncmp(text, "\xEF\xBB\xBF", 3) == 0) text += 3;
    for (char *line = strtok(text, "\r\n"); line; line = strtok(NULL, "\r\n")) {
        line += strspn(line, " \t");
        for (char *end = line + strlen(line); end > line && isspace((unsigned char)end[-1]);)
            *--end = '\0';
        if (!*line) continue;
        const char *path = cli_expand_home(line);
        const char *beside = cli_format("%.*s%s", (int)(cli_file_name(list) - list), list, path);
        if (!cli_is_absolute(path) && cli_stat(beside).kind != CLI_NO_FILE) path = beside;
        if (cli_is_image(path, "", 0))
            cli_fail("%s lists the image %s; %s", list, line, for_images);
        if (cli_stat(path).kind == CLI_NO_FILE)
            cli_fail("%s lists %.200s, which does not exist", list, line);
        add_file(files, path);
    }
}

static void add_file_or_list(sample_files *files) {
    size_t size;
    char *bytes = cli_read_file(files->source, &size);
    if (cli_holds_arrays(bytes, size))
        add_file(files, files->source);
    else if (strlen(bytes) == size)
        add_list(files, cli_format("%s", bytes));
    else
        cli_fail("%s is not a .npy or .npz file, nor a list of them in UTF-8 (%s)", files->source,
                 for_images);
    free(bytes);
}

static void list_files(sample_files *files) {
    cli_file_status source = cli_stat(files->source);
    if (source.kind == CLI_NO_FILE || source.kind == CLI_FOLDER)
        add_folder(files, &(folder){files->source});
    else if (source.kind == CLI_SPECIAL_FILE || is_array_file(files->source))
        add_file(files, files->source);
    else
        add_file_or_list(files);
    if (!files->count)
        cli_fail("the calibration data is empty: %s holds no .npy or .npz file (%s)", files->source,
                 for_images);
}

static sample_files *files_for(const samples *all, const char *input) {
    for (size_t i = 0; i < all->count; i++)
        if (all->inputs[i].input && strcmp(all->inputs[i].input, input) == 0)
            return &all->inputs[i];
    for (size_t i = 0; i < all->count; i++)
        if (!all->inputs[i].input) return &all->inputs[i];
    return NULL;
}

static void read_sample(samples *all, sample_files *files) {
    const char *path = files->paths[all->next];
    size_t size;
    char *bytes = cli_read_file(path, &size), *earlier = all->batch_paths;
    files->arrays = cli_arrays_in(path, bytes, size);
    free(bytes);
    for (size_t i = 0; i < files->arrays.count; i++) {
        kiln_tensor *tensor = &files->arrays.items[i].tensor, half = *tensor;
        if (half.dtype != KILN_FLOAT16 || !half.data) continue;
        *tensor = cli_convert(&half, KILN_FLOAT64); /* which serves for any float input */
        free(half.data);
    }
    all->batch_paths = cli_format("%s%s%s", earlier ? earlier : "", earlier ? ", " : "", path);
    free(earlier);
}

static int32_t next_batch(void *user, size_t count, const char *const *names,
                          kiln_tensor *tensors) {
    samples *all = user;
    cli_suspect(NULL);
    free(all->batch_paths);
    all->batch_paths = NULL;
    for (size_t i = 0; i < all->count; i++) cli_free_arrays(&all->inputs[i].arrays);
    if (all->next == all->inputs[0].count) return 0;
    for (size_t i = 0; i < count; i++) {
        sample_files *files = files_for(all, names[i]);
        if (files && !files->arrays.count) read_sample(all, files);
        bool takes_only = files && (files->input || count == 1);
        if (!files || !(takes_only || files->arrays.items[0].name))
            cli_fail("input \"%s\" has no calibration data; give --calibration %s=FOLDER", names[i],
                     names[i]);
        tensors[i] = cli_array_for(&files->arrays, files->paths[all->next], names[i], takes_only);
    }
    for (size_t i = 0; i < all->count; i++)
        if (!all->inputs[i].arrays.count)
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
        *files = (sample_files){0};
        files->source = cli_split_named_path(value, &files->input);
        list_files(files);
        if (files->count != all.inputs[0].count)
            cli_fail("%s has %zu samples, but %s has %zu; give each input as many", files->source,
                     files->count, all.inputs[0].source, all.inputs[0].count);
    }
    if (all.count)
        kiln_config_set_calibration(arguments->config, next_batch, &all,
                                    (int64_t)all.inputs[0].count);
}
