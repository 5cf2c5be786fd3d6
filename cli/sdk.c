/* kiln sdk: a folder laid out like TensorRT's archive. It is made when it is asked for, since a
 * wheel cannot hold links, and only what has changed is written, so that `make` rebuilds nothing.
 */
#include "sdk.h"

#include "cli.h"

#include <errno.h>
#include <inttypes.h>
#include <string.h>

static const struct {
    const char *major, *minor, *patch;
} versions[] = {{"10", "16", "1"}, {"8", "6", "1"}, {"7", "2", "3"}};

static const char *const libraries[] = {"nvinfer",      "nvinfer_plugin",   "nvinfer_vc_plugin",
                                        "nvinfer_lean", "nvinfer_dispatch", "nvonnxparser",
                                        "nvparsers",    "nvcaffe_parser"};

static const char *replaced(const char *text, const char *mark, const char *value) {
    for (const char *at; (at = strstr(text, mark));)
        text = cli_format("%.*s%s%s", (int)(at - text), text, value, at + strlen(mark));
    return text;
}

/* Where a file is made, before it takes its place. */
static const char *draft_of(const char *path) {
    const char *folder = cli_format("%.*s", (int)(cli_file_name(path) - path), path);
    if (!cli_make_folders(folder))
        cli_fail("cannot make the folder %s: %s", folder, strerror(errno));
    return cli_format("%s.%d", path, cli_process_id());
}

static void put_in_place(bool is_made, const char *draft, const char *path) {
    if (is_made && cli_replace_file(draft, path)) return;
    int reason = errno;
    cli_remove_file(draft);
    cli_fail("cannot write %s: %s", path, strerror(reason));
}

static void write_text(const char *path, const char *text) {
    size_t size;
    if (cli_stat(path).kind == CLI_REGULAR_FILE && !strcmp(cli_read_file(path, &size), text))
        return;
    const char *draft = draft_of(path);
    FILE *file = cli_open(draft, "wb");
    bool is_written = file && fputs(text, file) >= 0;
    put_in_place(file && fclose(file) == 0 && is_written, draft, path);
}

static void write_link(const char *path, const char *target) {
    if (cli_stands_for(path, target)) return;
    const char *draft = draft_of(path);
    put_in_place(cli_link_file(target, draft), draft, path);
}

static void write_libraries(const char *folder, const char *library, const char *major) {
    for (size_t i = 0; i < CLI_COUNT(libraries); i++) {
        write_link(cli_format("%s/lib/lib%s.so", folder, libraries[i]), library);
        write_link(cli_format("%s/lib/lib%s.so.%s", folder, libraries[i], major), library);
    }
}

/* Every one leads to the DLL, which trtexec also needs beside it. */
static void write_import_libraries(const char *folder, const char *library, const char *major) {
    const char *name = cli_system.import_library, *beside = cli_folder_of(library);
    const char *imports = cli_joined(beside, name);
    if (cli_stat(imports).kind == CLI_NO_FILE) imports = cli_format("%s/../lib/%s", beside, name);
    if (cli_stat(imports).kind == CLI_NO_FILE)
        cli_fail("%s is missing from %s, and from the lib folder beside that", name, beside);
    write_link(cli_format("%s/bin/%s", folder, cli_file_name(library)), library);
    write_link(cli_format("%s/lib/%s", folder, name), imports);
    for (size_t i = 0; i < CLI_COUNT(libraries); i++) {
        write_link(cli_format("%s/lib/%s.lib", folder, libraries[i]), imports);
        write_link(cli_format("%s/lib/%s_%s.lib", folder, libraries[i], major), imports);
    }
}

/* Tells one installation's folders from another's. */
static uint32_t hash_of(const char *text) {
    uint32_t hash = 2166136261U;
    for (; *text; text++) hash = (hash ^ (unsigned char)*text) * 16777619U;
    return hash;
}

static int run(const cli_arguments *arguments) {
    const char *wanted = arguments->operand_count ? arguments->operands[0] : versions->major;
    size_t v = 0;
    while (v < CLI_COUNT(versions) && strcmp(versions[v].major, wanted) != 0) v++;
    if (v == CLI_COUNT(versions))
        cli_wrong_usage(arguments->command, "the version must be 7, 8 or 10, not \"%s\"", wanted);
    const char *library = cli_library_file(), *command = cli_command_file(),
               *home = cli_data_folder();
    if (!library || !command) cli_fail("cannot find where Kiln is installed: %s", strerror(errno));
    if (!home) cli_fail("there is no folder for the user's data; set %s", cli_system.data_variable);
    const char *parts[] = {"kiln", "sdk", cli_format("%08" PRIx32, hash_of(library)), wanted};
    const char *folder = home;
    for (size_t i = 0; i < CLI_COUNT(parts); i++) folder = cli_joined(folder, parts[i]);

    for (const cli_sdk_file *file = cli_sdk_files; file->name; file++) {
        const char *text = replaced(file->text, "@major@", wanted);
        text = replaced(replaced(text, "@minor@", versions[v].minor), "@patch@", versions[v].patch);
        write_text(cli_format("%s/%s", folder, replaced(file->name, ".in", "")), text);
    }
    write_link(cli_format("%s/bin/trtexec%s", folder, cli_system.program_suffix), command);
    write_link(cli_format("%s/lib/%s", folder, cli_file_name(library)), library);
    (cli_system.import_library ? write_import_libraries : write_libraries)(folder, library, wanted);
    puts(folder);
    return 0;
}

const cli_command cli_sdk = {
    "sdk",
    "[7|8|10]",
    "Prints a folder that stands in for TensorRT's, to compile C++ programs with.",
    "It has include/, lib/ and bin/trtexec, and presents that version of the API: 10 by default.\n"
    "Kiln's own headers are there too. The folder lies under XDG_DATA_HOME, or ~/.local/share;\n"
    "on Windows, under LOCALAPPDATA.",
    .max_operands = 1,
    .run = run,
};
