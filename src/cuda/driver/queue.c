#include "cuda/driver/queue.h"

#include "cuda/driver/footprint.h"
#include "cuda/driver/streams.h"

#include <math.h>
#include <string.h>

enum {
    STREAMS = 4,
    CACHED_SHAPES = 32,   /* for each segment */
    MOST_TWINS = 4,       /* graphs of one shape, at different addresses */
    SHORTEST_GRAPH = 3,   /* fewer launches are as quick without one */
    STEADY_RISES = 2,     /* after which sizes are taken to keep rising */
    GRAPH_OVERLAP = 12030 /* the first driver whose graphs keep dependent launch */
};

/* A segment at one set of its key symbols. It gets its graph when it is seen for the second time.
 */
typedef struct {
    uint64_t last_use; /* 0 if the entry is free */
    int64_t *key;
    kiln_arena *graph_arena;
    void *graph;      /* executable */
    void **nodes;     /* by launch; NULL for one that was skipped, or else perhaps `unknown_node` */
    char **addresses; /* of the segment's movable buffers, as the graph has them */
    int64_t *patched; /* its patched symbols, likewise */
    bool is_twin;     /* of another entry with its key, so it is the first to give way */
} replay;

static char unknown_node;

typedef struct segment {
    struct segment *other_length; /* another that starts at the same launch */
    uint32_t first, count;
    kiln_footprint uses;
    replay replays[CACHED_SHAPES], *latest;
    int rises;                 /* runs in a row whose key was new, and above the last */
    uint64_t left[MOST_TWINS]; /* hashes of the last sets of addresses that updates replaced */
    unsigned moves;
} segment;

struct kiln_queue {
    const kiln_executable *executable;
    kiln_device *device;
    kiln_arena *arena;
    void *parameters;
    void *streams[STREAMS]; /* private streams, only ever captured */
    void *fence;            /* forks and joins the streams */
    void **finished;        /* events, by awaited launch */
    void *stopwatch[3];
    segment **segments;  /* by first launch */
    bool *moved, *stale; /* by buffer and by launch, for the segment being updated */
    uint64_t clock;
};

static void *new_stream(kiln_queue *queue, unsigned flags) {
    void **stream = kiln_cuda_owned(queue->device, queue->arena, kiln_cu.cuStreamDestroy_v2);
    KILN_CU(cuStreamCreate, stream, flags);
    return *stream;
}

static void *private_stream(kiln_queue *queue, uint32_t branch) {
    if (!queue->streams[branch])
        queue->streams[branch] = new_stream(queue, KILN_CU_STREAM_NON_BLOCKING);
    return queue->streams[branch];
}

static void record(kiln_queue *queue, void **event, void *stream) {
    if (!*event) *event = kiln_cuda_create_fence(queue->device, queue->arena);
    KILN_CU(cuEventRecord, *event, stream);
}

kiln_queue *kiln_cuda_open_queue(kiln_executable *executable, kiln_arena *arena, void **stream) {
    const kiln_program *program = executable->program;
    kiln_queue *queue = KILN_NEW(arena, kiln_queue, 1);
    queue->executable = executable;
    queue->device = executable->device;
    queue->arena = arena;
    queue->parameters = kiln_alloc(arena, executable->parameter_bytes, 1);
    queue->finished = KILN_NEW(arena, void *, program->launches.count);
    queue->segments = KILN_NEW(arena, segment *, program->launches.count);
    queue->moved = KILN_NEW(arena, bool, program->buffers.count);
    queue->stale = KILN_NEW(arena, bool, program->launches.count);
    /* A blocking stream, so that it follows what the caller queued on the default one. */
    if (stream) *stream = new_stream(queue, 0);
    return queue;
}

static const kiln_launch *launch_at(const kiln_queue *queue, uint32_t index) {
    return &queue->executable->program->launches.items[index];
}

/* False if the launch is skipped. */
static bool launch_one(kiln_queue *queue, const kiln_frame *frame, uint32_t index, void *stream,
                       bool may_overlap) {
    const kiln_launch *launch = launch_at(queue, index);
    kiln_cu_kernel_node kernel;
    if (!kiln_cuda_prepare(queue->executable, index, frame, &queue->parameters, &kernel))
        return false;
    kiln_cu_launch_attribute attributes[3];
    kiln_cu_launch_config config = {
        .shared_bytes = kernel.shared_bytes, .stream = stream, .attributes = attributes};
    memcpy(config.grid, kernel.grid, sizeof config.grid);
    memcpy(config.block, kernel.block, sizeof config.block);
    if (launch->cluster > 1)
        attributes[config.attribute_count++] = (kiln_cu_launch_attribute){
            KILN_CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, {{(unsigned)launch->cluster, 1, 1}}};
    if (launch->is_cooperative)
        attributes[config.attribute_count++] =
            (kiln_cu_launch_attribute){KILN_CU_LAUNCH_ATTRIBUTE_COOPERATIVE, {{1}}};
    if (may_overlap && launch->overlaps && kiln_cu.version >= GRAPH_OVERLAP)
        attributes[config.attribute_count++] = (kiln_cu_launch_attribute){
            KILN_CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, {{1}}};
    int result = kiln_cu.cuLaunchKernelEx(&config, kernel.function, kernel.parameters, NULL);
    kiln_cuda_check_launch(queue->executable, index, result, "launching");
    return true;
}

static void launch_in_order(kiln_queue *queue, const kiln_frame *frame, uint32_t first,
                            uint32_t count) {
    bool after_kernel = false;
    for (uint32_t index = first; index < first + count; index++)
        after_kernel |= launch_one(queue, frame, index, frame->stream, after_kernel);
}

/* Streams count from the first launch's, so that launches in any one stream need no fork. */
typedef struct {
    kiln_queue *queue;
    const kiln_frame *frame;
    uint32_t first, count;
    void **nodes;               /* NULL if they are not wanted */
    bool after_kernel[STREAMS]; /* whether the stream's last step was a launch */
    bool is_open;
} capture;

static uint32_t branch_of(const capture *pass, uint32_t index) {
    return (launch_at(pass->queue, index)->stream - launch_at(pass->queue, pass->first)->stream) %
           STREAMS;
}

static void *last_node(void *stream) {
    int status;
    void **nodes = NULL;
    size_t count = 0;
    int result = kiln_cu.cuStreamGetCaptureInfo_v2(stream, &status, NULL, NULL, &nodes, &count);
    return !result && count == 1 ? nodes[0] : &unknown_node;
}

static void capture_launch(capture *pass, uint32_t index) {
    kiln_queue *queue = pass->queue;
    uint32_t branch = branch_of(pass, index);
    void *stream = queue->streams[branch];
    KILN_EACH (other, &launch_at(queue, index)->waits_for) {
        if (*other < pass->first || *other >= index || branch_of(pass, *other) == branch) continue;
        KILN_CU(cuStreamWaitEvent, stream, queue->finished[*other], 0);
        pass->after_kernel[branch] = false;
    }
    if (launch_one(queue, pass->frame, index, stream, pass->after_kernel[branch])) {
        pass->after_kernel[branch] = true;
        if (pass->nodes) pass->nodes[index - pass->first] = last_node(stream);
    }
    if (queue->executable->launches[index].awaited) record(queue, &queue->finished[index], stream);
}

static void follow(capture *pass, uint32_t waiter, uint32_t leader) {
    kiln_queue *queue = pass->queue;
    record(queue, &queue->fence, queue->streams[leader]);
    KILN_CU(cuStreamWaitEvent, private_stream(queue, waiter), queue->fence, 0);
    pass->after_kernel[waiter] = false;
}

static void capture_pass(capture *pass) {
    bool used[STREAMS] = {0};
    for (uint32_t i = 0; i < pass->count; i++) used[branch_of(pass, pass->first + i)] = true;
    for (uint32_t branch = 1; branch < STREAMS; branch++)
        if (used[branch]) follow(pass, branch, 0);
    for (uint32_t i = 0; i < pass->count; i++) capture_launch(pass, pass->first + i);
    for (uint32_t branch = 1; branch < STREAMS; branch++)
        if (used[branch]) follow(pass, 0, branch);
}

static void abandon_capture(void *resource) {
    const capture *pass = resource;
    void *graph = NULL;
    if (pass->is_open) kiln_cu.cuStreamEndCapture(pass->queue->streams[0], &graph);
    if (graph) kiln_cu.cuGraphDestroy(graph);
}

/* An executable graph that belongs to `arena`. Its template stays too, as it owns the nodes. */
static void *make_graph(kiln_arena *arena, capture request, int passes) {
    kiln_queue *queue = request.queue;
    capture *pass = kiln_copy(arena, &request, 1, sizeof request);
    void **template = kiln_cuda_owned(queue->device, arena, kiln_cu.cuGraphDestroy);
    void **graph = kiln_cuda_owned(queue->device, arena, kiln_cu.cuGraphExecDestroy);
    kiln_arena_defer(arena, abandon_capture, pass);
    KILN_CU(cuStreamBeginCapture_v2, private_stream(queue, 0),
            KILN_CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
    pass->is_open = true;
    for (int i = 0; i < passes; i++) {
        capture_pass(pass);
        if (pass->frame->next) pass->frame = pass->frame->next;
    }
    pass->is_open = false;
    KILN_CU(cuStreamEndCapture, queue->streams[0], template);
    KILN_CU(cuGraphInstantiateWithFlags, graph, *template, 0);
    return *graph;
}

static segment *find_segment(kiln_queue *queue, uint32_t first, uint32_t count) {
    for (segment *known = queue->segments[first]; known; known = known->other_length)
        if (known->count == count) return known;
    segment *fresh = KILN_NEW(queue->arena, segment, 1);
    fresh->uses = kiln_footprint_of(queue->arena, queue->executable->program, first, count);
    fresh->first = first;
    fresh->count = count;
    fresh->other_length = queue->segments[first];
    return queue->segments[first] = fresh;
}

static void forget_graph(replay *entry) {
    kiln_arena_destroy(entry->graph_arena);
    entry->graph_arena = NULL;
    entry->graph = NULL;
}

static bool has_key(const segment *part, const replay *entry, const int64_t *symbols) {
    for (size_t i = 0; i < part->uses.key.count; i++)
        if (entry->key[i] != symbols[part->uses.key.items[i].symbol]) return false;
    return true;
}

static void take_key(const segment *part, replay *entry, const int64_t *symbols) {
    for (size_t i = 0; i < part->uses.key.count; i++)
        entry->key[i] = symbols[part->uses.key.items[i].symbol];
}

static bool mark_readers(kiln_queue *queue, const kiln_symbol_readers *readers, size_t count,
                         const int64_t *values, const int64_t *symbols) {
    bool changed = false;
    for (size_t i = 0; i < count; i++) {
        if (values[i] == symbols[readers[i].symbol]) continue;
        KILN_EACH (index, &readers[i].launches) queue->stale[*index] = true;
        changed = true;
    }
    return changed;
}

/* Whether no size is below the last run's, and a good part of the launches stay as they were. */
static bool has_risen(kiln_queue *queue, const segment *part, const int64_t *symbols) {
    const kiln_footprint *uses = &part->uses;
    for (size_t i = 0; i < uses->key.count; i++)
        if (symbols[uses->key.items[i].symbol] < part->latest->key[i]) return false;
    memset(queue->stale + part->first, 0, part->count * sizeof *queue->stale);
    mark_readers(queue, uses->key.items, uses->key.count, part->latest->key, symbols);
    uint32_t stale = 0;
    for (uint32_t i = 0; i < part->count; i++) stale += queue->stale[part->first + i];
    return 4 * stale <= 3 * part->count;
}

static replay *use(kiln_queue *queue, segment *part, replay *entry) {
    entry->last_use = ++queue->clock;
    return part->latest = entry;
}

static replay *reuse(kiln_queue *queue, segment *part, replay *entry, const int64_t *symbols) {
    forget_graph(entry);
    if (!entry->key) entry->key = KILN_NEW(queue->arena, int64_t, part->uses.key.count);
    take_key(part, entry, symbols);
    entry->is_twin = false;
    return use(queue, part, entry);
}

static uint64_t worth(const replay *entry) { return entry->is_twin ? 1 : 2 * entry->last_use; }

/* NULL for a key not seen lately, which then takes the place of the stalest. Sizes that keep
 * rising, as a decoder's past does, will not come again, so the last run's graph goes on with them.
 */
static replay *find_replay(kiln_queue *queue, segment *part, const int64_t *symbols) {
    replay *stalest = part->replays;
    for (replay *entry = part->replays; entry < part->replays + CACHED_SHAPES; entry++) {
        if (entry->last_use && has_key(part, entry, symbols)) {
            part->rises = 0;
            return use(queue, part, entry);
        }
        if (worth(entry) < worth(stalest)) stalest = entry;
    }
    part->rises = part->latest && has_risen(queue, part, symbols) ? part->rises + 1 : 0;
    if (part->rises >= STEADY_RISES) {
        part->rises = STEADY_RISES;
        return part->latest;
    }
    reuse(queue, part, stalest, symbols);
    return NULL;
}

static bool has_addresses(const segment *part, const replay *entry, const kiln_frame *frame) {
    for (size_t i = 0; i < part->uses.movable.count; i++)
        if (entry->addresses[i] != frame->buffers[part->uses.movable.items[i]]) return false;
    return true;
}

static uint64_t add_address(uint64_t hash, const char *address) {
    return (hash ^ (uintptr_t)address) * 0x9E3779B97F4A7C15u + 1;
}

/* Whether a graph lately left the frame's addresses. If not, the entry's are about to be left. */
static bool comes_back(segment *part, const replay *entry, const kiln_frame *frame) {
    uint64_t wanted = 0, had = 0;
    for (size_t i = 0; i < part->uses.movable.count; i++) {
        wanted = add_address(wanted, frame->buffers[part->uses.movable.items[i]]);
        had = add_address(had, entry->addresses[i]);
    }
    for (size_t i = 0; i < MOST_TWINS; i++)
        if (part->left[i] == wanted) return true;
    part->left[part->moves++ % MOST_TWINS] = had;
    return false;
}

/* A graph with one new address is uploaded again whole. Callers mostly go round a few buffers, as a
 * caching allocator does, so addresses that come back get a graph of their own. */
static replay *find_twin(kiln_queue *queue, segment *part, replay *entry, const kiln_frame *frame) {
    if (!entry->graph || part->rises || has_addresses(part, entry, frame)) return entry;
    replay *vacant = NULL;
    int count = 0;
    for (replay *other = part->replays; other < part->replays + CACHED_SHAPES; other++) {
        if (!other->last_use) vacant = vacant ? vacant : other;
        if (!other->last_use || !has_key(part, other, frame->symbols)) continue;
        if (other->graph && has_addresses(part, other, frame)) return use(queue, part, other);
        count++;
    }
    if (!vacant || count == MOST_TWINS || !comes_back(part, entry, frame)) return entry;
    reuse(queue, part, vacant, frame->symbols)->is_twin = true;
    return vacant;
}

static void build_replay(kiln_queue *queue, const segment *part, replay *entry,
                         const kiln_frame *frame) {
    const kiln_footprint *uses = &part->uses;
    forget_graph(entry);
    take_key(part, entry, frame->symbols);
    kiln_arena *arena = kiln_arena_create(kiln_scratch());
    entry->nodes = KILN_NEW(arena, void *, part->count);
    entry->addresses = KILN_NEW(arena, char *, uses->movable.count);
    entry->patched = KILN_NEW(arena, int64_t, uses->patched.count);
    for (size_t i = 0; i < uses->movable.count; i++)
        entry->addresses[i] = frame->buffers[uses->movable.items[i]];
    for (size_t i = 0; i < uses->patched.count; i++)
        entry->patched[i] = frame->symbols[uses->patched.items[i].symbol];
    entry->graph =
        make_graph(arena, (capture){queue, frame, part->first, part->count, entry->nodes}, 1);
    kiln_arena_adopt(queue->arena, entry->graph_arena = arena);
}

static bool touches_moved(const kiln_queue *queue, uint32_t index) {
    KILN_EACH (argument, &launch_at(queue, index)->arguments)
        if (argument->address.buffer && queue->moved[argument->address.buffer->id]) return true;
    return false;
}

/* Marks the launches whose arguments differ from the graph's; false if none does. */
static bool mark_stale(kiln_queue *queue, const segment *part, replay *entry,
                       const kiln_frame *frame) {
    const kiln_footprint *uses = &part->uses;
    bool moved = false;
    for (size_t i = 0; i < uses->movable.count; i++) {
        uint32_t id = uses->movable.items[i];
        moved |= queue->moved[id] = entry->addresses[i] != frame->buffers[id];
        entry->addresses[i] = frame->buffers[id];
    }
    if (!moved && !uses->patched.count && !part->rises) return false;
    for (uint32_t index = part->first; index < part->first + part->count; index++)
        queue->stale[index] = moved && touches_moved(queue, index);
    bool changed =
        mark_readers(queue, uses->key.items, uses->key.count, entry->key, frame->symbols);
    changed |= mark_readers(queue, uses->patched.items, uses->patched.count, entry->patched,
                            frame->symbols);
    take_key(part, entry, frame->symbols);
    for (size_t i = 0; i < uses->patched.count; i++)
        entry->patched[i] = frame->symbols[uses->patched.items[i].symbol];
    return moved || changed;
}

/* Gives the graph's nodes the frame's arguments. If that fails, the entry has no graph. */
static void update_replay(kiln_queue *queue, const segment *part, replay *entry,
                          const kiln_frame *frame) {
    if (!mark_stale(queue, part, entry, frame)) return;
    void *graph = entry->graph;
    entry->graph = NULL;
    for (uint32_t i = 0; i < part->count; i++) {
        kiln_cu_kernel_node kernel;
        if (!queue->stale[part->first + i]) continue;
        void *node = entry->nodes[i];
        bool runs = kiln_cuda_prepare(queue->executable, part->first + i, frame, &queue->parameters,
                                      &kernel);
        if (runs != (node != NULL) || node == &unknown_node ||
            (runs && kiln_cu.cuGraphExecKernelNodeSetParams(graph, node, &kernel)))
            return;
    }
    entry->graph = graph;
}

void kiln_cuda_run(kiln_queue *queue, const kiln_frame *frame, uint32_t first, uint32_t count) {
    bool direct = count < SHORTEST_GRAPH || frame->is_captured;
    segment *part = direct ? NULL : find_segment(queue, first, count);
    replay *entry = direct ? NULL : find_replay(queue, part, frame->symbols);
    if (!entry) {
        launch_in_order(queue, frame, first, count);
        return;
    }
    entry = find_twin(queue, part, entry, frame);
    if (entry->graph) update_replay(queue, part, entry, frame);
    if (!entry->graph) build_replay(queue, part, entry, frame);
    KILN_CU(cuGraphLaunch, entry->graph, frame->stream);
}

double kiln_cuda_time(kiln_queue *queue, const kiln_frame *frame, uint32_t first, uint32_t count,
                      int repeats) {
    const kiln_device_ops *ops = queue->device->ops;
    kiln_arena *arena = kiln_arena_create(kiln_scratch());
    kiln_cuda_update_carveouts(queue->executable);
    void *graph = make_graph(arena, (capture){queue, frame, first, count}, repeats);
    /* The first replay warms the caches, and keeps the GPU busy while the others are queued. */
    for (size_t i = 0; i < KILN_COUNT(queue->stopwatch); i++) {
        if (!queue->stopwatch[i])
            queue->stopwatch[i] = ops->create_event(queue->device, queue->arena);
        KILN_CU(cuGraphLaunch, graph, frame->stream);
        ops->record(queue->device, queue->stopwatch[i], frame->stream);
    }
    double best_ms = INFINITY;
    for (size_t i = 1; i < KILN_COUNT(queue->stopwatch); i++)
        best_ms = fmin(best_ms,
                       ops->elapsed(queue->device, queue->stopwatch[i - 1], queue->stopwatch[i]));
    kiln_arena_destroy(arena);
    return 1000 * best_ms / repeats;
}
