/* What the programs share. Each takes the folder of models that test_programs.py writes. */
#pragma once

#include <NvInfer.h>
#include <cuda_runtime_api.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <iomanip>
#include <iterator>
#include <string>
#include <vector>

#define EXPECT(condition)                                                                          \
    ((condition) ? (void)0                                                                         \
                 : (std::fprintf(stderr, "%s:%d: %s\nlast error: %s\n", __FILE__, __LINE__,        \
                                 #condition, logger.last_error.c_str()),                           \
                    std::_Exit(1)))

using Floats = std::vector<float>;

/* With no noexcept, as programs for TensorRT 7 have it. */
static struct Logger : nvinfer1::ILogger {
    void log(Severity severity, const char *message) override {
        if (severity <= Severity::kERROR) last_error = message;
    }
    /* Whether the last error holds the text. It is then forgotten. */
    bool said(const char *text) {
        bool found = last_error.find(text) != std::string::npos;
        if (found) last_error.clear();
        return found;
    }
    std::string last_error;
} logger;

static std::string folder;

inline std::string read_file(const std::string &name) {
    std::ifstream file(folder + "/" + name, std::ios::binary);
    EXPECT(file.good());
    return std::string(std::istreambuf_iterator<char>(file), {});
}

inline void write_file(const std::string &name, const nvinfer1::IHostMemory &bytes) {
    std::ofstream(folder + "/" + name, std::ios::binary)
        .write(static_cast<const char *>(bytes.data()), std::streamsize(bytes.size()));
}

template <typename T> std::vector<T> fetch(const void *device, size_t count) {
    std::vector<T> host(count);
    EXPECT(cudaMemcpy(host.data(), device, count * sizeof(T), cudaMemcpyDefault) == cudaSuccess);
    return host;
}

template <typename T> void send(void *device, const std::vector<T> &host) {
    EXPECT(cudaMemcpy(device, host.data(), host.size() * sizeof(T), cudaMemcpyDefault) ==
           cudaSuccess);
}

inline Floats read_floats(const std::string &name) {
    std::string bytes = read_file(name);
    return fetch<float>(bytes.data(), bytes.size() / sizeof(float));
}

template <typename T = float> struct Buffer {
    explicit Buffer(size_t elements) : count(elements) {
        EXPECT(cudaMalloc(&data, count * sizeof(T)) == cudaSuccess);
    }
    explicit Buffer(const std::vector<T> &host) : Buffer(host.size()) { send(data, host); }
    Buffer(const Buffer &) = delete;
    ~Buffer() { cudaFree(data); }
    std::vector<T> read(size_t elements = 0) const {
        return fetch<T>(data, elements ? elements : count);
    }
    size_t count;
    void *data = nullptr;
};

/* Between -1 and 1, and the same on every run. */
inline Floats noise(size_t count, int seed = 0) {
    Floats values(count);
    for (size_t i = 0; i < count; i++) values[i] = float(std::sin(double(i * i + i) * 0.37 + seed));
    return values;
}

inline nvinfer1::Weights weights(const Floats &values) {
    return {nvinfer1::DataType::kFLOAT, values.data(), int64_t(values.size())};
}

inline bool near(const Floats &actual, const Floats &expected, float tolerance = 1e-4F) {
    bool is_near = actual.size() == expected.size();
    for (size_t i = 0; is_near && i < actual.size(); i++)
        is_near = std::fabs(actual[i] - expected[i]) <= tolerance * (1 + std::fabs(expected[i]));
    return is_near;
}

inline bool has_shape(const nvinfer1::Dims &dims, const std::vector<int64_t> &sizes) {
    return dims.nbDims >= 0 && std::vector<int64_t>(dims.d, dims.d + dims.nbDims) == sizes;
}

/* A 1x1 convolution of images[N,C,area] by kernel[F,C], and then ReLU. */
inline Floats mix_channels(const Floats &images, const Floats &kernel, size_t channels,
                           size_t area) {
    size_t filters = kernel.size() / channels;
    Floats y(images.size() / channels * filters);
    for (size_t i = 0; i < y.size(); i++) {
        size_t image = i / area / filters, filter = i / area % filters;
        for (size_t c = 0; c < channels; c++)
            y[i] +=
                images[(image * channels + c) * area + i % area] * kernel[filter * channels + c];
        y[i] = std::fmax(y[i], 0.0F);
    }
    return y;
}
