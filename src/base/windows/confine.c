/* A confined library's import is bound again, to a stand-in that passes on other threads' calls.
 * NVRTC has a C library of its own, so the console's handlers are all that it shares. */
#include "base/library.h"
#include "base/threads.h"
#include "base/windows/system.h"

#include <string.h>

static _Thread_local bool is_confined;

static BOOL WINAPI confined_set_handler(PHANDLER_ROUTINE handler, BOOL adds) {
    return is_confined || SetConsoleCtrlHandler(handler, adds);
}

static void bind_import(IMAGE_THUNK_DATA *slot) {
    ULONG_PTR stand_in = (ULONG_PTR)confined_set_handler;
    DWORD protection;
    HMODULE own;
    if (slot->u1.Function == stand_in ||
        !VirtualProtect(slot, sizeof *slot, PAGE_READWRITE, &protection))
        return;
    slot->u1.Function = stand_in;
    VirtualProtect(slot, sizeof *slot, protection, &protection);
    /* The library may call the stand-in after the host has closed Kiln. */
    GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_PIN,
                       (const wchar_t *)&kiln_libraries, &own);
}

static void bind_imports(char *image) {
    const IMAGE_NT_HEADERS *headers = (void *)(image + ((IMAGE_DOS_HEADER *)image)->e_lfanew);
    DWORD at = headers->OptionalHeader.DataDirectory[IMAGE_DIRECTORY_ENTRY_IMPORT].VirtualAddress;
    const IMAGE_IMPORT_DESCRIPTOR *from = (void *)(image + at);
    for (; at && from->OriginalFirstThunk; from++) {
        const IMAGE_THUNK_DATA *names = (void *)(image + from->OriginalFirstThunk);
        IMAGE_THUNK_DATA *slots = (void *)(image + from->FirstThunk);
        for (size_t i = 0; names[i].u1.AddressOfData; i++) {
            if (IMAGE_SNAP_BY_ORDINAL(names[i].u1.Ordinal)) continue;
            const IMAGE_IMPORT_BY_NAME *import = (void *)(image + names[i].u1.AddressOfData);
            if (!strcmp((const char *)import->Name, "SetConsoleCtrlHandler"))
                bind_import(&slots[i]);
        }
    }
}

void kiln_library_call_confined(kiln_library *library, void (*call)(void *user), void *user) {
    static kiln_mutex binding;
    kiln_mutex_lock(&binding);
    bind_imports((char *)library);
    kiln_mutex_unlock(&binding);
    is_confined = true;
    call(user);
    is_confined = false;
}
