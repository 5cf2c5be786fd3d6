// Moves neighbouring elements between memory, in their stored type, and registers, in their value
// type, with one access of up to 16 bytes.
#pragma once

template <class T> constexpr bool is_half = is_same<T, f16> || is_same<T, bf16>;

template <class Value, class Stored> DEVICE Value to_value(Stored x) {
    if constexpr (is_narrow_float<Stored>)
        return to_float(x);
    else
        return (Value)x;
}

// Rounds two floats to even, saturates them to an 8-bit type, and shifts them into `word`.
template <class T> DEVICE u32 push_bytes(u32 word, float low, float high) {
    if constexpr (is_same<T, u8>) {
        asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, %0;"
            : "+r"(word)
            : "r"(__float2int_rn(high)), "r"(__float2int_rn(low)));
        return word;
    } else if constexpr (is_same<T, i8>) {
        asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %0;"
            : "+r"(word)
            : "r"(__float2int_rn(high)), "r"(__float2int_rn(low)));
        return word;
    } else {
        u16 pair;
#if HAS_FP8
        if constexpr (is_same<T, e4m3>)
            asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
        else
            asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
#else
        pair = from_float<T>(low).bits | from_float<T>(high).bits << 8;
#endif
        asm("mov.b32 %0, {%1, %2};" : "=r"(word) : "h"(pair), "h"((u16)word));
        return word;
    }
}

// A float for an 8-bit integer is a quantisation's code, still to be rounded.
template <class Stored, class Value> DEVICE Stored to_stored(Value x) {
    if constexpr (is_narrow_float<Stored>)
        return from_float<Stored>(x);
    else if constexpr (sizeof(Stored) == 1 && is_same<Value, f32>)
        return (Stored)push_bytes<Stored>(0, x, x);
    else
        return (Stored)x;
}

// Only a weight may take the non-coherent path, since such a load can move above grid_wait().
template <bool WEIGHT, class T> DEVICE T fetch(const T *from) {
    if constexpr (!WEIGHT)
        return *from;
    else if constexpr (is_narrow_float<T>)
        return T{__ldg(&from->bits)};
    else
        return __ldg(from);
}

// COUNT elements as they lie in memory.
template <class Stored, int COUNT> struct Packed {
    enum { BYTES = COUNT * sizeof(Stored) };
    u32 word[(BYTES + 3) / 4];

    template <bool WEIGHT = false> DEVICE void load(const Stored *from) {
        if constexpr (BYTES == 16) {
            const uint4 all = fetch<WEIGHT>((const uint4 *)from);
            word[0] = all.x, word[1] = all.y, word[2] = all.z, word[3] = all.w;
        } else if constexpr (BYTES == 8) {
            const uint2 all = fetch<WEIGHT>((const uint2 *)from);
            word[0] = all.x, word[1] = all.y;
        } else if constexpr (BYTES == 4) {
            word[0] = fetch<WEIGHT>((const u32 *)from);
        } else {
            static_assert(BYTES == 2, "an access is 2, 4, 8 or 16 bytes");
            word[0] = fetch<WEIGHT>((const u16 *)from);
        }
    }

    DEVICE void store(Stored *to) const {
        if constexpr (BYTES == 16)
            *(uint4 *)to = make_uint4(word[0], word[1], word[2], word[3]);
        else if constexpr (BYTES == 8)
            *(uint2 *)to = make_uint2(word[0], word[1]);
        else if constexpr (BYTES == 4)
            *(u32 *)to = word[0];
        else
            *(u16 *)to = (u16)word[0];
    }

    DEVICE auto element(int i) const {
        if constexpr (is_half<Stored>) {
            const float2 pair = unpack2<Stored>(word[i / 2]);
            return i % 2 ? pair.y : pair.x;
        } else if constexpr (sizeof(Stored) == 8) {
            const i64 bits = (i64)((u64)word[2 * i + 1] << 32 | word[2 * i]);
            if constexpr (is_real<Stored>)
                return __longlong_as_double(bits);
            else
                return (Stored)bits;
        } else {
            const u32 bits = word[i * sizeof(Stored) / 4] >> (i * sizeof(Stored) % 4 * 8);
            if constexpr (is_real<Stored>)
                return __uint_as_float(bits);
            else if constexpr (is_narrow_float<Stored>)
                return to_float(Stored{(u8)bits});
            else
                return (Stored)bits;
        }
    }

    template <class Value> DEVICE static u64 bits_of(Value x) {
        if constexpr (is_same<Stored, f64>)
            return (u64)__double_as_longlong(x);
        else if constexpr (is_same<Stored, f32>)
            return __float_as_uint(x);
        else if constexpr (is_narrow_float<Stored>)
            return from_float<Stored>(x).bits;
        else
            return (u64)x & ~0ull >> (64 - 8 * sizeof(Stored));
    }

    template <class Value> DEVICE void pack(const Value *from) {
        UNROLL
        for (int w = 0; w < (BYTES + 3) / 4; w++) {
            if constexpr (is_half<Stored>) {
                word[w] = pack2<Stored>(from[2 * w], from[2 * w + 1]);
            } else if constexpr (sizeof(Stored) == 1 && is_same<Value, f32>) {
                const u32 upper =
                    BYTES > 2 ? push_bytes<Stored>(0, from[4 * w + 2], from[4 * w + 3]) : 0;
                word[w] = push_bytes<Stored>(upper, from[4 * w], from[4 * w + 1]);
            } else if constexpr (sizeof(Stored) == 8) {
                word[w] = (u32)(bits_of(from[w / 2]) >> (w % 2 * 32));
            } else {
                constexpr int IN_WORD = (BYTES < 4 ? BYTES : 4) / sizeof(Stored);
                word[w] = 0;
                UNROLL
                for (int i = 0; i < IN_WORD; i++)
                    word[w] |= (u32)bits_of(from[w * IN_WORD + i]) << (i * 8 * sizeof(Stored));
            }
        }
    }
};

// The address is a multiple of COUNT elements.
template <int COUNT, bool WEIGHT = false, class Stored, class Value>
DEVICE void load_lanes(const Stored *from, Value *to) {
    if constexpr (COUNT == 1) {
        *to = to_value<Value>(fetch<WEIGHT>(from));
    } else {
        Packed<Stored, COUNT> packed;
        packed.template load<WEIGHT>(from);
        UNROLL
        for (int i = 0; i < COUNT; i++) to[i] = (Value)packed.element(i);
    }
}

template <int COUNT, class Stored, class Value>
DEVICE void store_lanes(Stored *to, const Value *from) {
    if constexpr (COUNT == 1) {
        *to = to_stored<Stored>(*from);
    } else {
        Packed<Stored, COUNT> packed;
        packed.pack(from);
        packed.store(to);
    }
}

// Division by a size that is known only at run time; `inverse` is (2^31 - 1) / divisor.
DEVICE int divide(int x, int divisor, int inverse) {
    const int quotient = (int)__umulhi(2u * x, inverse);
    return quotient + (x - quotient * divisor >= divisor);
}

// A gather's index, which counts from the end if it is negative.
template <class T> DEVICE int clamp_index(T index, int size) {
    const i64 wide = is_same<T, u64> && (i64)index < 0 ? size : (i64)index;
    return (int)greatest<i64>(least<i64>(wide < 0 ? wide + size : wide, size - 1), 0);
}
