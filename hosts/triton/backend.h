/* What the back end's files share. A function that gives false or NULL has filled `error`. */
#ifndef KILN_TRITON_BACKEND_H
#define KILN_TRITON_BACKEND_H

#include "json.h"
#include "server.h"

/* An input or output of the engine. */
typedef struct {
    const char *name;
    kiln_tensor signature;
    bool is_optional; /* a request may leave it out */
    bool is_state;    /* an output that the server keeps for the sequence's next request */
} tb_port;

typedef struct {
    size_t count;
    tb_port *items;
} tb_ports;

/* One version of one model. Its instances on a device share an engine. */
typedef struct {
    host_pool pool;
    triton_model *handle;
    json config, settings; /* the model's as it was given, and the back end's */
    const char *path;
    kiln_engine *engines[1 + HOST_MOST_GPUS]; /* the CPU's is first */
    tb_ports inputs, outputs;
    int64_t max_batch; /* 0 if tensors have no batch axis */
} tb_model;

/* Here and below, a `gpu` of -1 is the CPU, or host memory. */
bool tb_open_model(tb_model *model, kiln_error *error);
kiln_engine *tb_engine(tb_model *model, int gpu, kiln_error *error);
void tb_close_model(tb_model *model);

/* Finds the ports and the largest batch, holds the configuration to them, and completes it. */
bool tb_configure(tb_model *model, kiln_engine *engine, kiln_error *error);

typedef struct {
    void *data;
    size_t size;
    int gpu;
} tb_buffer;

typedef struct {
    triton_instance *handle;
    const tb_model *model;
    int gpu;
    kiln_context *context;
    tb_buffer *staging; /* for each input, where its pieces are joined: on the host, then the GPU */
} tb_instance;

/* Answers and releases every request. */
void tb_execute(tb_instance *instance, triton_request **requests, size_t count);

#endif
