/* A confined library's imports are bound again, to stand-ins that pass on other threads' calls.
 * Saving and restoring the process's state would not do: a signal can come in between. */
#include "base/library.h"
#include "base/posix/posix.h"
#include "base/threads.h"

#include <dlfcn.h>
#include <link.h>
#include <locale.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

static _Thread_local bool is_confined;

static sighandler_t confined_signal(int number, sighandler_t handler) {
    return is_confined ? SIG_DFL : signal(number, handler);
}

static char *confined_setlocale(int category, const char *name) {
    return is_confined ? "C" : setlocale(category, name);
}

/* NVRTC needs the deeper stack, and puts that limit back. It holds only for the main thread, and
 * copies of NVRTC on other threads could put back each other's. */
static int confined_setrlimit(int resource, const struct rlimit *limit) {
    bool is_needed = resource == RLIMIT_STACK && syscall(SYS_gettid) == getpid();
    return is_confined && !is_needed ? 0 : setrlimit(resource, limit);
}

typedef void (*function)(void);

static function stand_in_for(const char *name) {
    if (!strcmp(name, "signal")) return (function)confined_signal;
    if (!strcmp(name, "setlocale")) return (function)confined_setlocale;
    return strcmp(name, "setrlimit") ? NULL : (function)confined_setrlimit;
}

static Elf64_Xword dynamic_entry(const struct link_map *map, Elf64_Sxword tag) {
    const Elf64_Dyn *entry = map->l_ld;
    while (entry->d_tag != DT_NULL && entry->d_tag != tag) entry++;
    return entry->d_tag == tag ? entry->d_un.d_val : 0;
}

/* The loader protects the pages that end within the RELRO segment. */
static bool is_read_only(const struct link_map *map, uintptr_t page_end) {
    Dl_info found;
    if (!dladdr(map->l_ld, &found)) return false;
    const Elf64_Ehdr *header = found.dli_fbase;
    const Elf64_Phdr *segments = (const Elf64_Phdr *)((const char *)header + header->e_phoff);
    for (int i = 0; i < header->e_phnum; i++) {
        uintptr_t start = map->l_addr + segments[i].p_vaddr;
        if (segments[i].p_type == PT_GNU_RELRO)
            return start < page_end && page_end <= start + segments[i].p_memsz;
    }
    return false;
}

static void bind_import(const struct link_map *map, function *slot, function stand_in) {
    size_t size = (size_t)sysconf(_SC_PAGESIZE);
    char *page = (char *)slot - (uintptr_t)slot % size;
    if (mprotect(page, size, PROT_READ | PROT_WRITE)) return;
    *slot = stand_in;
    if (is_read_only(map, (uintptr_t)page + size)) mprotect(page, size, PROT_READ);
}

static void bind_imports(kiln_library *library) {
    const struct link_map *map;
    if (dlinfo(library, RTLD_DI_LINKMAP, (void *)&map)) return;
    const Elf64_Rela *imports = (const Elf64_Rela *)dynamic_entry(map, DT_JMPREL);
    const Elf64_Sym *symbols = (const Elf64_Sym *)dynamic_entry(map, DT_SYMTAB);
    const char *names = (const char *)dynamic_entry(map, DT_STRTAB);
    size_t count = dynamic_entry(map, DT_PLTRELSZ) / sizeof *imports;
    for (size_t i = 0; i < count; i++) {
        function stand_in = stand_in_for(names + symbols[ELF64_R_SYM(imports[i].r_info)].st_name);
        function *slot = (function *)(map->l_addr + imports[i].r_offset);
        if (stand_in && *slot != stand_in) bind_import(map, slot, stand_in);
    }
}

/* The library may call a stand-in after the host has closed Kiln. */
static void stay_loaded(void) {
    Dl_info own;
    if (dladdr(&kiln_libraries, &own))
        dlopen(own.dli_fname, RTLD_NOW | RTLD_NOLOAD | RTLD_NODELETE);
}

void kiln_library_call_confined(kiln_library *library, void (*call)(void *user), void *user) {
    static kiln_once once;
    static kiln_mutex binding;
    kiln_call_once(&once, stay_loaded);
    kiln_mutex_lock(&binding);
    bind_imports(library);
    kiln_mutex_unlock(&binding);
    locale_t plain = kiln_plain_locale(), before = uselocale(plain);
    is_confined = true;
    call(user);
    is_confined = false;
    uselocale(before);
    freelocale(plain);
}
