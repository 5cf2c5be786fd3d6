// Greedy non-maximum suppression, with a block for each image and class. The SORTED candidates come
// BLOCK at a time: each is tested against the boxes kept so far, and the survivors then settle it
// among themselves in order.
#include "sorting.cuh"

struct Box {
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

extern "C" __global__ void __launch_bounds__(BLOCK) kernel(const __grid_constant__ Params p) {
    __shared__ bool alive[BLOCK];
    const int row = blockIdx.x, image = row / CLASSES, thread = threadIdx.x;
    Box *const kept = (Box *)KEPT + (i64)row * LIMIT;
    grid_wait();
    grid_release();
    MostOverlap most_overlap[1];
    LeastScore least_score[1];
    read_overlap(p, most_overlap);
    read_least_score(p, least_score);

    int count = 0;
    for (int first = 0; first < LENGTH && count < LIMIT; first += BLOCK) {
        i64 place[1] = {SORTED[row * LENGTH + min(first + thread, LENGTH - 1)].place};
        Score score[1];
        read_score(p, row, place[0], score);
        if (!__syncthreads_or(!(score[0] <= least_score[0]))) break;
        const Box box = box_at(p, image, place[0]);
        bool lives = first + thread < LENGTH && score[0] > least_score[0];
        for (int k = 0; k < count && lives; k++) lives = !box.overlaps(kept[k], most_overlap[0]);
        alive[thread] = lives;
        __syncthreads();
        for (int next = 0; next < BLOCK && count < LIMIT; next++) {
            if (!alive[next]) continue;
            if (thread == next) kept[count] = box, write(p, row, count, place);
            __syncthreads();
            if (thread > next && box.overlaps(kept[count], most_overlap[0])) alive[thread] = false;
            count++;
            __syncthreads();
        }
    }
    i64 none[1] = {-1};
    for (int i = count + thread; i < LIMIT; i += BLOCK) write(p, row, i, none);
}
