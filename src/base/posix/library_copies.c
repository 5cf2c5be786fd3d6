/* The loader maps a file only once, so a copy of a library needs a file of its own, in memory. */
#include "base/library.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <unistd.h>

/* Passing the limit on a file's size would end the process. */
static bool copy_file(const char *path, int to) {
    int from = open(path, O_RDONLY | O_CLOEXEC);
    if (from < 0) return false;
    struct stat status;
    struct rlimit limit;
    bool is_copied = !fstat(from, &status) && !getrlimit(RLIMIT_FSIZE, &limit) &&
                     (rlim_t)status.st_size < limit.rlim_cur &&
                     sendfile(to, from, NULL, (size_t)status.st_size) == status.st_size;
    close(from);
    return is_copied;
}

/* The file stays open, or the loader would take the next one with its number for this library. */
static kiln_library *load_copy(kiln_library *library) {
    const struct link_map *loaded;
    if (dlinfo(library, RTLD_DI_LINKMAP, (void *)&loaded)) return NULL;
    int file = memfd_create("kiln-library", MFD_CLOEXEC);
    if (file < 0) return NULL;
    char name[32];
    snprintf(name, sizeof name, "/proc/self/fd/%d", file);
    bool is_taken = dlopen(name, RTLD_NOW | RTLD_NOLOAD);
    kiln_library *copy =
        !is_taken && copy_file(loaded->l_name, file) ? kiln_library_open(name, NULL) : NULL;
    if (!copy) close(file);
    return copy;
}

kiln_library *kiln_library_copy(kiln_library *library, size_t index) {
    static _Atomic(kiln_library *) original, copies[KILN_MOST_LIBRARY_COPIES];
    static atomic_bool is_claimed[KILN_MOST_LIBRARY_COPIES];
    kiln_library *first = NULL;
    if (!atomic_compare_exchange_strong(&original, &first, library) && first != library)
        return NULL;
    if (!atomic_exchange(&is_claimed[index], true)) copies[index] = load_copy(library);
    return copies[index];
}
