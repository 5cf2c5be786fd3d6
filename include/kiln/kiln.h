/* TensorKiln: compiles a trained network into a tuned engine, and runs it.
 *
 *     file -> kiln_network -> kiln_build -> kiln_engine -> kiln_context -> kiln_context_run
 *
 * A function that can fail returns a status and fills the caller's kiln_error, which may be NULL.
 * Every release function accepts NULL, and objects may be released in any order. */
#ifndef KILN_KILN_H
#define KILN_KILN_H

#include "kiln/calibration.h"
#include "kiln/config.h"
#include "kiln/engine.h"
#include "kiln/generate.h"
#include "kiln/inspect.h"
#include "kiln/measure.h"
#include "kiln/network.h"
#include "kiln/plugin.h"
#include "kiln/session.h"
#include "kiln/tensorrt.h"
#include "kiln/types.h"

#endif
