#include <ATen/cuda/CUDAContext.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/extension.h>

cudaError_t launch_add_one(float* values, int64_t count, cudaStream_t stream);

at::Tensor add_one(const at::Tensor& input) {
  TORCH_CHECK(input.scalar_type() == at::kFloat, "add_one takes a float32 tensor");
  if (!input.is_cuda() || input.numel() == 0) {
    return input + 1;
  }
  const c10::cuda::CUDAGuard guard(input.device());
  at::Tensor output = input.contiguous().clone();
  C10_CUDA_CHECK(
      launch_add_one(output.data_ptr<float>(), output.numel(), at::cuda::getCurrentCUDAStream()));
  return output;
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  module.def("add_one", &add_one, "input + 1, by a CUDA kernel for a CUDA tensor");
}
