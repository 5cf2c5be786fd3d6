/* Mapped files. Windows lets nobody cut one short, so reading it never faults. */
#include "base/windows/system.h"

struct kiln_mapping {
    const char *path;
    kiln_file_status status;
};

static void unmap(void *view) { UnmapViewOfFile(view); }
static void close_section(void *section) { CloseHandle(section); }

kiln_mapping *kiln_mapping_open(kiln_arena *arena, const char *path, kiln_bytes *bytes) {
    kiln_arena *work = kiln_arena_create(kiln_scratch());
    kiln_mapping *mapping = KILN_NEW(arena, kiln_mapping, 1);
    HANDLE file = kiln_open_regular(work, path, &mapping->status);
    mapping->path = kiln_absolute_path(arena, path);
    *bytes = (kiln_bytes){"", (size_t)mapping->status.size};
    if (bytes->size) {
        HANDLE section = CreateFileMappingW(file, NULL, PAGE_READONLY, 0, 0, NULL);
        if (!section) kiln_cannot_read(path, kiln_system_reason());
        kiln_arena_defer(work, close_section, section);
        void *view = MapViewOfFile(section, FILE_MAP_READ, 0, 0, bytes->size);
        if (!view) kiln_cannot_read(path, kiln_system_reason());
        kiln_arena_defer(arena, unmap, view);
        bytes->data = view;
    }
    kiln_arena_destroy(work);
    return mapping;
}

kiln_file_state kiln_mapping_state(const kiln_mapping *mapping) {
    const kiln_file_status *then = &mapping->status, now = kiln_status_of(mapping->path);
    if (!then->size || now.volume != then->volume || now.number != then->number)
        return KILN_FILE_UNTOUCHED;
    if (now.size != then->size ||
        now.times.LastWriteTime.QuadPart != then->times.LastWriteTime.QuadPart)
        return KILN_FILE_WRITTEN;
    return now.times.ChangeTime.QuadPart == then->times.ChangeTime.QuadPart ? KILN_FILE_UNTOUCHED
                                                                            : KILN_FILE_TOUCHED;
}

/* Unlocking pages that are not locked takes them out of the working set. */
void kiln_file_release_pages(const void *data, size_t size) {
    if (size) VirtualUnlock((void *)data, size);
}
