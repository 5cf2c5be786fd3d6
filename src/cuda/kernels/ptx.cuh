// The tensor-core and asynchronous-copy instructions, one small function each.
// Shared memory is addressed by 32-bit window offsets, as from shared_address().
#pragma once

DEVICE u32 shared_address(const void *pointer) { return (u32)__cvta_generic_to_shared(pointer); }

template <class T> DEVICE T *shared_pointer(u32 address) {
    return (T *)(dynamic_shared() + (address - shared_address(dynamic_shared())));
}

// Barrier 0 is __syncthreads()'s.
DEVICE void sync_warpgroup(int group) {
    asm volatile("bar.sync %0, 128;" ::"r"(group + 1) : "memory");
}

template <int COUNT> DEVICE void sync_threads(int barrier) {
    asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(COUNT) : "memory");
}

// Counts towards such a barrier without waiting at it.
template <int COUNT> DEVICE void arrive_at_barrier(int barrier) {
    asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "n"(COUNT) : "memory");
}

DEVICE uint4 load_shared16(u32 from) {
    uint4 v;
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "r"(from)
                 : "memory");
    return v;
}

DEVICE void load_matrices(u32 (&r)[4], u32 row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(row)
                 : "memory");
}

DEVICE void load_matrices_transposed(u32 (&r)[4], u32 row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(row)
                 : "memory");
}

DEVICE void store_shared16(u32 to, uint4 v) {
    asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(v.x), "r"(v.y), "r"(v.z),
                 "r"(v.w)
                 : "memory");
}

// Reads `bytes` (0 to 16) and fills the rest of the 16 with zeros.
DEVICE uint4 load_padded16(const void *from, int bytes) {
    uint4 whole = make_uint4(0, 0, 0, 0);
    if (bytes == 16) whole = *(const uint4 *)from;
    if (bytes % 16 == 0) return whole;
    u32 w[4] = {0, 0, 0, 0};
    UNROLL
    for (int i = 0; i < 15; i++)
        if (i < bytes) w[i / 4] |= (u32)((const u8 *)from)[i] << i % 4 * 8;
    return make_uint4(w[0], w[1], w[2], w[3]);
}

// The same, into shared memory, and with THROUGH_L1 by way of that cache. Before sm_80 it is
// synchronous.
template <bool THROUGH_L1 = false> DEVICE void copy_async16(u32 to, const void *from, int bytes) {
#if HAS_ASYNC_COPY
    if constexpr (THROUGH_L1)
        asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                     "r"(bytes)
                     : "memory");
    else
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                     "r"(bytes)
                     : "memory");
#else
    store_shared16(to, load_padded16(from, bytes));
#endif
}

// The same for what is read once, and so should be the first to leave L2. Before CUDA 13.4, ptxas
// makes an illegal instruction of that hint wherever part of `to` lands in a uniform register.
DEVICE void stream_async16(u32 to, const void *from, int bytes) {
#if HAS_ASYNC_COPY && COMPILER >= 1304
    u64 policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(to),
                 "l"(from), "r"(bytes), "l"(policy)
                 : "memory");
#else
    copy_async16(to, from, bytes);
#endif
}

DEVICE void copy_async_commit() {
#if HAS_ASYNC_COPY
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

template <int PENDING> DEVICE void copy_async_wait() {
#if HAS_ASYNC_COPY
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
}

// d[16 x 8] += a[16 x 32 bytes] * b[8 x 32 bytes]', where a has the last argument's type.
// f32 means TF32, and u8 multiplies an i8 b.
#define MMA(shape_and_types, constraint)                                                           \
    asm("mma.sync.aligned." shape_and_types                                                        \
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                         \
        : constraint(d[0]), constraint(d[1]), constraint(d[2]), constraint(d[3])                   \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

#if HAS_DEEP_MMA
DEVICE void mma(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1, f16) {
    MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
}
DEVICE void mma(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1, bf16) {
    MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
}
DEVICE void mma(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1, f32) {
    MMA("m16n8k8.row.col.f32.tf32.tf32.f32", "+f");
}
DEVICE void mma(i32 (&d)[4], const u32 (&a)[4], u32 b0, u32 b1, i8) {
    MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r");
}
DEVICE void mma(i32 (&d)[4], const u32 (&a)[4], u32 b0, u32 b1, u8) {
    MMA("m16n8k32.row.col.s32.u8.s8.s32", "+r");
}
// The same over 16 bytes of depth.
template <class T> DEVICE void shallow_mma(float (&d)[4], u32 a0, u32 a1, u32 b, T) {
#define SHALLOW_MMA(type)                                                                          \
    asm("mma.sync.aligned.m16n8k8.row.col.f32." type "." type                                      \
        ".f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"                                 \
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                           \
        : "r"(a0), "r"(a1), "r"(b))
    if constexpr (is_same<T, f16>)
        SHALLOW_MMA("f16");
    else
        SHALLOW_MMA("bf16");
}
DEVICE u32 round_to_tf32(u32 bits) {
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
    return bits;
}
#else
DEVICE void mma(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1, f16) {
#pragma unroll
    for (int k = 0; k < 2; k++)
        asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32"
            " {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
            : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
            : "r"(a[2 * k]), "r"(a[2 * k + 1]), "r"(k ? b1 : b0));
}
#define MMA_8BIT(a_type)                                                                           \
    UNROLL                                                                                         \
    for (int i = 0; i < 4; i++)                                                                    \
    asm("mma.sync.aligned.m8n8k16.row.col.s32." a_type ".s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"   \
        : "+r"(d[i % 2 * 2]), "+r"(d[i % 2 * 2 + 1])                                               \
        : "r"(a[i]), "r"(i / 2 ? b1 : b0))
DEVICE void mma(i32 (&d)[4], const u32 (&a)[4], u32 b0, u32 b1, i8) { MMA_8BIT("s8"); }
DEVICE void mma(i32 (&d)[4], const u32 (&a)[4], u32 b0, u32 b1, u8) { MMA_8BIT("u8"); }
#endif

#if HAS_FP8_MMA
DEVICE void mma(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1, e4m3) {
    MMA("m16n8k32.row.col.f32.e4m3.e4m3.f32", "+f");
}
#endif

// Byte `i` of a word as an int. Written in C, its conversion to float takes a far slower unit.
template <class T> DEVICE int widen_byte(u32 word, int i) {
    int wide;
    asm("prmt.b32 %0, %1, 0, %2;"
        : "=r"(wide)
        : "r"(word), "r"(is_same<T, u8> ? 0x4440 + i : 0x8880 + 0x1111 * i));
    return wide;
}

// `bytes` is a multiple of 16. Only a hint, and nothing before sm_90.
DEVICE void prefetch_to_l2(const void *from, u32 bytes) {
#if HAS_BULK_PREFETCH
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
#endif
}

// Before CUDA 12.4, ptxas serialises wgmma around a trap; later, around one without the wait.
DEVICE void fail() {
    if constexpr (!HAS_WGMMA || COMPILER < 1204)
        *(volatile int *)nullptr = 0;
    else
        asm volatile("wgmma.wait_group.sync.aligned 0; trap;");
}

DEVICE u64 nanoseconds() {
    u64 now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

// Until `is_done()`, or for about 20 s, after which the launch fails.
template <class Test> DEVICE void poll(Test is_done) {
    if (is_done()) return;
    const u32 start = nanoseconds() >> 32;
    while (!is_done())
        if ((u32)(nanoseconds() >> 32) - start > 4) fail();
}

// For words that blocks pass to each other while they run. Each word is read or written whole.
DEVICE void store_fresh(u32 *to, u32 word) {
    asm volatile("st.relaxed.gpu.global.b32 [%0], %1;" ::"l"(to), "r"(word) : "memory");
}
DEVICE uint4 load_fresh16(const u32 *from) {
    uint4 v;
    asm volatile("ld.relaxed.gpu.global.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(from)
                 : "memory");
    return v;
}

#if HAS_CLUSTERS

DEVICE void store_matrices(u32 row, const u32 (&r)[4]) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
                 "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3])
                 : "memory");
}

DEVICE void store_matrices_transposed(u32 row, const u32 (&r)[4]) {
    asm volatile(
        "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
        "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3])
        : "memory");
}

// True in the same single lane of a converged warp every time.
DEVICE bool elect_one() {
    u32 elected;
    asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}"
                 : "=r"(elected));
    return elected;
}

template <int COUNT> DEVICE void grow_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <int COUNT> DEVICE void shrink_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// Barriers in shared memory

DEVICE void barrier_init(u32 barrier, u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals)
                 : "memory");
}
DEVICE void barrier_init_fence() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}
DEVICE void barrier_arrive(u32 barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}
DEVICE void barrier_arrive_expecting(u32 barrier, u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
                 : "memory");
}

// False after a short sleep if the phase has not ended.
DEVICE bool barrier_try(u32 barrier, u32 parity) {
    u32 done;
    asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
                 " selp.u32 %0, 1, 0, p;}"
                 : "=r"(done)
                 : "r"(barrier), "r"(parity)
                 : "memory");
    return done;
}

// Bounded, so that a fault is an error and not a hang. The limit, of about 20 s, leaves room for a
// slow predecessor and for other processes' turns on the GPU.
DEVICE void barrier_wait(u32 barrier, u32 parity) {
    if (barrier_try(barrier, parity)) return;
    const u32 start = nanoseconds() >> 32;
    while (!barrier_try(barrier, parity))
        if ((u32)(nanoseconds() >> 32) - start > 4) fail();
}

// Clusters

DEVICE u32 cluster_rank() {
    u32 rank;
    asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
    return rank;
}
DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
// Unlike those two, this also orders the blocks' writes before each other's reads.
DEVICE void cluster_sync() {
    asm volatile("barrier.cluster.arrive.release;" ::: "memory");
    cluster_wait();
}
DEVICE uint4 load_from_peer(u32 peer_from) {
    uint4 v;
    asm volatile("ld.shared::cluster.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "r"(peer_from)
                 : "memory");
    return v;
}
DEVICE u32 peer_address(u32 address, u32 rank) {
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
    return address;
}
DEVICE void barrier_arrive_at_peer(u32 peer_barrier) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(peer_barrier) : "memory");
}
// Stores 16 bytes in a block of the cluster, and counts them on a barrier of that block.
DEVICE void send_to_peer(u32 peer_to, u32 peer_barrier, uint4 v) {
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
                 " [%0], {%2, %3, %4, %5}, [%1];" ::"r"(peer_to),
                 "r"(peer_barrier), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w)
                 : "memory");
}

#endif
#if HAS_TMA

// The tensor memory accelerator

DEVICE void prefetch_map(const TensorMap *map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

DEVICE void tma_prefetch(const TensorMap *map, int x, int y) {
    asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(map), "r"(x),
                 "r"(y)
                 : "memory");
}

#define TMA_LOAD(rank, mode)                                                                       \
    "cp.async.bulk.tensor." rank ".shared::cluster.global" mode ".mbarrier::complete_tx::bytes"

DEVICE void tma_load(u32 to, const TensorMap *map, u32 barrier, int x, int y) {
    asm volatile(TMA_LOAD("2d", "") " [%0], [%1, {%3, %4}], [%2];" ::"r"(to), "l"(map),
                 "r"(barrier), "r"(x), "r"(y)
                 : "memory");
}
DEVICE void tma_load(u32 to, const TensorMap *map, u32 barrier, int x, int y, int z) {
    asm volatile(TMA_LOAD("3d", "") " [%0], [%1, {%3, %4, %5}], [%2];" ::"r"(to), "l"(map),
                 "r"(barrier), "r"(x), "r"(y), "r"(z)
                 : "memory");
}
DEVICE void tma_load(u32 to, const TensorMap *map, u32 barrier, int c, int x, int y, int n) {
    asm volatile(TMA_LOAD("4d", "") " [%0], [%1, {%3, %4, %5, %6}], [%2];" ::"r"(to), "l"(map),
                 "r"(barrier), "r"(c), "r"(x), "r"(y), "r"(n)
                 : "memory");
}
DEVICE void tma_load(u32 to, const TensorMap *map, u32 barrier, int c, int x, int y, int z, int n) {
    asm volatile(TMA_LOAD("5d", "") " [%0], [%1, {%3, %4, %5, %6, %7}], [%2];" ::"r"(to), "l"(map),
                 "r"(barrier), "r"(c), "r"(x), "r"(y), "r"(z), "r"(n)
                 : "memory");
}
DEVICE void tma_load_multicast(u32 to, const TensorMap *map, u32 barrier, int x, int y, u16 ranks) {
    asm volatile(TMA_LOAD("2d", "") ".multicast::cluster [%0], [%1, {%3, %4}], [%2], %5;" ::"r"(to),
                 "l"(map), "r"(barrier), "r"(x), "r"(y), "h"(ranks)
                 : "memory");
}
DEVICE void tma_load_multicast(u32 to, const TensorMap *map, u32 barrier, int x, int y, int z,
                               u16 ranks) {
    asm volatile(
        TMA_LOAD("3d", "") ".multicast::cluster [%0], [%1, {%3, %4, %5}], [%2], %6;" ::"r"(to),
        "l"(map), "r"(barrier), "r"(x), "r"(y), "r"(z), "h"(ranks)
        : "memory");
}
DEVICE void tma_load_im2col(u32 to, const TensorMap *map, u32 barrier, int c, int x, int y, int n,
                            u16 tap_x, u16 tap_y) {
    asm volatile(
        TMA_LOAD("4d", ".im2col") " [%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8};" ::"r"(to),
        "l"(map), "r"(barrier), "r"(c), "r"(x), "r"(y), "r"(n), "h"(tap_x), "h"(tap_y)
        : "memory");
}
DEVICE void tma_load_im2col(u32 to, const TensorMap *map, u32 barrier, int c, int x, int y, int z,
                            int n, u16 tap_x, u16 tap_y, u16 tap_z) {
    asm volatile(
        TMA_LOAD("5d",
                 ".im2col") " [%0], [%1, {%3, %4, %5, %6, %7}], [%2], {%8, %9, %10};" ::"r"(to),
        "l"(map), "r"(barrier), "r"(c), "r"(x), "r"(y), "r"(z), "r"(n), "h"(tap_x), "h"(tap_y),
        "h"(tap_z)
        : "memory");
}

// Contiguous bytes need no map.
#define BULK_LOAD "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
DEVICE void bulk_load(u32 to, const void *from, u32 bytes, u32 barrier) {
    asm volatile(BULK_LOAD " [%0], [%1], %2, [%3];" ::"r"(to), "l"(from), "r"(bytes), "r"(barrier)
                 : "memory");
}
DEVICE void bulk_load_multicast(u32 to, const void *from, u32 bytes, u32 barrier, u16 ranks) {
    asm volatile(BULK_LOAD ".multicast::cluster [%0], [%1], %2, [%3], %4;" ::"r"(to), "l"(from),
                 "r"(bytes), "r"(barrier), "h"(ranks)
                 : "memory");
}

// Orders this thread's writes to shared memory before a later TMA store or wgmma.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE void tma_store(const TensorMap *map, u32 from, int x, int y) {
    asm volatile(
        "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%2, %3}], [%1];" ::"l"(map),
        "r"(from), "r"(x), "r"(y)
        : "memory");
}
DEVICE void tma_store(const TensorMap *map, u32 from, int c, int x, int y, int n) {
    asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group"
                 " [%0, {%2, %3, %4, %5}], [%1];" ::"l"(map),
                 "r"(from), "r"(c), "r"(x), "r"(y), "r"(n)
                 : "memory");
}
DEVICE void tma_store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
// Until all but the last PENDING groups of stores have read their shared memory.
template <int PENDING> DEVICE void tma_store_wait() {
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

#endif
#if HAS_WGMMA

// Warpgroup products

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> DEVICE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}
// Keeps reads of an accumulator below the wait that precedes this.
DEVICE void pin(float &x) { asm volatile("" : "+f"(x)::"memory"); }
DEVICE void pin(u32 &x) { asm volatile("" : "+r"(x)::"memory"); }
DEVICE void pin(i32 &x) { asm volatile("" : "+r"(x)::"memory"); }
template <class T, int COUNT> DEVICE void pin(T (&all)[COUNT]) {
    UNROLL
    for (int i = 0; i < COUNT; i++) pin(all[i]);
}
// For sums that their first product overwrites. Before CUDA 12.9, ptxas may serialise the products
// if they start undefined.
template <class T> DEVICE void declare(T &sum) {
    if constexpr (COMPILER < 1209) sum = 0, pin(sum);
}
template <class T, int COUNT> DEVICE void declare(T (&all)[COUNT]) {
    UNROLL
    for (int i = 0; i < COUNT; i++) declare(all[i]);
}

#ifdef WGMMA_TEXT
// d[64 x 2 COUNT] (+)= a * b', over 32 bytes of K-major OPERAND elements given by descriptors.
// An instruction lists each register, so the stub spells out WGMMA_TEXT and WGMMA_SUMS.
template <class Sum, int COUNT> DEVICE void wgmma(Sum (&d)[COUNT], u64 a, u64 b, bool accumulate) {
    asm volatile(WGMMA_TEXT : WGMMA_SUMS(d) : "l"(a), "l"(b), "r"((int)accumulate));
}
#endif

#ifdef SPARSE_WGMMA_TEXT
// The same over 64 bytes of b. Of each four elements a holds two, and `places` says which. In 16
// bits, those come from the first or the second PAIR of threads in each quad.
template <int PAIR, class Sum, int COUNT>
DEVICE void sparse_wgmma(Sum (&d)[COUNT], u64 a, u64 b, u32 places, bool accumulate) {
    asm volatile(SPARSE_WGMMA_TEXT
                 : SPARSE_WGMMA_SUMS(d)
                 : "l"(a), "l"(b), "r"(places), "n"(PAIR), "r"((int)accumulate));
}
#endif

#ifdef WGMMA_FROM_REGISTERS_TEXT
// d += a * b, with a in registers as for mma(), and b as the stub says.
template <class Sum, int COUNT> DEVICE void wgmma(Sum (&d)[COUNT], const u32 (&a)[4], u64 b) {
    asm volatile(WGMMA_FROM_REGISTERS_TEXT
                 : WGMMA_FROM_REGISTERS_SUMS(d)
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}
#endif

#endif
