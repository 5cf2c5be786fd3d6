// Greedy non-maximum suppression, with a block for each image and class. The SORTED candidates come
// BLOCK at a time: each is tested against the boxes kept so far, and then warp after warp settles
// among its survivors which to keep.
#include "sorting.cuh"

#if ROTATED
struct Box {
    Value x, y, reach_x, reach_y, cosine, sine;

    static DEVICE Value within(Value v, Value reach) { return least(greatest(v, -reach), reach); }

    // The signed area between an edge and the x axis that lies in this box, in its own frame.
    DEVICE Value area_under(Value x0, Value y0, Value x1, Value y1) const {
        const Value left = within(x0, reach_x), right = within(x1, reach_x);
        if (left == right) return 0;
        const Value slope = (y1 - y0) / (x1 - x0);
        const Value first = y0 + (left - x0) * slope, last = y0 + (right - x0) * slope;
        const Value a = within(first, reach_y), b = within(last, reach_y);
        if (a == b) return (right - left) * a;
        return (right - left) * ((a - first) * a + (b - a) * (a + b) / 2 + (last - b) * b) /
               (last - first);
    }

    // By Green's theorem, going round the other box.
    DEVICE bool overlaps(const Box &other, Value threshold) const {
        const Value dx = other.x - x, dy = other.y - y;
        const Value far = reach_x + reach_y + other.reach_x + other.reach_y;
        if (!(dx * dx + dy * dy < far * far)) return false;
        const Value c = other.cosine * cosine + other.sine * sine,
                    s = other.sine * cosine - other.cosine * sine;
        Value xs[4], ys[4], shared = 0;
        UNROLL
        for (int i = 0; i < 4; i++) {
            const Value u = i < 2 ? other.reach_x : -other.reach_x,
                        v = i % 3 ? other.reach_y : -other.reach_y;
            xs[i] = dx * cosine + dy * sine + u * c - v * s;
            ys[i] = dy * cosine - dx * sine + u * s + v * c;
        }
        UNROLL
        for (int i = 0; i < 4; i++)
            shared += area_under(xs[i], ys[i], xs[(i + 1) % 4], ys[(i + 1) % 4]);
        shared = fabs(shared);
        const Value both = 4 * (reach_x * reach_y + other.reach_x * other.reach_y);
        return shared > 0 && shared / (both - shared) > threshold;
    }
};

DEVICE Box box_at(const Params &p, int image, int place) {
    Value v[5][1];
    UNROLL
    for (int i = 0; i < 5; i++) read_box(p, image, place, i, v[i]);
    return {*v[0],
            *v[1],
            (Value)fabs(*v[2]) / 2,
            (Value)fabs(*v[3]) / 2,
            (Value)cos(*v[4]),
            (Value)sin(*v[4])};
}
#else
struct alignas(16) Box {
    Value top, left, bottom, right;

    DEVICE Value area() const { return (bottom - top) * (right - left); }
    DEVICE bool overlaps(const Box &other, Value threshold) const {
        const Value height = least(bottom, other.bottom) - greatest(top, other.top);
        const Value width = least(right, other.right) - greatest(left, other.left);
        if (!(height > 0 && width > 0)) return false;
        const Value shared = height * width;
        return shared / (area() + other.area() - shared) > threshold;
    }
};

DEVICE Box box_at(const Params &p, int image, int place) {
    Value v[4];
    read_box(p, image, place, 0, v);
    return {least(v[0], v[2]), least(v[1], v[3]), greatest(v[0], v[2]), greatest(v[1], v[3])};
}
#endif

// The later lanes of this warp whose boxes this thread's would suppress.
DEVICE u32 find_victims(const Box &box, const Box *of_warp, u32 alive, Value threshold) {
    u32 victims = 0;
    for (u32 rest = alive; rest; rest &= rest - 1) {
        const int lane = __ffs(rest) - 1;
        if (lane > threadIdx.x % 32 && of_warp[lane].overlaps(box, threshold))
            victims |= 1u << lane;
    }
    return victims;
}

// The lanes to keep of those `alive`.
DEVICE u32 settle(u32 alive, u32 victims) {
    u32 chosen = 0;
    while (alive) {
        const int lane = __ffs(alive) - 1;
        chosen |= 1u << lane;
        alive &= ~(1u << lane | __shfl_sync(ALL_LANES, victims, lane));
    }
    return chosen;
}

extern "C" __global__ void __launch_bounds__(BLOCK) kernel(const __grid_constant__ Params p) {
    __shared__ Box boxes[BLOCK];
    __shared__ u32 chosen[BLOCK / 32];
    const int row = blockIdx.x, image = row / CLASSES, thread = threadIdx.x, warp = thread / 32;
    const u32 own_bit = 1u << thread % 32;
    Box *const kept = (Box *)KEPT + (i64)row * LIMIT;
    grid_wait();
    grid_release();
    MostOverlap most_overlap[1];
    read_overlap(p, most_overlap);
    const int candidates = entries_in(p, row, 0, LENGTH);

    int count = 0;
    for (int first = 0; first < candidates && count < LIMIT; first += BLOCK) {
        i64 place[1] = {SORTED[row * LENGTH + min(first + thread, candidates - 1)].place};
        const Box box = box_at(p, image, place[0]);
        bool lives = first + thread < candidates;
#pragma unroll 4
        for (int k = 0; k < count; k++) lives &= !box.overlaps(kept[k], most_overlap[0]);
        __syncthreads();
        boxes[thread] = box;
        __syncwarp();
        const u32 victims =
            find_victims(box, boxes + 32 * warp, __ballot_sync(ALL_LANES, lives), most_overlap[0]);
        for (int turn = 0; turn < BLOCK / 32 && count < LIMIT; turn++) {
            if (warp == turn) {
                const u32 lanes = settle(__ballot_sync(ALL_LANES, lives), victims);
                const int rank = count + __popc(lanes & (own_bit - 1));
                if (lanes & own_bit && rank < LIMIT) kept[rank] = box, write(p, row, rank, place);
                if (own_bit == 1) chosen[turn] = lanes;
            }
            __syncthreads();
            count += __popc(chosen[turn]);
            for (u32 rest = warp > turn ? chosen[turn] : 0; rest; rest &= rest - 1)
                lives &= !box.overlaps(boxes[32 * turn + __ffs(rest) - 1], most_overlap[0]);
        }
    }
    i64 none[1] = {-1};
    for (int i = count + thread; i < LIMIT; i += BLOCK) write(p, row, i, none);
}
