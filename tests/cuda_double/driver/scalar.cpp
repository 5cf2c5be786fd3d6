// Conversions, arithmetic, plain loads and stores, and control.
#include "ptx.h"

#include <algorithm>
#include <cmath>

namespace {

struct Format {
    int exponent_bits, mantissa_bits;
    u32 highest, nan;
};

Format format_of(Type type) {
    switch (type) {
    case Type::F16: return {5, 10, 0x7BFF, 0x7FFF};
    case Type::BF16: return {8, 7, 0x7F7F, 0x7FFF};
    case Type::E4M3: return {4, 3, 0x7E, 0x7F};
    case Type::E5M2: return {5, 2, 0x7B, 0x7F};
    default: fault("a conversion that the double does not know");
    }
}

Type element_of(Type type) {
    switch (type) {
    case Type::F16X2: return Type::F16;
    case Type::BF16X2: return Type::BF16;
    case Type::E4M3X2: return Type::E4M3;
    case Type::E5M2X2: return Type::E5M2;
    default: return type;
    }
}

float power_of_two(int exponent) { return bit_cast<float>((u32)(exponent + 127) << 23); }

// cvt.pack.sat.s8.s32.b32 d, a, b, c
void convert_and_pack(const Step &s) {
    int low = s.instruction.types[0] == Type::S8 ? -128 : 0;
    auto byte = [&](int i) { return (u8)std::clamp((int)s.get(i), low, low + 255); };
    s.set(0, 0, byte(2) | byte(1) << 8 | s.get(3) << 16);
}

void permute_bytes(const Step &s) {
    uint64_t bytes = (uint64_t)s.get(2) << 32 | (u32)s.get(1);
    u32 result = 0;
    for (int i = 0; i < 4; i++) {
        u32 choice = s.get(3) >> 4 * i, byte = bytes >> 8 * (choice & 7) & 0xff;
        if (choice & 8) byte = byte & 0x80 ? 0xff : 0;
        result |= byte << 8 * i;
    }
    s.set(0, 0, result);
}

void look_up_bits(const Step &s) {
    u32 a = s.get(1), b = s.get(2), c = s.get(3), result = 0;
    for (int row = 0; row < 8; row++)
        if (s.get(4) >> row & 1)
            result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
    s.set(0, 0, result);
}

void convert_to_integer(const Step &s) {
    Type to = s.instruction.types[0];
    double span = std::ldexp(1, 8 * size_of(to));
    double low = to == Type::S8 || to == Type::S16 || to == Type::S32 ? -span / 2 : 0;
    double x = s.instruction.has("rzi") ? std::trunc(s.real(1)) : std::rint(s.real(1));
    s.set(0, 0, x != x ? 0 : (int64_t)std::clamp(x, low, low + span - 1));
}

void convert(const Step &s) {
    Type to = s.instruction.types[0], from = s.instruction.types[1];
    if (to == Type::F32) return s.set_real(decode(from, s.get(1)));
    if (to == Type::TF32) return s.set(0, 0, (s.get(1) + 0x1000) & ~0x1FFFu);
    if (to < Type::F16) return convert_to_integer(s);
    bool saturates = s.instruction.has("satfinite"), rectifies = s.instruction.has("relu");
    u32 result = 0;
    for (int i = 0, count = element_of(to) == to ? 1 : 2; i < count; i++) {
        float x = element_of(from) == from
                      ? decode(from, s.get(count - i))
                      : decode(element_of(from), s.get(1) >> 8 * size_of(element_of(from)) * i);
        result |= encode(element_of(to), rectifies && x < 0 ? 0 : x, saturates)
                  << 8 * size_of(element_of(to)) * i;
    }
    s.set(0, 0, result);
}

// On floats, singly or in pairs; missing operands are 0.
template <class Function> void each_element(const Step &s, Function function) {
    Type type = s.instruction.types[0], element = element_of(type);
    if (type < Type::F16) fault("the double does not know %s", s.instruction.name.c_str());
    u32 result = 0;
    for (int shift = 0; shift < 8 * size_of(type); shift += 8 * size_of(element)) {
        auto operand = [&](int i) { return s.count(i) ? decode(element, s.get(i) >> shift) : 0; };
        result |= encode(element, function(operand(1), operand(2), operand(3)), false) << shift;
    }
    s.set(0, 0, result);
}
#define ARITHMETIC(expression)                                                                     \
    [](const Step &s) {                                                                            \
        each_element(s, [&](float a, [[maybe_unused]] float b, [[maybe_unused]] float c) {         \
            return expression;                                                                     \
        });                                                                                        \
    }

bool passes_nan(const Step &s, float a, float b) {
    return (a != a || b != b) && s.instruction.has("NaN");
}

void move(const Step &s) {
    int bits = 8 * size_of(s.instruction.types[0]);
    u64 value = 0;
    for (size_t i = 0; i < s.count(1); i++) value |= s.get(1, i) << bits / s.count(1) * i;
    for (size_t i = 0; i < s.count(0); i++) s.set(0, i, value >> bits / s.count(0) * i);
}

void compare(const Step &s) {
    Type type = s.instruction.types[0];
    auto operand = [&](int i) -> long double {
        if (type == Type::F32) return s.real(i);
        if (type == Type::S32) return (int32_t)s.get(i);
        return type == Type::S64 ? (long double)(int64_t)s.get(i) : s.get(i);
    };
    const std::string &relation = s.instruction.words[1];
    long double a = operand(1), b = operand(2);
    bool is_less = relation[0] == 'l' && a < b, is_greater = relation[0] == 'g' && a > b;
    bool is_equal = (relation == "eq" || relation == "le" || relation == "ge") && a == b;
    s.set(0, 0, relation == "ne" ? a != b : is_less || is_greater || is_equal);
}

char *memory_at(const Step &s, size_t argument, size_t size) {
    if (s.instruction.name.find(".shared") != std::string::npos)
        return shared_at(s.address(argument), size);
    if (s.address(argument) % size) fault("a misaligned %s", s.instruction.name.c_str());
    return reinterpret_cast<char *>(s.address(argument));
}

void load(const Step &s) {
    size_t size = size_of(s.instruction.types[0]);
    const char *from = memory_at(s, 1, size * s.count(0));
    for (size_t i = 0; i < s.count(0); i++) {
        u64 bits = 0;
        memcpy(&bits, from + i * size, size);
        s.set(0, i, bits);
    }
}

void store(const Step &s) {
    size_t size = size_of(s.instruction.types[0]);
    char *to = memory_at(s, 0, size * s.count(1));
    for (size_t i = 0; i < s.count(1); i++) {
        u64 bits = s.get(1, i);
        memcpy(to + i * size, &bits, size);
    }
}

void map_address(const Step &s) {
    if (s.instruction.has("shared::cluster")) return s.set(0, 0, peer_address(s.get(1), s.get(2)));
    s.set(0, 0, reinterpret_cast<u64>(in_peer(reinterpret_cast<char *>(s.get(1)), s.get(2))));
}

void elect(const Step &s) {
    u32 lanes = machine.vote(s.get(1), true);
    s.set(0, 1, self->lane() == __builtin_ctz(lanes));
}

void barrier(const Step &s) {
    named_barrier(s.get(0), s.count(1) ? s.get(1) : 0, !s.instruction.has("arrive"), false);
}

} // namespace

int size_of(Type type) {
    static const int sizes[] = {1, 1, 2, 2, 4, 4, 8, 8, 2, 2, 4, 4, 1, 1, 2, 2, 4, 4, 8};
    return sizes[(int)type];
}

float decode(Type type, u32 bits) {
    switch (type) {
    case Type::F32: return bit_cast<float>(bits);
    case Type::TF32: return bit_cast<float>(bits & ~0x1FFFu);
    case Type::BF16: return bit_cast<float>(bits << 16);
    case Type::S8: return (int8_t)bits;
    case Type::B8: return (u8)bits;
    default: break;
    }
    Format f = format_of(type);
    int width = f.exponent_bits + f.mantissa_bits, bias = (1 << (f.exponent_bits - 1)) - 1;
    u32 size = bits & ((1u << width) - 1), exponent = size >> f.mantissa_bits;
    u32 mantissa = (size & ((1u << f.mantissa_bits) - 1)) | (exponent != 0) << f.mantissa_bits;
    float x = mantissa * power_of_two(std::max<int>(exponent, 1) - bias - f.mantissa_bits);
    if (size > f.highest) x = size == f.highest + 1 && type != Type::E4M3 ? INFINITY : NAN;
    return bits >> width & 1 ? -x : x;
}

u32 encode(Type type, float x, bool saturates) {
    if (type == Type::F32) return bit_cast<u32>(x);
    Format f = format_of(type);
    if (x != x) return f.nan;
    int bias = (1 << (f.exponent_bits - 1)) - 1;
    int exponent = std::max((int)(bit_cast<u32>(x) >> 23 & 0xFF) - 127, 1 - bias);
    double steps = std::rint(std::ldexp((double)std::fabs(x), f.mantissa_bits - exponent));
    double size = steps + ((exponent + bias - 1) << f.mantissa_bits);
    return (u32)std::min<double>(size, f.highest + !saturates) |
           std::signbit(x) << (f.exponent_bits + f.mantissa_bits);
}

const std::vector<Handler> scalar_handlers = {
    {"cvt.pack.", convert_and_pack},
    {"cvt.", convert},
    {"mov.", move},
    {"prmt.b32", permute_bytes},
    {"lop3.b32", look_up_bits},
    {"createpolicy.", [](const Step &s) { s.set(0, 0, 0); }},
    {"setp.", compare},
    {"selp.", [](const Step &s) { s.set(0, 0, s.get(s.get(3) ? 1 : 2)); }},
    {"add.", ARITHMETIC(a + b)},
    {"sub.", ARITHMETIC(a - b)},
    {"mul.", ARITHMETIC(a *b)},
    {"fma.", ARITHMETIC(std::fma(a, b, c))},
    {"min.", ARITHMETIC(passes_nan(s, a, b) ? NAN : std::fmin(a, b))},
    {"max.", ARITHMETIC(passes_nan(s, a, b) ? NAN : std::fmax(a, b))},
    {"tanh.", ARITHMETIC(std::tanh(a))},
    {"ex2.", ARITHMETIC(std::exp2(a))},
    {"lg2.", ARITHMETIC(std::log2(a))},
    {"rcp.", ARITHMETIC(1 / a)},
    {"sqrt.", ARITHMETIC(std::sqrt(a))},
    {"rsqrt.", ARITHMETIC(1 / std::sqrt(a))},
    {"ld.", load},
    {"st.shared", store},
    {"st.global", store},
    {"st.relaxed", store},
    {"mapa.", map_address},
    {"elect.", elect},
    {"barrier.cluster.arrive", [](const Step &) { cluster_arrive(); }},
    {"barrier.cluster.wait", [](const Step &) { cluster_wait(); }},
    {"bar.", barrier},
    {"barrier.", barrier},
    {"griddepcontrol.wait", [](const Step &) { self->block->waited_for_grid = true; }},
    {"griddepcontrol.", ignore},
    {"trap", [](const Step &) { fault("trap"); }},
    {"fence.", ignore},
    {"prefetch.", ignore},
    {"setmaxnreg.", ignore}};
