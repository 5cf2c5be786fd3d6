// Inline PTX is interpreted, so that the kernels' own instruction strings are what gets tested.
#pragma once

#include "machine.h"

#include <cstring>
#include <string_view>

enum class Type {
    B8,
    S8,
    B16,
    S16,
    B32,
    S32,
    B64,
    S64,
    F16,
    BF16,
    F16X2,
    BF16X2,
    E4M3,
    E5M2,
    E4M3X2,
    E5M2X2,
    TF32,
    F32,
    F64
};
int size_of(Type type);
// Of a float type of up to 32 bits, or an 8-bit integer.
float decode(Type type, u32 bits);
// To nearest even.
u32 encode(Type type, float x, bool saturates);

template <class To, class From> To bit_cast(From from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

struct Register {
    enum { OPERAND, LOCAL, NUMBER, CLUSTER_RANK, CLUSTER_SIZE, LANE, SINK } kind;
    u64 value;
};

// Braces and brackets are flattened: `[map, {x, y}]` is three registers.
struct Argument {
    std::vector<Register> registers;
    int64_t offset = 0;
};

struct Instruction;

// One run of an instruction by one thread.
struct Step {
    const Instruction &instruction;
    HostOperand *operands;
    u64 *locals;

    size_t count(size_t argument) const;
    u64 get(size_t argument, size_t item = 0) const;
    float real(size_t argument) const { return bit_cast<float>((u32)get(argument)); }
    u64 address(size_t argument) const;
    void set(size_t argument, size_t item, u64 bits) const;
    void set_real(float x) const { set(0, 0, bit_cast<u32>(x)); }
    void *place(size_t argument, size_t item) const;
};

struct Instruction {
    std::string name;
    std::vector<std::string> words; // of the name
    std::vector<Type> types;
    std::vector<Argument> arguments;
    int predicate = -1;
    bool negated = false;
    void (*run)(const Step &step) = nullptr;

    bool has(std::string_view word) const;
    // The word that begins so, such as "m64n"; empty if there is none.
    std::string_view word(std::string_view start) const;
};

// The first whose prefix begins an instruction's name runs it.
struct Handler {
    const char *prefix;
    void (*run)(const Step &step);
};
extern const std::vector<Handler> scalar_handlers, copy_handlers, matrix_handlers;

inline void ignore(const Step &) {}
inline u32 swizzle(u32 address, u32 width) {
    return width ? address ^ (address >> 3 & (width - 16)) : address;
}

// What the double keeps in a CUtensorMap.
struct TensorMap {
    char *base;
    u64 stride[5];
    u32 size[5];
    u16 box[5];
    int16_t lower[3], upper[3];
    u8 element_stride[5], rank, element_bytes, swizzle_bytes;
    bool im2col, rounds_to_tf32;
};
static_assert(sizeof(TensorMap) <= 128);
