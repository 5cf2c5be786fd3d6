// Gate: splits each row in two, and multiplies the first half by the sigmoid of the second.
// kiln: operator Gate
// kiln: attribute float slope 1.0f
// kiln: output input0 input0[0] input0[1]/2

__device__ void run(const Tensors &t, long long index) {
    long long width = t.output0_shape[1];
    const float *row = t.input0 + index / width * t.input0_shape[1];
    long long column = index % width;
    t.output0[index] = row[column] / (1 + expf(-slope * row[width + column]));
}
