/* The loader maps a file only once, so a copy of a library needs a file of its own, in memory. */
#include "base/library.h"
#include "base/threads.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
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
    static kiln_mutex mutex;
    static kiln_library *original, *copies[KILN_MOST_LIBRARY_COPIES];
    kiln_mutex_lock(&mutex);
    if (!original) original = library;
    if (library == original && !copies[index]) copies[index] = load_copy(library);
    kiln_library *copy = library == original ? copies[index] : NULL;
    kiln_mutex_unlock(&mutex);
    return copy;
}
