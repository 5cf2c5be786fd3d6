#include "base/matrix_unit.h"

#include <sys/syscall.h>
#include <unistd.h>

bool kiln_system_grants_matrix_unit(void) {
#ifdef SYS_arch_prctl
    enum { REQUEST_STATE = 0x1023, TILE_DATA = 18 };
    return !syscall(SYS_arch_prctl, REQUEST_STATE, TILE_DATA);
#else
    return false;
#endif
}
