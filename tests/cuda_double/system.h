// What the doubles need of the system: Linux, or else Wine on Linux.
#pragma once

#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

#ifdef _WIN32
#include <windows.h>

#define EXPORT extern "C" __declspec(dllexport)

inline char *map_pages(size_t bytes) {
    return static_cast<char *>(
        VirtualAlloc(nullptr, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE));
}
inline void unmap_pages(char *start, size_t) { VirtualFree(start, 0, MEM_RELEASE); }
inline void protect_pages(char *start, size_t bytes, bool is_usable) {
    DWORD before;
    VirtualProtect(start, bytes, is_usable ? PAGE_READWRITE : PAGE_NOACCESS, &before);
}

inline void *open_library(const std::filesystem::path &path) { return LoadLibraryW(path.c_str()); }
inline void close_library(void *library) { FreeLibrary(static_cast<HMODULE>(library)); }
inline void *find_symbol(void *library, const char *name) {
    return reinterpret_cast<void *>(GetProcAddress(static_cast<HMODULE>(library), name));
}

// Linux's root, among Wine's drives.
#define HOST_ROOT "Z:"
inline unsigned long process_id() { return GetCurrentProcessId(); }

// The compiler is Linux's, and CreateProcess cannot wait for such a program.
inline bool run_on_host(char *const *arguments) {
    void *spawn = find_symbol(GetModuleHandleW(L"ntdll.dll"), "__wine_unix_spawnvp");
    return spawn && !reinterpret_cast<LONG (*)(char *const *, int)>(spawn)(arguments, true);
}
#else
#include <dlfcn.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define EXPORT extern "C" __attribute__((visibility("default")))

inline char *map_pages(size_t bytes) {
    void *start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return start == MAP_FAILED ? nullptr : static_cast<char *>(start);
}
inline void unmap_pages(char *start, size_t bytes) { munmap(start, bytes); }
inline void protect_pages(char *start, size_t bytes, bool is_usable) {
    mprotect(start, bytes, is_usable ? PROT_READ | PROT_WRITE : PROT_NONE);
}

inline void *open_library(const std::filesystem::path &path) {
    return dlopen(path.c_str(), RTLD_NOW);
}
inline void close_library(void *library) { dlclose(library); }
inline void *find_symbol(void *library, const char *name) { return dlsym(library, name); }

#define HOST_ROOT ""
inline unsigned long process_id() { return getpid(); }

inline bool run_on_host(char *const *arguments) {
    pid_t child;
    int status = posix_spawn(&child, arguments[0], nullptr, nullptr, arguments, environ);
    return !status && waitpid(child, &status, 0) == child && !status;
}
#endif

// A new, empty folder inside `parent`.
inline std::filesystem::path make_own_folder(const std::filesystem::path &parent) {
    std::filesystem::create_directories(parent);
    for (int serial = 0;; serial++) {
        auto folder =
            parent / ("kiln-double-" + std::to_string(process_id()) + "-" + std::to_string(serial));
        std::error_code is_going;
        if (std::filesystem::create_directory(folder, is_going)) return folder;
        if (serial > 1 << 16) abort();
    }
}
