// Compiles only if our declarations of the driver and NVRTC agree with NVIDIA's headers.
#include <cuda.h>
#include <cudaTypedefs.h>
#include <nvrtc.h>

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "cuda/driver/entry_points.h"

// Entry points that CUDA 13's header has renamed, though every driver still exports them.
#undef cuStreamGetCaptureInfo_v2
#undef cuGraphExecKernelNodeSetParams
#undef cuEventElapsedTime
#undef cuCtxGetDevice
namespace exported {
std::remove_pointer_t<PFN_cuStreamGetCaptureInfo_v11030> cuStreamGetCaptureInfo_v2;
std::remove_pointer_t<PFN_cuGraphExecKernelNodeSetParams_v10010> cuGraphExecKernelNodeSetParams;
std::remove_pointer_t<PFN_cuEventElapsedTime_v2000> cuEventElapsedTime;

template <class A, class B> constexpr bool passed_alike() {
    if constexpr (std::is_pointer_v<A> && std::is_pointer_v<B>) {
        using P = std::remove_pointer_t<A>;
        using Q = std::remove_pointer_t<B>;
        if constexpr (!std::is_void_v<P> && !std::is_function_v<P>) return sizeof(P) == sizeof(Q);
    }
    return sizeof(A) == sizeof(B);
}

template <class R, class... A, class S, class... B>
constexpr bool called_alike(R (*)(A...), S (*)(B...)) {
    return passed_alike<R, S>() && (passed_alike<A, B>() && ...);
}

#define CHECK_NVRTC(type, name, parameters)                                                        \
    static_assert(called_alike((type(*) parameters) nullptr, (decltype(&name))nullptr), #name);
#define CHECK_DRIVER(name, since, parameters) CHECK_NVRTC(int, name, parameters)
KILN_CUDA_ENTRY_POINTS(CHECK_DRIVER)
KILN_NVRTC_ENTRY_POINTS(CHECK_NVRTC)
} // namespace exported

#define CHECK_CONSTANT(name, value) static_assert(name == (value), #name);
KILN_CUDA_CONSTANTS(CHECK_CONSTANT)
static_assert(KILN_NVRTC_ERROR_COMPILATION == NVRTC_ERROR_COMPILATION);

#define CHECK_MEMBER(ours, member, theirs, their_member)                                           \
    static_assert(sizeof(ours) == sizeof(theirs) &&                                                \
                  offsetof(ours, member) == offsetof(theirs, their_member));
CHECK_MEMBER(kiln_cu_launch_attribute, value, CUlaunchAttribute, value)
CHECK_MEMBER(kiln_cu_launch_config, block, CUlaunchConfig, blockDimX)
CHECK_MEMBER(kiln_cu_launch_config, shared_bytes, CUlaunchConfig, sharedMemBytes)
CHECK_MEMBER(kiln_cu_launch_config, stream, CUlaunchConfig, hStream)
CHECK_MEMBER(kiln_cu_launch_config, attributes, CUlaunchConfig, attrs)
CHECK_MEMBER(kiln_cu_launch_config, attribute_count, CUlaunchConfig, numAttrs)
CHECK_MEMBER(kiln_cu_kernel_node, grid, CUDA_KERNEL_NODE_PARAMS_v1, gridDimX)
CHECK_MEMBER(kiln_cu_kernel_node, block, CUDA_KERNEL_NODE_PARAMS_v1, blockDimX)
CHECK_MEMBER(kiln_cu_kernel_node, shared_bytes, CUDA_KERNEL_NODE_PARAMS_v1, sharedMemBytes)
CHECK_MEMBER(kiln_cu_kernel_node, parameters, CUDA_KERNEL_NODE_PARAMS_v1, kernelParams)
