/* What things cost on a target. bench/fit_costs.py reads these tables, and fits them again. */
#pragma once

/* The machine's own rates: a name, and its value on an H100 and on one core of a CPU. */
#define KILN_RATES(X)                                                                              \
    X(launch_us, 1.6, 0.1)                                                                         \
    X(block_start_us, 1.2e-3, 0) /* a card starts one block at a time, whatever its size */        \
    X(cycles_per_us, 1750, 3000)                                                                   \
    X(bytes_per_us, 3.0e6, 2e4)                                                                    \
    X(l2_bytes_per_us, 6e4, 0)     /* into one multiprocessor */                                   \
    X(instructions_per_us, 5e3, 0) /* of a warp, on one multiprocessor */

/* The cost models of the main families, in cycles of a multiprocessor unless named
 * otherwise. Each model is beside its family's tilings. */
#define KILN_KERNEL_COSTS(X)                                                                       \
    X(tile_bytes_per_cycle, 50) /* from L2 to shared memory */                                     \
    X(tile_latency, 1000)       /* of a TMA load, which a ring's stages hide */                    \
    X(memory_overlap, 0.15)     /* of the shorter of memory and arithmetic, what is not hidden */  \
    X(wgmma_lone_step, 40)      /* a lone warpgroup waits between steps */                         \
    X(wgmma_epilogue, 250)                                                                         \
    X(wgmma_direct_epilogue, 3)   /* times slower than a staged one */                             \
    X(wgmma_lone_epilogue, 1.4)   /* times slower in one warpgroup than in two */                  \
    X(wgmma_held_columns, 0.6)    /* of an epilogue, whose constants need no shuffles */           \
    X(wgmma_thin_patch, 2)        /* times slower, with 16 channels or fewer */                    \
    X(wgmma_part_lines, 1.035)    /* times slower, where tiles share lines of a residual */        \
    X(wgmma_paired_weights, 0.55) /* the share of them that each block of a pair fetches */        \
    X(wgmma_split, 500)           /* adding up a cluster's parts */                                \
    X(wgmma_split_wave, 2500)                                                                      \
    X(wgmma_weight_reread_us, 0.01)                                                                \
    X(wgmma_scaled_byte, 0.2)   /* of a patch, in one warp */                                      \
    X(wgmma_patch_by_tap, 0.97) /* less traffic leaves the tensor cores more power */              \
    X(wgmma_late_start_us, 0.7)                                                                    \
    X(sparse_bytes_per_cycle, 56)           /* from L2 to shared memory */                         \
    X(sparse_arriving_bytes_per_cycle, 500) /* by what they take from the products' reads */       \
    X(sparse_exposed_epilogue, 0.5)         /* the share that another consumer does not hide */    \
    X(sparse_moments_latency, 1600)         /* of a round of loads, beside TMA's */                \
    X(sparse_pairing_us, 0.35)                                                                     \
    X(chain_chunk, 800) /* the waits between a chunk's products */                                 \
    X(chain_residual, 500)                                                                         \
    X(chain_split_sum, 0.25) /* for each result */                                                 \
    X(chain_drift, 0.6) /* of the shorter of products and epilogue, what other warpgroups hide */  \
    X(mma_streamed_rate, 4200) /* bytes of depth times results, in a cycle */                      \
    X(mma_staged_rate, 1700)                                                                       \
    X(mma_ffma_rate, 100) /* products in a cycle */                                                \
    X(mma_shared_bytes_per_cycle, 160)                                                             \
    X(mma_ffma_shared_bytes_per_cycle, 104)                                                        \
    X(mma_step, 140)                                                                               \
    X(mma_streamed_latency, 250)                                                                   \
    X(mma_staged_latency, 450)                                                                     \
    X(mma_tile, 220)                                                                               \
    X(mma_serial_epilogue, 0.77) /* the share that other blocks cannot hide */                     \
    X(mma_hidden_epilogue, 0.33)                                                                   \
    X(mma_slice_sum, 0.26) /* for each result of each further slice */                             \
    X(mma_memory_slowdown, 1.15)                                                                   \
    X(mma_memory_overlap, 0.2)                                                                     \
    X(narrow_stalls, 18)          /* so many warps on a multiprocessor issue half of the time */   \
    X(unpacked_per_cycle, 50)     /* weights of 4 or 8 bits */                                     \
    X(unpacked_by_warpgroup, 6.3) /* in a cycle, as it waits for its own products */               \
    X(pipelined_piling, 1.15)     /* times slower, where blocks crowd some multiprocessors */      \
    X(attention_key, 4.1)         /* a warpgroup's softmax, for each key */                        \
    X(attention_lazy_key, 3.4)                                                                     \
    X(attention_biased_key, 8.8)                                                                   \
    X(attention_uncached_key, 20.7) /* with a bias that does not stay in L1 */                     \
    X(attention_overlap, 0.72)      /* the share of the products that the softmax does not hide */ \
    X(attention_pass, 880)                                                                         \
    X(attention_item, 340)                                                                         \
    X(attention_crowded_item, 730)                                                                 \
    X(attention_longer_pipe, 0.65) /* the weights of tensor cores and softmax, on a full card */   \
    X(attention_shorter_pipe, 1.1)                                                                 \
    X(attention_long_item, 700) /* with no second block on the multiprocessor to hide it */        \
    X(attention_slice, 900)     /* a round of loads into registers, and its merge */               \
    X(projected_product, 1.2)   /* times longer than at the tensor cores' peak */                  \
    X(projected_start_us, 1.5)                                                                     \
    X(projected_item, 700)                                                                         \
    X(projected_unit, 700) /* a warpgroup's wait for a block of 64 queries */                      \
    X(projected_key, 5)                                                                            \
    X(unprojected_column, 0.25) /* to store and load a token's q, k and v */                       \
    X(unprojected_key, 0.15)                                                                       \
    X(rows_memory_slowdown, 1.2)                                                                   \
    X(rows_round_us, 0.4) /* waiting for one round of loads */                                     \
    X(recurrent_step, 550)                                                                         \
    X(recurrent_spread_step, 2500) /* with an exchange through L2 */                               \
    X(recurrent_product, 6.3)                                                                      \
    X(recurrent_shared_bytes_per_cycle, 136)                                                       \
    X(recurrent_cell, 143)                                                                         \
    X(recurrent_part, 3.1)      /* adding one part of a gate's split sum */                        \
    X(recurrent_exchange, 0.34) /* sending one unit of the state to one block */

#define KILN_COST_FIELD(name, ...) double name;
typedef struct {
    KILN_RATES(KILN_COST_FIELD)
    KILN_KERNEL_COSTS(KILN_COST_FIELD)

    /* For the passes and the scheduler, which see no kernels. */
    double flops_per_us, eight_bit_speedup; /* of a large product */
    double least_gain_us;                   /* a smaller kernel's time is all latency */
    int least_eight_bit_depth;              /* terms in a sum */
    double launch_operations; /* arithmetic on one element that takes as long as a launch */

    /* For the tuner. */
    double timing_noise;     /* a quick timing may be off by this factor */
    double least_timed_us;   /* a quicker kernel is left to the cost model */
    double longest_check_us; /* of a plain kernel that checks every winner */
} kiln_costs;

extern const kiln_costs kiln_h100_costs, kiln_cpu_costs;

/* With the values that KILN_COSTS gives, as in "launch_us=2.1,mma_step=150". */
kiln_costs kiln_adjusted_costs(kiln_costs costs);
