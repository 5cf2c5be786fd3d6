// Streams, events, launches and graphs. Time is made up, and the same on every run.
#include "api.h"

extern "C" {
#include "cuda/driver/entry_points.h"
}

#include <algorithm>
#include <cstring>
#include <list>
#include <set>

namespace {

enum { OLDEST_WITH_GRAPH_OVERLAP = 12030 };

struct Stream;

// A node remembers those that must run before it.
struct Node {
    Launch launch;
    size_t place;
    std::set<size_t> after;
};

struct Graph {
    std::list<Node> nodes;
    std::vector<Stream *> streams; // while it is captured; the first began it
};

struct Stream {
    Graph *capture = nullptr;
    std::set<size_t> after;
    Node *last = nullptr;
};

struct Event {
    double milliseconds = -1;
    Graph *capture = nullptr;
    std::set<size_t> after;
};

double now_ms;
std::set<Graph *> captures;

// The default streams are small numbers.
Graph *capture_of(Stream *stream) {
    return reinterpret_cast<uintptr_t>(stream) > 2 ? stream->capture : nullptr;
}

int refuse_in_capture(const char *what) {
    return refuse(CAPTURE_UNSUPPORTED, std::string(what) + " on a stream that is being captured");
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
              launch.overlaps};
    return 0;
}

void pass_time(const Launch &launch) {
    now_ms += 2e-3 + 1e-8 * launch.block * launch.grid.x * launch.grid.y * launch.grid.z;
}

int run(const Launch &launch) {
    pass_time(launch);
    std::string failure = run_grid(launch);
    if (failure.empty()) return 0;
    refuse(LAUNCH_FAILED, failure);
    is_spoilt = true;
    return LAUNCH_FAILED;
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

EXPORT int cuStreamCreate(Stream **stream, unsigned) {
    ENTER();
    return *stream = new Stream, 0;
}

EXPORT int cuStreamDestroy_v2(Stream *stream) {
    ENTER();
    return delete stream, 0;
}

EXPORT int cuStreamSynchronize(Stream *stream) {
    ENTER();
    return capture_of(stream) ? refuse_in_capture("a wait") : 0;
}

EXPORT int cuMemcpyAsync(void *to, const void *from, size_t size, Stream *stream) {
    ENTER();
    if (capture_of(stream)) return refuse_in_capture("a copy");
    REQUIRE(stays_in_allocation(to, size) && stays_in_allocation(from, size));
    return memmove(to, from, size), 0;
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
    ENTER();
    *event = capture_of(stream) ? Event{-1, stream->capture, stream->after} : Event{now_ms};
    return 0;
}

EXPORT int cuEventSynchronize(Event *event) {
    ENTER();
    REQUIRE(!event->capture);
    return 0;
}

EXPORT int cuEventElapsedTime(float *milliseconds, Event *start, Event *end) {
    ENTER();
    REQUIRE(start->milliseconds >= 0 && end->milliseconds >= 0);
    return *milliseconds = end->milliseconds - start->milliseconds, 0;
}

EXPORT int cuStreamWaitEvent(Stream *stream, Event *event, unsigned) {
    ENTER();
    if (!event->capture)
        return capture_of(stream) ? refuse_in_capture("a wait for outside work") : 0;
    REQUIRE(captures.count(event->capture) && stream);
    if (!stream->capture) event->capture->streams.push_back(stream);
    stream->capture = event->capture;
    stream->after.insert(event->after.begin(), event->after.end());
    return 0;
}

EXPORT int cuStreamIsCapturing(Stream *stream, int *status) {
    ENTER();
    return *status = capture_of(stream) != nullptr, 0;
}

EXPORT int cuStreamBeginCapture_v2(Stream *stream, int) {
    ENTER();
    REQUIRE(stream && !stream->capture);
    stream->capture = new Graph{{}, {stream}};
    return captures.insert(stream->capture), 0;
}

EXPORT int cuStreamGetCaptureInfo_v2(Stream *stream, int *status, uint64_t *, void **,
                                     Node ***nodes, size_t *count) {
    ENTER();
    *status = capture_of(stream) != nullptr;
    *nodes = &stream->last;
    return *count = stream->after.size(), 0;
}

EXPORT int cuStreamEndCapture(Stream *stream, Graph **graph) {
    ENTER();
    REQUIRE(capture_of(stream) && stream->capture->streams[0] == stream);
    *graph = stream->capture;
    bool joined = is_joined(**graph);
    for (Stream *member : (*graph)->streams) *member = {};
    captures.erase(*graph);
    return joined ? 0 : refuse(CAPTURE_UNJOINED, "a forked stream was not joined");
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
        REQUIRE(card().sm >= 90);
        if (a->id == KILN_CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION)
            launch.cluster = a->value.numbers[0];
        launch.overlaps |= a->id == KILN_CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    }
    REQUIRE((int)launch.cluster <= largest_cluster());
    if (int refusal = describe(function, config->grid, config->block, config->shared_bytes,
                               parameters, launch))
        return refusal;
    Stream *stream = static_cast<Stream *>(config->stream);
    Graph *graph = capture_of(stream);
    if (!graph) return run(launch);
    if (launch.overlaps && card().driver < OLDEST_WITH_GRAPH_OVERLAP)
        return refuse_in_capture("a dependent launch");
    stream->last = &graph->nodes.emplace_back(Node{launch, graph->nodes.size(), stream->after});
    stream->after = {stream->last->place};
    return 0;
}

EXPORT int cuGraphInstantiateWithFlags(Graph **executable, Graph *graph, unsigned long long) {
    ENTER();
    return *executable = new Graph(*graph), 0;
}

EXPORT int cuGraphDestroy(Graph *graph) { return delete graph, 0; }
EXPORT int cuGraphExecDestroy(Graph *executable) { return delete executable, 0; }

EXPORT int cuGraphExecKernelNodeSetParams(Graph *executable, Node *node,
                                          const kiln_cu_kernel_node *kernel) {
    ENTER();
    REQUIRE(node->place < executable->nodes.size());
    return describe(static_cast<Module *>(kernel->function), kernel->grid, kernel->block,
                    kernel->shared_bytes, kernel->parameters,
                    next(executable->nodes.begin(), node->place)->launch);
}

// A launch that repeats the one before it, as in the tuner's graphs, would change nothing.
EXPORT int cuGraphLaunch(Graph *executable, Stream *stream) {
    ENTER();
    if (capture_of(stream)) return refuse_in_capture("a graph's launch");
    const Launch *previous = nullptr;
    for (const Node *node : running_order(*executable)) {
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
