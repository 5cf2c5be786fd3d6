/* The operating system, as the rest of the library sees it. Only one subfolder of base, such as
 * posix/, calls the system; a port adds another that defines the same names.
 * Text is UTF-8, and errors name the path and the system's reason. */
#pragma once

#include "base/cache.h"
#include "base/files.h"
#include "base/machine.h"
#include "base/paths.h"
#include "base/seals.h"
#include "base/threads.h"
