#include <cstdint>

// Unused, but real kernels include it, and it fails on a toolkit that lacks CCCL.
#include <cuda_fp16.h>
#include <cuda_runtime.h>

__global__ void add_one_kernel(float* values, int64_t count) {
  const int64_t index = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (index < count) {
    values[index] += 1;
  }
}

cudaError_t launch_add_one(float* values, int64_t count, cudaStream_t stream) {
  constexpr int threads = 256;
  add_one_kernel<<<(count + threads - 1) / threads, threads, 0, stream>>>(values, count);
  return cudaGetLastError();
}
