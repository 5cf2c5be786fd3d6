/* An engine: a plan, with one of its programs made ready on a device. */
#pragma once

#include "base/map.h"
#include "kiln/engine.h"
#include "kiln/plugin.h"
#include "plan/plan.h"
#include "runtime/device.h"

#include <stdatomic.h>

typedef struct kiln_description kiln_description;

struct kiln_engine {
    kiln_arena *arena; /* owns the engine and all that it points to */
    atomic_long references;
    kiln_plan plan;
    kiln_paths input_files; /* what it was made from, a plan aside */
    kiln_device *device;
    const kiln_program *program;

    kiln_executable *executable;
    char **weights;              /* by buffer id */
    kiln_map inputs, outputs;    /* name -> kiln_port */
    kiln_kernel_info *kernels;   /* by layer */
    const kiln_plugin **plugins; /* by launch; NULL if it calls none */
    kiln_description *_Atomic description;
    _Atomic uint64_t seeds_drawn;
};

/* An empty engine, which dies with `parent` unless it is published. */
kiln_engine *kiln_engine_create(kiln_arena *parent);

/* Loads `program`, which is over the graph of the engine's plan, on the engine's device. */
void kiln_engine_start(kiln_engine *engine, const kiln_program *program);

/* Takes the engine out of its parent arena, to live until it is released. */
kiln_engine *kiln_engine_publish(kiln_engine *engine);
kiln_engine *kiln_engine_retain(kiln_engine *engine);

/* The shapes that a port of the graph may have. Open sizes are -1. */
kiln_tensor kiln_signature(const kiln_value *value);

/* A port with fewer ranges than the graph has profiles keeps its last. NULL if it has none. */
const kiln_range *kiln_port_range(const kiln_port *port, size_t profile);
size_t kiln_profile_count(const kiln_graph *graph);

/* For the arguments of public functions. */
#define KILN_REQUIRE(pointer)                                                                      \
    ((pointer) ? (void)0 : kiln_raise(KILN_ERROR_ARGUMENT, "%s: %s is NULL", __func__, #pointer))
