// NVRTC's double. It preprocesses a kernel, rewrites its inline PTX and shared variables into calls
// to the driver's double, and compiles the result into a shared library for the host.
#include "interface.h"
#include "system.h"

#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

#ifdef _WIN32
#define LINK_OPTIONS                                                                               \
    "-Wl,--entry=0", "-lucrtbase", "-lmingwex", "-lucrtbase", "-lmingw32", "-lmsvcrt", "-lgcc"
#else
#define LINK_OPTIONS "-l:libm.so.6", "-lgcc"
#endif

namespace {

namespace fs = std::filesystem;
using std::string;
using Strings = std::vector<string>;

enum { COMPILATION_ERROR = 6 };
const int architectures[] = {75, 80, 86, 87, 89, 90, 100, 120};

const char entry_point[] = R"(
HOST_EXPORT size_t host_attach(HostMachine *machine) { return host_machine = machine, sizeof(Params); }
HOST_EXPORT void host_enter(const void *p) { kernel(*(const Params *)p); }
)";

struct Program {
    std::map<string, string> files;
    string log, image;
};

string setting(const char *name, const char *otherwise) {
    const char *value = getenv(name);
    return value ? value : otherwise;
}

string read_file(const fs::path &path) {
    std::ostringstream text;
    text << std::ifstream(path, std::ios::binary).rdbuf();
    return text.str();
}

string on_host(const fs::path &path) { return path.generic_string().substr(strlen(HOST_ROOT)); }

bool run(Strings command, const fs::path &log) {
    command.insert(command.begin(), {"/bin/sh", "-c", R"(exec "$@" 2>>"$0")", on_host(log)});
    std::vector<char *> arguments;
    for (string &word : command) arguments.push_back(word.data());
    arguments.push_back(nullptr);
    return run_on_host(arguments.data());
}

bool is_word(char c) { return isalnum(c) || c == '_'; }

// The first of `stops` at or after `at` that is outside strings and brackets.
size_t find_outside(const string &text, size_t at, const char *stops) {
    for (int depth = 0; at < text.size(); at++) {
        char c = text[at];
        if (!depth && strchr(stops, c)) break;
        if (c == '"')
            for (at++; text[at] != '"'; at++) at += text[at] == '\\';
        depth += (c == '(') - (c == ')');
    }
    return at;
}

Strings split_outside(const string &text, const char *separator) {
    Strings parts;
    for (size_t at = 0, end; at <= text.size(); at = end + 1) {
        end = find_outside(text, at, separator);
        parts.push_back(text.substr(at, end - at));
    }
    return parts;
}

string rewrite_asm(const string &inside) {
    Strings sections = split_outside(inside, ":");
    sections.resize(3);
    string operands;
    for (int section = 1; section <= 2; section++)
        for (const string &operand : split_outside(sections[section], ","))
            if (size_t open = operand.find('('); open != string::npos)
                operands +=
                    (section == 1 ? "host_output" : "host_input") + operand.substr(open) + ",";
    return "do { static void *host_parsed; HostOperand host_operands[] = {" + operands +
           "{}}; host_machine->run_ptx(&host_parsed, " + sections[0] +
           ", host_operands); } while (0)";
}

string rewrite_shared(const string &declaration, bool is_dynamic) {
    size_t end = std::min(declaration.find('['), declaration.size()), start = end;
    while (is_word(declaration[start - 1])) start--;
    string name = declaration.substr(start, end - start);
    if (is_dynamic)
        return "char *" + name + " = host_machine->shared_window + HOST_DYNAMIC_SHARED_START";
    return "struct host_" + name + " {" + declaration + ";}; auto &" + name +
           " = host_shared<host_" + name + ">()." + name;
}

string rewrite(const string &text) {
    string out;
    for (size_t at = 0, end; at < text.size(); at = end) {
        for (end = at + 1; is_word(text[at]) && is_word(text[end]);) end++;
        string word = text.substr(at, end - at);
        if (word == "asm") {
            size_t open = text.find('(', end) + 1;
            end = find_outside(text, open, ")") + 1;
            out += rewrite_asm(text.substr(open, end - 1 - open));
        } else if (word == "__shared__") {
            size_t storage = out.rfind("extern");
            bool is_dynamic = out.find_first_not_of(" \n", storage + 6) == string::npos;
            if (is_dynamic) out.resize(storage);
            size_t start = std::exchange(end, text.find(';', end));
            out += rewrite_shared(text.substr(start, end - start), is_dynamic);
        } else {
            out += word;
        }
    }
    return out;
}

bool compile(Program &program, const fs::path &folder, const string &architecture) {
    for (const auto &[name, text] : program.files)
        std::ofstream(folder / name, std::ios::binary) << text;
    int sm = stoi(architecture);
    if (!run({HOST_COMPILER, "-E", "-P", "-xc++", "-std=c++17", "-nostdinc", "-include",
              string(INCLUDE_FOLDER) + "/builtins.h", "-D__CUDA_ARCH__=" + std::to_string(10 * sm),
              "-D__CUDACC_VER_MAJOR__=13", "-D__CUDACC_VER_MINOR__=0", on_host(folder / "stub"),
              "-o", on_host(folder / "plain")},
             folder / "log"))
        return false;
    string source = rewrite(read_file(folder / "plain"));
    string level = "-O" + setting("KILN_DOUBLE_OPTIMIZE", "0");
    fs::path cached =
        fs::path(HOST_ROOT CACHE_FOLDER) / std::to_string(std::hash<string>()(level + source));
    if (!fs::exists(cached)) {
        std::ofstream(folder / "kernel.ii", std::ios::binary) << source;
        if (!run({HOST_COMPILER,
                  level,
                  "-std=c++17",
                  "-w",
                  "-pipe",
                  "-shared",
                  "-fPIC",
                  "-nostdlib",
                  "-fvisibility=hidden",
                  "-fwrapv",
                  "-fno-strict-aliasing",
                  "-fno-exceptions",
                  "-fno-threadsafe-statics",
                  "-fno-asynchronous-unwind-tables",
                  "-fsanitize=alignment,bounds",
                  "-fsanitize-undefined-trap-on-error",
                  on_host(folder / "kernel.ii"),
                  "-o",
                  on_host(folder / "library.image"),
                  LINK_OPTIONS},
                 folder / "log"))
            return false;
        fs::rename(folder / "library.image", cached);
    }
    string library = read_file(cached);
    HostImage header{{}, library.size()};
    memcpy(header.magic, HOST_IMAGE_MAGIC, sizeof header.magic);
    program.image = string(reinterpret_cast<char *>(&header), sizeof header) + library;
    return true;
}

} // namespace

// As old as the driver. No real NVRTC has this minor version, so their cached cubins never mix.
EXPORT int nvrtcVersion(int *major, int *minor) {
    *major = stoi(setting("KILN_DOUBLE_DRIVER", "13000")) / 1000;
    *minor = 99;
    return 0;
}

EXPORT const char *nvrtcGetErrorString(int) { return "an error in NVRTC's double"; }

EXPORT int nvrtcGetNumSupportedArchs(int *count) {
    *count = std::size(architectures);
    return 0;
}

EXPORT int nvrtcGetSupportedArchs(int *list) {
    memcpy(list, architectures, sizeof architectures);
    return 0;
}

EXPORT int nvrtcCreateProgram(Program **program, const char *source, const char *, int count,
                              const char *const *texts, const char *const *names) {
    *program = new Program;
    (*program)->files["stub"] = string(source) + entry_point;
    for (int i = 0; i < count; i++) (*program)->files[names[i]] = texts[i];
    return 0;
}

EXPORT int nvrtcDestroyProgram(Program **program) {
    delete std::exchange(*program, nullptr);
    return 0;
}

EXPORT int nvrtcCompileProgram(Program *program, int count, const char *const *options) {
    string architecture = "90";
    for (int i = 0; i < count; i++)
        if (const char *name = strstr(options[i], "=sm_")) architecture = name + 4;
    fs::path folder = make_own_folder(HOST_ROOT CACHE_FOLDER);
    bool compiled = compile(*program, folder, architecture);
    program->log = read_file(folder / "log");
    fs::remove_all(folder);
    return compiled ? 0 : COMPILATION_ERROR;
}

EXPORT int nvrtcGetProgramLogSize(Program *program, size_t *size) {
    *size = program->log.size() + 1;
    return 0;
}

EXPORT int nvrtcGetProgramLog(Program *program, char *log) {
    memcpy(log, program->log.c_str(), program->log.size() + 1);
    return 0;
}

EXPORT int nvrtcGetCUBINSize(Program *program, size_t *size) {
    *size = program->image.size();
    return 0;
}

EXPORT int nvrtcGetCUBIN(Program *program, char *image) {
    program->image.copy(image, program->image.size());
    return 0;
}
