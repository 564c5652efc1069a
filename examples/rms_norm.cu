// An ordinary PyTorch extension, for docs/porting.md: an RMS norm with one warp to a row.
#include <torch/extension.h>
#include <ATen/AccumulateType.h>
#include <ATen/cuda/Atomic.cuh>

template <class T> __device__ T warp_sum(T v) {
#pragma unroll
  for (int by = 16; by; by /= 2) v += __shfl_xor_sync(0xffffffff, v, by);
  return v;
}
template <class T> using Rows = torch::PackedTensorAccessor32<T, 2, torch::RestrictPtrTraits>;

template <typename scalar_t>
__global__ void forward_kernel(const Rows<scalar_t> x, const scalar_t* weight, Rows<scalar_t> y,
                               float eps) {
  const int row = blockIdx.x, n = x.size(1);
  at::acc_type<scalar_t, true> squares = 0;
  for (int j = threadIdx.x; j < n; j += 32) squares += x[row][j] * x[row][j];
  const auto scale = rsqrt(warp_sum(squares) / n + eps);
  for (int j = threadIdx.x; j < n; j += 32) y[row][j] = x[row][j] * scale * weight[j];
}

template <typename scalar_t>
__global__ void backward_kernel(const Rows<scalar_t> x, const scalar_t* weight, const Rows<scalar_t> dy,
                                Rows<scalar_t> dx, scalar_t* dweight, float eps) {
  const int row = blockIdx.x, n = x.size(1);
  at::acc_type<scalar_t, true> squares = 0, dot = 0;
  for (int j = threadIdx.x; j < n; j += 32)
    squares += x[row][j] * x[row][j], dot += dy[row][j] * weight[j] * x[row][j];
  const auto scale = rsqrt(warp_sum(squares) / n + eps), shared = warp_sum(dot) * scale * scale / n;
  for (int j = threadIdx.x; j < n; j += 32) {
    dx[row][j] = scale * (dy[row][j] * weight[j] - x[row][j] * shared);
    gpuAtomicAdd(dweight + j, dy[row][j] * x[row][j] * scale);
  }
}

#define ROWS(x) x.packed_accessor32<scalar_t, 2, torch::RestrictPtrTraits>()

torch::Tensor forward(torch::Tensor x, torch::Tensor weight, float eps) {
  TORCH_CHECK(x.is_cuda() && weight.is_contiguous() && weight.numel() == x.size(1));
  auto y = torch::empty_like(x);
  AT_DISPATCH_FLOATING_TYPES_AND_HALF(x.scalar_type(), "forward", [&] {
    forward_kernel<scalar_t><<<x.size(0), 32>>>(ROWS(x), weight.data_ptr<scalar_t>(), ROWS(y), eps);
  });
  return y;
}

std::vector<torch::Tensor> backward(torch::Tensor dy, torch::Tensor x, torch::Tensor weight, float eps) {
  auto dx = torch::empty_like(x), dweight = torch::zeros_like(weight);
  AT_DISPATCH_FLOATING_TYPES_AND_HALF(x.scalar_type(), "backward", [&] {
    backward_kernel<scalar_t><<<x.size(0), 32>>>(
        ROWS(x), weight.data_ptr<scalar_t>(), ROWS(dy), ROWS(dx), dweight.data_ptr<scalar_t>(), eps);
  });
  return {dx, dweight};
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("forward", &forward);
  m.def("backward", &backward);
}
