#include "doctor/compatibility.h"

/* Sources:
 *   https://docs.nvidia.com/deploy/cuda-compatibility/minor-version-compatibility.html
 *   https://docs.nvidia.com/cuda/cuda-toolkit-release-notes/ (the driver of 11.8)
 *   https://github.com/pytorch/pytorch/blob/main/RELEASE.md
 *   https://onnxruntime.ai/docs/execution-providers/CUDA-ExecutionProvider.html
 *   https://pypi.org/project/onnxruntime-gpu/ (each release's requirements)
 *   https://docs.nvidia.com/deeplearning/tensorrt/latest/installing-tensorrt/installing.html
 *   https://docs.nvidia.com/deeplearning/cudnn/installation/latest/linux.html */
static const cli_release releases[] = {
    {CLI_VERSION(11, 8, 0), 520, 50, "cu118", "onnxruntime-gpu==1.18.0", "tensorrt-cu11",
     "nvidia-cuda-nvrtc-cu11", "cudnn9-cuda-11"},
    {CLI_VERSION(12, 0, 0), 525, 50, "cu126", "onnxruntime-gpu[cuda,cudnn]<1.27", "tensorrt-cu12",
     "nvidia-cuda-nvrtc-cu12", "cudnn9-cuda-12"},
    {CLI_VERSION(12, 8, 0), 525, 75, "cu128", "onnxruntime-gpu[cuda,cudnn]<1.27", "tensorrt-cu12",
     "nvidia-cuda-nvrtc-cu12", "cudnn9-cuda-12"},
    {CLI_VERSION(13, 0, 0), 580, 75, "cu130", "onnxruntime-gpu[cuda,cudnn]", "tensorrt-cu13",
     "nvidia-cuda-nvrtc", "cudnn9-cuda-13"},
};

const cli_release *cli_oldest_release(void) { return releases; }

const cli_release *cli_release_of(cli_version cuda) {
    const cli_release *found = &releases[CLI_COUNT(releases) - 1];
    while (cuda && found > releases && found->cuda > cuda) found--;
    return found;
}

const cli_release *cli_suited_release(const cli_driver *driver) {
    const cli_release *found = cli_release_of(driver->ceiling);
    CLI_EACH (gpu, &driver->gpus)
        while (found > releases && found->oldest_sm > gpu->sm) found--;
    return found;
}

bool cli_driver_runs(const cli_driver *driver, cli_version cuda) {
    return cli_major(cuda) <= cli_major(driver->ceiling);
}

bool cli_is_usable(const cli_driver *driver, const cli_gpu *gpu) {
    return driver->ceiling >= releases->cuda && gpu->sm >= CLI_OLDEST_SM;
}
