// Streams, events, launches and graphs. Time is made up, and the same on every run.
#include "api.h"

extern "C" {
#include "cuda/driver/entry_points.h"
}

#include <algorithm>
#include <cstring>
#include <functional>
#include <list>
#include <memory>
#include <set>
#include <thread>

namespace {

enum { OLDEST_WITH_GRAPH_OVERLAP = 12030, NON_BLOCKING = 1 };
enum Mode { GLOBAL, THREAD_LOCAL, RELAXED };

struct Stream;

// A node remembers those that must run before it.
struct Node {
    Launch launch;
    size_t place;
    std::set<size_t> after;
    u64 module;
    std::function<int()> other; // if it is no kernel
};

// Calls its owner back when the last reference goes.
using UserObject = std::shared_ptr<void>;

struct Graph {
    std::list<Node> nodes;
    std::vector<UserObject> objects;

    // While it is captured.
    std::vector<Stream *> streams; // the first began it
    u64 id;
    int mode;
    std::thread::id thread;
    bool is_invalidated;
};

struct Stream {
    bool is_blocking = true;
    Graph *capture = nullptr;
    std::set<size_t> after;
    Node *last = nullptr;
};

struct Event {
    double milliseconds = -1;
    Graph *capture = nullptr;
    std::set<size_t> after;
    bool is_pending = false;
};

double now_ms;
std::set<Graph *> captures;
u64 capture_count;
thread_local int thread_mode = GLOBAL;
bool pretends_to_be_busy;
std::map<std::string, u64> counts;

Stream legacy;
thread_local Stream per_thread;

// The default streams are small numbers.
Stream *resolve(void *handle) {
    auto number = reinterpret_cast<uintptr_t>(handle);
    return number < 2 ? &legacy : number == 2 ? &per_thread : static_cast<Stream *>(handle);
}

int invalidate(Graph *capture, int code, const std::string &reason) {
    capture->is_invalidated = true;
    return refuse(code, reason);
}

int refuse_in_capture(Stream *stream, const std::string &what) {
    return invalidate(stream->capture, CAPTURE_UNSUPPORTED,
                      what + " on a stream that is being captured");
}

Graph *blocking_capture() {
    for (Graph *capture : captures)
        for (Stream *member : capture->streams)
            if (member->is_blocking) return capture;
    return nullptr;
}

int check_stream(const Stream *stream) {
    if (stream == &legacy && blocking_capture())
        return invalidate(blocking_capture(), CAPTURE_IMPLICIT,
                          "the legacy stream is used while a blocking one is captured");
    if (stream->capture && stream->capture->is_invalidated)
        return refuse(CAPTURE_INVALIDATED, "an earlier error spoilt the capture");
    return 0;
}

#define ENTER_STREAM(stream)                                                                       \
    ENTER();                                                                                       \
    stream = resolve(stream);                                                                      \
    if (int refusal = check_stream(stream)) return refusal

int add_node(Stream *stream, Node node) {
    node.place = stream->capture->nodes.size();
    node.after = stream->after;
    stream->last = &stream->capture->nodes.emplace_back(node);
    stream->after = {node.place};
    return 0;
}

int do_or_capture(Stream *stream, const std::function<int()> &work) {
    return stream->capture ? add_node(stream, {{}, 0, {}, 0, work}) : work();
}

int check_not_captured(const Event *event) {
    if (!event->capture) return 0;
    if (captures.count(event->capture)) event->capture->is_invalidated = true;
    return refuse(CAPTURED_EVENT, "the event was last recorded in a capture");
}

int fail_for_good(const std::string &reason) {
    refuse(LAUNCH_FAILED, reason);
    is_spoilt = true;
    return LAUNCH_FAILED;
}

int describe(Module *function, const unsigned *grid, const unsigned *block, unsigned shared_bytes,
             void **parameters, Launch &launch) {
    REQUIRE(grid[0] > 0 && grid[1] > 0 && grid[2] > 0 && grid[0] < 1u << 31);
    REQUIRE(grid[1] <= 65535 && grid[2] <= 65535 && grid[0] % launch.cluster == 0);
    REQUIRE(block[0] > 0 && block[0] <= 1024 && block[1] == 1 && block[2] == 1);
    REQUIRE(shared_bytes <= function->most_shared_bytes &&
            launch.cluster <= function->largest_cluster);
    REQUIRE(function->parameter_bytes <= 4096);
    const char *bytes = static_cast<const char *>(parameters[0]);
    launch = {function->enter,
              {bytes, bytes + function->parameter_bytes},
              {grid[0], grid[1], grid[2]},
              block[0],
              launch.cluster,
              shared_bytes,
              launch.overlaps,
              launch.is_cooperative};
    REQUIRE(!launch.is_cooperative || (int)(grid[0] * grid[1] * grid[2]) <= card().multiprocessors);
    return 0;
}

void pass_time(const Launch &launch) {
    now_ms += 2e-3 + 1e-8 * launch.block * launch.grid.x * launch.grid.y * launch.grid.z;
}

int run(const Launch &launch) {
    pass_time(launch);
    std::string failure = run_grid(launch);
    return failure.empty() ? 0 : fail_for_good(failure);
}

// The latest node that may run goes first, so that a missing edge shows.
std::vector<const Node *> running_order(const Graph &graph) {
    std::vector<const Node *> order;
    std::vector<bool> done(graph.nodes.size());
    while (order.size() < graph.nodes.size()) {
        auto next = find_if(graph.nodes.rbegin(), graph.nodes.rend(), [&](const Node &node) {
            return !done[node.place] &&
                   all_of(node.after.begin(), node.after.end(), [&](size_t i) { return done[i]; });
        });
        done[next->place] = true;
        order.push_back(&*next);
    }
    return order;
}

// Whether the first stream follows every node.
bool is_joined(const Graph &graph) {
    std::set<size_t> reached = graph.streams[0]->after;
    for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); node++)
        if (reached.count(node->place)) reached.insert(node->after.begin(), node->after.end());
    return reached.size() == graph.nodes.size();
}

} // namespace

int check_unsafe(const char *call) {
    int refusal = 0;
    for (Graph *capture : captures) {
        bool is_own = capture->thread == std::this_thread::get_id();
        if (is_own ? thread_mode != RELAXED && capture->mode != RELAXED
                   : thread_mode == GLOBAL && capture->mode == GLOBAL)
            refusal = invalidate(capture, CAPTURE_UNSUPPORTED,
                                 std::string(call) + " is prohibited during a capture");
    }
    return refusal;
}

// For tests. While the streams are busy, an event is pending until something waits for it.
EXPORT void double_set_busy(int is_busy) { pretends_to_be_busy = is_busy; }

// For tests: the calls so far that launch, wait for an event, or instantiate or update a graph.
EXPORT int double_count(const char *call) {
    std::lock_guard held(driver_lock);
    return counts[call];
}

EXPORT int cuThreadExchangeStreamCaptureMode(int *mode) { return std::swap(*mode, thread_mode), 0; }

EXPORT int cuStreamCreate(Stream **stream, unsigned flags) {
    ENTER();
    return *stream = new Stream{flags != NON_BLOCKING}, 0;
}

EXPORT int cuStreamDestroy_v2(Stream *stream) {
    ENTER();
    return delete stream, 0;
}

EXPORT int cuStreamSynchronize(Stream *stream) {
    ENTER_STREAM(stream);
    return stream->capture ? refuse_in_capture(stream, "a wait") : check_unsafe(__func__);
}

// A captured copy reads its source in each replay, so that cannot be pageable memory.
EXPORT int cuMemcpyAsync(void *to, const void *from, size_t size, Stream *stream) {
    ENTER_STREAM(stream);
    REQUIRE(stays_in_allocation(to, size) && stays_in_allocation(from, size));
    if (!stream->capture) return memmove(to, from, size), 0;
    auto is_valid = [=] { return is_allocated(to, size) && is_allocated(from, size); };
    if (!is_valid()) return refuse_in_capture(stream, "a copy of pageable memory");
    return do_or_capture(stream, [=] {
        if (!is_valid()) return fail_for_good("a graph copies memory that was freed");
        return memmove(to, from, size), 0;
    });
}

EXPORT int cuLaunchHostFunc(Stream *stream, void (*call)(void *), void *user) {
    ENTER_STREAM(stream);
    return do_or_capture(stream, [=] { return call(user), 0; });
}

EXPORT int cuEventCreate(Event **event, unsigned) {
    ENTER();
    return *event = new Event, 0;
}

EXPORT int cuEventDestroy_v2(Event *event) {
    ENTER();
    return delete event, 0;
}

EXPORT int cuEventRecord(Event *event, Stream *stream) {
    ENTER_STREAM(stream);
    *event = stream->capture ? Event{-1, stream->capture, stream->after}
                             : Event{now_ms, nullptr, {}, pretends_to_be_busy};
    return 0;
}

EXPORT int cuEventQuery(Event *event) {
    ENTER();
    UNSAFE();
    if (int refusal = check_not_captured(event)) return refusal;
    return event->is_pending && pretends_to_be_busy ? NOT_READY : 0;
}

EXPORT int cuEventSynchronize(Event *event) {
    ENTER();
    UNSAFE();
    event->is_pending = false;
    return check_not_captured(event);
}

EXPORT int cuEventElapsedTime(float *milliseconds, Event *start, Event *end) {
    ENTER();
    REQUIRE(start->milliseconds >= 0 && end->milliseconds >= 0);
    return *milliseconds = end->milliseconds - start->milliseconds, 0;
}

EXPORT int cuStreamWaitEvent(Stream *stream, Event *event, unsigned) {
    ENTER_STREAM(stream);
    counts[__func__]++;
    if (!event->capture && stream->capture)
        return invalidate(stream->capture, CAPTURE_ISOLATION, "a capture waits for outside work");
    if (!event->capture) return 0;
    REQUIRE(captures.count(event->capture) && stream != &legacy);
    if (!stream->capture) event->capture->streams.push_back(stream);
    stream->capture = event->capture;
    stream->after.insert(event->after.begin(), event->after.end());
    return 0;
}

EXPORT int cuStreamBeginCapture_v2(Stream *stream, int mode) {
    ENTER_STREAM(stream);
    if (stream == &legacy) return refuse(CAPTURE_UNSUPPORTED, "a capture of the legacy stream");
    if (stream->capture) return refuse(ILLEGAL_STATE, "the stream is being captured already");
    stream->capture =
        new Graph{{}, {}, {stream}, ++capture_count, mode, std::this_thread::get_id(), false};
    return captures.insert(stream->capture), 0;
}

EXPORT int cuStreamGetCaptureInfo_v2(Stream *stream, int *status, uint64_t *id, Graph **graph,
                                     Node ***nodes, size_t *count) {
    ENTER();
    stream = resolve(stream);
    if (stream == &legacy && blocking_capture())
        return refuse(CAPTURE_IMPLICIT, "a blocking stream is being captured");
    *status = stream->capture ? 1 + stream->capture->is_invalidated : 0;
    if (*status != 1) return 0;
    if (id) *id = stream->capture->id;
    if (graph) *graph = stream->capture;
    if (nodes) *nodes = &stream->last;
    if (count) *count = stream->after.size();
    return 0;
}

EXPORT int cuStreamEndCapture(Stream *stream, Graph **graph) {
    ENTER();
    stream = resolve(stream);
    REQUIRE(stream->capture && stream->capture->streams[0] == stream);
    std::unique_ptr<Graph> made(stream->capture);
    bool joined = is_joined(*made);
    for (Stream *member : made->streams) *member = {member->is_blocking};
    captures.erase(made.get());
    *graph = nullptr;
    if (made->is_invalidated) return refuse(CAPTURE_INVALIDATED, "an error spoilt the capture");
    if (!joined) return refuse(CAPTURE_UNJOINED, "a forked stream was not joined");
    return *graph = made.release(), 0;
}

EXPORT int cuUserObjectCreate(UserObject **object, void *user, void (*destroy)(void *),
                              unsigned references, unsigned flags) {
    ENTER();
    REQUIRE(references == 1 && flags == KILN_CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
    return *object = new UserObject(user, destroy), 0;
}

EXPORT int cuUserObjectRelease(UserObject *object, unsigned) {
    ENTER();
    return delete object, 0;
}

EXPORT int cuGraphRetainUserObject(Graph *graph, UserObject *object, unsigned, unsigned flags) {
    ENTER();
    graph->objects.push_back(*object);
    if (flags == KILN_CU_GRAPH_USER_OBJECT_MOVE) delete object;
    return 0;
}

// A cluster lies within one of the card's eight groups of multiprocessors.
static int largest_cluster() { return std::max(8, (card().multiprocessors + 7) / 8); }

EXPORT int cuOccupancyMaxActiveClusters(int *count, Module *function,
                                        const kiln_cu_launch_config *config) {
    ENTER();
    REQUIRE(card().sm >= 90 && config->attribute_count == 1);
    int size = config->attributes->value.numbers[0];
    REQUIRE(size <= (int)function->largest_cluster);
    return *count = largest_cluster() / size * 8, 0;
}

EXPORT int cuLaunchKernelEx(const kiln_cu_launch_config *config, Module *function,
                            void **parameters, void **) {
    ENTER();
    Launch launch{};
    launch.cluster = 1;
    for (const auto *a = config->attributes; a < config->attributes + config->attribute_count;
         a++) {
        launch.is_cooperative |= a->id == KILN_CU_LAUNCH_ATTRIBUTE_COOPERATIVE;
        REQUIRE(card().sm >= 90 || a->id == KILN_CU_LAUNCH_ATTRIBUTE_COOPERATIVE);
        if (a->id == KILN_CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION)
            launch.cluster = a->value.numbers[0];
        launch.overlaps |= a->id == KILN_CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    }
    REQUIRE((int)launch.cluster <= largest_cluster());
    if (int refusal = describe(function, config->grid, config->block, config->shared_bytes,
                               parameters, launch))
        return refusal;
    Stream *stream = resolve(config->stream);
    if (int refusal = check_stream(stream)) return refusal;
    counts[__func__]++;
    counts["with the most shared memory"] += function->carveout == 100;
    if (!stream->capture) return run(launch);
    if (launch.overlaps && card().driver < OLDEST_WITH_GRAPH_OVERLAP)
        return refuse_in_capture(stream, "a dependent launch");
    return add_node(stream, {launch, 0, {}, function->number});
}

EXPORT int cuGraphInstantiateWithFlags(Graph **executable, Graph *graph, unsigned long long) {
    ENTER();
    counts[__func__]++;
    return *executable = new Graph(*graph), 0;
}

EXPORT int cuGraphDestroy(Graph *graph) { return delete graph, 0; }
EXPORT int cuGraphExecDestroy(Graph *executable) { return delete executable, 0; }

EXPORT int cuGraphExecKernelNodeSetParams(Graph *executable, Node *node,
                                          const kiln_cu_kernel_node *kernel) {
    ENTER();
    counts[__func__]++;
    REQUIRE(node->place < executable->nodes.size());
    return describe(static_cast<Module *>(kernel->function), kernel->grid, kernel->block,
                    kernel->shared_bytes, kernel->parameters,
                    next(executable->nodes.begin(), node->place)->launch);
}

// A launch that repeats the one before it, as in the tuner's graphs, would change nothing.
EXPORT int cuGraphLaunch(Graph *executable, Stream *stream) {
    ENTER_STREAM(stream);
    counts[__func__]++;
    if (stream->capture) return refuse_in_capture(stream, "a graph's launch");
    const Launch *previous = nullptr;
    for (const Node *node : running_order(*executable)) {
        if (node->other) {
            if (int failure = node->other()) return failure;
            previous = nullptr;
            continue;
        }
        if (!is_loaded(node->module)) return fail_for_good("a graph's kernel was unloaded");
        const Launch &launch = node->launch;
        if (previous && previous->enter == launch.enter &&
            previous->parameters == launch.parameters &&
            !memcmp(&previous->grid, &launch.grid, sizeof launch.grid))
            pass_time(launch);
        else if (int failure = run(launch))
            return failure;
        previous = &launch;
    }
    return 0;
}
