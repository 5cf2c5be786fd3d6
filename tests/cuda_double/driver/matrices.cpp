// The instructions that a warp runs together on fragments of matrices. A lane's `group` is its
// number over 4, and its `quarter` the remainder.
#include "ptx.h"

#include <array>

namespace {

using Steps = std::array<const Step *, 32>;

template <class Act> void with_warp(const Step &s, Act act) {
    converge(s.instruction.name.c_str(), ~0u, const_cast<Step *>(&s), [&](void *const *offers) {
        Steps steps;
        for (int lane = 0; lane < 32; lane++)
            if (!(steps[lane] = static_cast<const Step *>(offers[lane])))
                fault("lane %d has ended before %s", lane, s.instruction.name.c_str());
        act(steps);
    });
}

// Lanes 8m to 8m+7 give the rows of matrix m.
void move_matrices(const Step &s, bool stores) {
    with_warp(s, [&](const Steps &steps) {
        size_t data = stores, address = !stores;
        bool transposed = s.instruction.has("trans");
        for (size_t m = 0; m < s.count(data); m++) {
            u16 *rows[8];
            for (int r = 0; r < 8; r++)
                rows[r] =
                    reinterpret_cast<u16 *>(shared_at(steps[8 * m + r]->address(address), 16));
            for (int lane = 0; lane < 32; lane++) {
                auto half = [&](int i) -> u16 & {
                    int along = lane % 4 * 2 + i;
                    return transposed ? rows[along][lane / 4] : rows[lane / 4][along];
                };
                if (!stores) steps[lane]->set(data, m, half(0) | (u32)half(1) << 16);
                for (int i = 0; stores && i < 2; i++) half(i) = steps[lane]->get(data, m) >> 16 * i;
            }
        }
    });
}

// Rows of 64 bytes of K, or fewer.
struct Matrix {
    int depth = 0;
    float at[256][64];

    void put(Type type, int row, int word, u32 bits) {
        int size = size_of(type), count = 4 / size;
        for (int i = 0; i < count; i++)
            at[row][word * count + i] = decode(type, bits >> 8 * size * i);
        depth = std::max(depth, (word + 1) * count);
    }
};

void put_a_fragment(Matrix &a, Type type, int lane, int index, u32 bits) {
    a.put(type, lane / 4 + 8 * (index & 1), lane % 4 + 4 * (index >> 1), bits);
}

// Adds the product to accumulator `i` of a lane.
u32 accumulate(const Matrix &a, const Matrix &b, Type type, int lane, int i, u32 sum) {
    const float *row = a.at[lane / 4 + 8 * (i >> 1 & 1)];
    const float *column = b.at[8 * (i >> 2) + lane % 4 * 2 + (i & 1)];
    float parts[4] = {};
    for (int k = 0; k < a.depth; k += 4)
        for (int j = 0; j < 4; j++) parts[j] += row[k + j] * column[k + j];
    float product = parts[0] + parts[1] + parts[2] + parts[3];
    if (type == Type::S32) return sum + (int32_t)product;
    if (type != Type::F32) fault("the double has only 32-bit accumulators");
    return bit_cast<u32>(bit_cast<float>(sum) + product);
}

void multiply(const Step &s) {
    with_warp(s, [&](const Steps &steps) {
        static Matrix a, b;
        a.depth = 0;
        const auto &types = s.instruction.types;
        for (int lane = 0; lane < 32; lane++) {
            for (size_t j = 0; j < s.count(1); j++)
                put_a_fragment(a, types[1], lane, j, steps[lane]->get(1, j));
            for (size_t j = 0; j < s.count(2); j++)
                b.put(types[2], lane / 4, lane % 4 + 4 * j, steps[lane]->get(2, j));
        }
        for (int lane = 0; lane < 32; lane++)
            for (size_t i = 0; i < s.count(0); i++)
                steps[lane]->set(0, i, accumulate(a, b, types[0], lane, i, steps[lane]->get(3, i)));
    });
}

struct Descriptor {
    u32 start, leading, stride, width;
    bool transposed;

    Descriptor(u64 bits, bool is_transposed)
        : start((bits & 0x3FFF) << 4), leading((bits >> 16 & 0x3FFF) << 4),
          stride((bits >> 32 & 0x3FFF) << 4), width(bits >> 62 ? 256 >> (bits >> 62) : 0),
          transposed(is_transposed) {}

    u32 address(int row, int byte) const {
        if (transposed && !width) fault("the double knows MN-major operands only with a swizzle");
        u32 k = byte / 2, along = row * 2;
        if (transposed)
            return start + along / width * leading + along % width + k / 8 * stride + k % 8 * width;
        if (!width)
            return start + row / 8 * stride + row % 8 * 16 + byte / 16 * leading + byte % 16;
        return start + row / 8 * stride + row % 8 * width + byte;
    }

    void read(Matrix &matrix, Type type, int first, int rows, size_t bytes = 32) const {
        size_t piece = transposed ? 2 : 16;
        for (int row = 0; row < rows; row++) {
            u32 words[16];
            for (size_t byte = 0; byte < bytes; byte += piece)
                memcpy(reinterpret_cast<char *>(words) + byte,
                       shared_at(swizzle(address(first + row, byte), width), piece), piece);
            for (size_t word = 0; word < bytes / 4; word++)
                matrix.put(type, row, word, words[word]);
        }
    }
};

// One warp's quarter of a wgmma, which reads shared memory only when it is waited for.
struct Product {
    std::vector<Type> types;
    Descriptor a, b;
    bool adds;
    int first_row, count;
    std::vector<u32> a_registers;
    std::vector<u32 *> sums;
    // Of a sparse product: each lane's word, and which pair of a quad is read in 16 bits.
    std::vector<u32> places;
    int pair = 0;

    // The four bits that place the two elements of a row's `group` of four.
    u32 places_of(int row, int group) const {
        int quad = row % 8 * 4, lower = row / 8;
        if (size_of(types[1]) == 1)
            return places[quad + group / 8 * 2 + lower] >> group % 8 * 4 & 15;
        return places[quad + pair * 2 + group / 4] >> (lower * 16 + group % 4 * 4) & 15;
    }

    void spread(Matrix &matrix) const {
        for (int row = 0; row < 16; row++)
            for (int group = matrix.depth / 2 - 1; group >= 0; group--) {
                float *at = matrix.at[row], first = at[2 * group], second = at[2 * group + 1];
                u32 bits = places_of(row, group);
                if (bits % 4 >= bits / 4)
                    fault("a sparse product's places %u are out of order", bits);
                std::fill_n(at + 4 * group, 4, 0.0f);
                at[4 * group + bits % 4] = first, at[4 * group + bits / 4] = second;
            }
        matrix.depth *= 2;
    }

    void run() const {
        static Matrix left, right;
        left.depth = 0;
        if (a_registers.empty()) a.read(left, types[1], first_row, 16);
        for (size_t i = 0; i < a_registers.size(); i++)
            put_a_fragment(left, types[1], i / 4, i % 4, a_registers[i]);
        if (!places.empty()) spread(left);
        b.read(right, types[2], 0, 2 * count, places.empty() ? 32 : 64);
        for (int lane = 0; lane < 32; lane++)
            for (int i = 0; i < count; i++) {
                u32 &sum = *sums[lane * count + i];
                sum = accumulate(left, right, types[0], lane, i, adds ? sum : 0);
            }
    }
};

void issue_product(const Step &s) {
    with_warp(s, [&](const Steps &steps) {
        bool in_registers = s.count(1) == 4;
        bool is_sparse = s.instruction.has("sp");
        size_t shift = is_sparse ? 2 : 0;
        auto flag = [&](size_t argument) {
            return s.count(argument + shift) && s.get(argument + shift);
        };
        Product product{s.instruction.types,
                        {s.get(1), !in_registers && flag(6)},
                        {s.get(2), flag(in_registers ? 6 : 7)},
                        flag(3),
                        (int)(self->index / 32 % 4 * 16),
                        (int)s.count(0)};
        if (atoi(s.instruction.word("m64n").data() + 4) != 2 * product.count)
            fault("%s has %d accumulators", s.instruction.name.c_str(), product.count);
        for (const Step *step : steps) {
            if (step->get(2) != s.get(2)) fault("a descriptor differs between lanes");
            for (int i = 0; i < product.count; i++)
                product.sums.push_back(static_cast<u32 *>(step->place(0, i)));
            for (int j = 0; in_registers && j < 4; j++)
                product.a_registers.push_back(step->get(1, j));
            if (is_sparse) product.places.push_back(step->get(3));
        }
        if (is_sparse) product.pair = s.get(4);
        if (product.pair >= size_of(product.types[1])) fault("a sparsity selector is out of range");
        self->warp->products.open.push_back([product = std::move(product)] { product.run(); });
    });
}

void commit_products(const Step &s) {
    with_warp(s, [](const Steps &) { self->warp->products.commit(); });
}

void wait_for_products(const Step &s) {
    with_warp(s, [&](const Steps &) { self->warp->products.finish_all_but(s.get(0)); });
}

} // namespace

const std::vector<Handler> matrix_handlers = {
    {"ldmatrix.", [](const Step &s) { move_matrices(s, false); }},
    {"stmatrix.", [](const Step &s) { move_matrices(s, true); }},
    {"mma.sync.", multiply},
    {"wgmma.mma_async.", issue_product},
    {"wgmma.commit_group", commit_products},
    {"wgmma.wait_group", wait_for_products},
    {"wgmma.fence", ignore}};
