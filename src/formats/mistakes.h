/* Files that people give by mistake for a model. */
#pragma once

#include "base/files.h"

/* Raises, saying what the file is and what to do, if it is of a kind that is known to be no model.
 */
void kiln_refuse_mistakes(kiln_bytes bytes);

/* The same, by weaker signs, for a file that no reader has claimed. It always raises. */
_Noreturn void kiln_refuse_unknown_format(kiln_bytes bytes);

bool kiln_is_lfs_pointer(kiln_bytes bytes);
