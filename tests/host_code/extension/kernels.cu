// A test's extension: its kernels, with the ways in which host code hands them memory.
#include <ATen/cuda/CUDAContext.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <cooperative_groups.h>
#include <cub/cub.cuh>
#include <cublas_v2.h>
#include <cuda_runtime.h>
#include <thrust/execution_policy.h>
#include <thrust/sort.h>

#include "launchers.h"

namespace {
template <class T> __device__ __forceinline__ T third(T x) { return x * x * x; }

template <class T> __global__ void cube_kernel(const T* __restrict__ x, T* y, T* slopes, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= n) return;
  y[i] = third(x[i]);
  if (slopes) slopes[i] = 3 * x[i] * x[i];
}

__global__ void times_the_mirror(const double* x, double* squares, double* y) {
  const auto grid = cooperative_groups::this_grid();
  const int i = grid.thread_rank();
  squares[i] = x[i] * x[i];
  grid.sync();
  y[i] = x[i] * squares[grid.size() - 1 - i];
}

template <class T> struct Factors {
  int n;
  const T *a, *b;
  T* out;
};
template <class T> __global__ void product_kernel(Factors<T> p) {
#pragma unroll 2
  for (int i = threadIdx.x; i < p.n; i += blockDim.x) p.out[i] = p.a[i] * p.b[i];
}

using Matrix = torch::PackedTensorAccessor32<double, 2, torch::RestrictPtrTraits>;
__global__ void row_norms(const Matrix x, double* y) {
  extern __shared__ double squares[];
  squares[threadIdx.x] = x[blockIdx.x][threadIdx.x] * x[blockIdx.x][threadIdx.x];
  __syncthreads();
  if (threadIdx.x) return;
  for (int j = 0; j < x.size(1); j++) y[blockIdx.x] += squares[j];
}

__global__ void twice(const double2* x, double2* y) { y[threadIdx.x] = {x[threadIdx.x].y * 2, x[threadIdx.x].x * 2}; }
__global__ void twice(const float* x, float* y) { y[threadIdx.x] = x[threadIdx.x] * 2; }

__constant__ double coefficients[8];
__global__ void polynomial(const double* x, double* y) {
  const double v = x[threadIdx.x];
  y[threadIdx.x] = coefficients[0] + v * (coefficients[1] + v * coefficients[2]);
}

void launch_cube(const double* x, double* y, int n) { cube_kernel<double><<<1, n>>>(x, y, nullptr, n); }
}  // namespace

static at::Tensor cube_into(const at::Tensor& x, const at::Tensor& slopes) {
  CHECK_INPUT(x);
  const at::cuda::OptionalCUDAGuard guard(device_of(x));
  auto y = torch::empty(x.sizes(), torch::dtype(x.scalar_type()).device(torch::kCUDA));
  AT_DISPATCH_FLOATING_TYPES_AND_HALF(x.scalar_type(), "cube", [&] {
    cube_kernel<<<(x.numel() + 31) / 32, 32, 0, at::cuda::getCurrentCUDAStream()>>>(
        x.data_ptr<scalar_t>(), y.data_ptr<scalar_t>(), slopes.defined() ? slopes.data_ptr<scalar_t>() : nullptr,
        x.numel());
  });
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return y;
}

at::Tensor cube(const at::Tensor& x) { return cube_into(x, {}); }

std::vector<at::Tensor> cube_and_slopes(at::Tensor x) {
  auto slopes = at::zeros_like(x);
  return {cube_into(x, slopes), slopes};
}

at::Tensor product(const at::Tensor& a, const at::Tensor& b) {
  auto out = at::empty(a.sizes(), a.options());
  AT_DISPATCH_FLOATING_TYPES(a.scalar_type(), "product", [&] {
    // The temporaries are gone before the launch, which a GPU's allocator forgives.
    Factors<scalar_t> p{int(a.numel()), a.contiguous().data_ptr<scalar_t>(), b.contiguous().data_ptr<scalar_t>(),
                        out.data_ptr<scalar_t>()};
    product_kernel<<<1, 4>>>(p);
  });
  return out;
}

void bind_memory(pybind11::module& m) {
  m.def("together", [](at::Tensor x) {
    auto squares = at::empty_like(x), y = at::empty_like(x);
    double* arrays[] = {x.data_ptr<double>(), squares.data_ptr<double>(), y.data_ptr<double>()};
    void* args[] = {arrays, arrays + 1, arrays + 2};
    cudaLaunchCooperativeKernel((void*)times_the_mirror, x.numel() / 2, 2, args);
    return y;
  });
  m.def("by_rows", [](at::Tensor x) {
    auto y = x.new_zeros(x.sizes());
    for (int row = 1, n = x.size(1); row < x.size(0); row++)
      launch_cube(x.data_ptr<double>() + (row - 1) * n, (double*)((char*)y.data_ptr() + 8 * row * n), n);
    return y;
  });
  m.def("in_place", [](at::Tensor x) { launch_cube(x.data_ptr<double>(), x.data_ptr<double>(), x.numel()); });
  m.def("from_to", [](at::Tensor x, int from, at::Tensor y, int to, int n) {
    launch_cube(x.data_ptr<double>() + from, y.data_ptr<double>() + to, n);
  });
  m.def("too_far", [](at::Tensor x) {
    auto y = torch::ones_like(x);
    return launch_cube(x.data_ptr<double>() + 1, y.data_ptr<double>(), x.numel()), y;
  });
  m.def("row_norms", [](at::Tensor x) {
    auto y = torch::zeros({x.size(0)}, torch::kFloat64).cuda();
    row_norms<<<x.size(0), x.size(1), x.size(1) * sizeof(double)>>>(
        x.packed_accessor32<double, 2, torch::RestrictPtrTraits>(), y.data_ptr<double>());
    return y;
  });
  m.def("twice", [](at::Tensor x) {
    auto y = torch::empty_like(x);
    if (x.scalar_type() == at::kFloat) twice<<<1, x.numel()>>>(x.data_ptr<float>(), y.data_ptr<float>());
    else twice<<<1, x.numel() / 2>>>(reinterpret_cast<const double2*>(x.data_ptr()), reinterpret_cast<double2*>(y.data_ptr()));
    return y;
  });
  m.def("through_scratch", [](at::Tensor x) {
    double* scratch;
    const int n = x.numel();
    auto y = torch::ones_like(x);
    cudaMalloc(&scratch, 2 * x.nbytes());
    cudaMemcpy(scratch, x.data_ptr(), x.nbytes(), cudaMemcpyDeviceToDevice);
    cudaMemset(scratch, 0, sizeof(double));
    launch_cube(scratch, scratch + n, n);
    cudaMemcpyAsync(y.data_ptr(), scratch + n, x.nbytes(), cudaMemcpyDeviceToDevice);
    cudaFree(scratch);
    return cudaDeviceSynchronize(), y;
  });
  m.def("from_blob", [](at::Tensor x) { return cube(torch::from_blob(x.data_ptr<double>() + 1, {2}, x.options())); });
  m.def("polynomial", [](at::Tensor x, at::Tensor c) {
    auto y = torch::empty_like(x);
    cudaMemcpyToSymbol(coefficients, c.data_ptr<double>(), 8, 0, cudaMemcpyDeviceToDevice);
    cudaMemcpyToSymbol(coefficients, c.data_ptr<double>() + 1, 16, 8, cudaMemcpyDeviceToDevice);
    polynomial<<<1, x.numel()>>>(x.data_ptr<double>(), y.data_ptr<double>());
    return y;
  });
  m.def("sorted_sums", [](at::Tensor given, at::Tensor x, int low, int high, bool is_signed) {
    auto keys = given.clone(), other_keys = at::empty_like(keys), values = x.clone(), y = at::empty_like(x);
    const auto sort = [&](auto* first) {
      cub::DoubleBuffer k(first, decltype(first)(other_keys.data_ptr()));
      cub::DoubleBuffer v(values.data_ptr<double>(), y.data_ptr<double>());
      size_t bytes = 0;
      cub::DeviceRadixSort::SortPairs(nullptr, bytes, k, v, x.numel(), low, high);
      const auto storage = c10::cuda::CUDACachingAllocator::get()->allocate(bytes);
      cub::DeviceRadixSort::SortPairs(storage.get(), bytes, k, v, x.numel(), low, high);
      cub::DeviceScan::ExclusiveSum(storage.get(), bytes, v.Current(), y.data_ptr<double>(), x.numel());
    };
    is_signed ? sort(keys.data_ptr<int64_t>()) : sort((uint64_t*)keys.data_ptr());
    return y;
  });
  m.def("to_host", [](at::Tensor x) {
    double first;
    cudaMemcpy(&first, x.data_ptr(), sizeof first, cudaMemcpyDeviceToHost);
    return x * first;
  });
  m.def("host_array", [](at::Tensor x) {
    double own[4] = {};
    launch_cube(x.data_ptr<double>(), own, 4);
  });
  m.def("as_bytes", [](at::Tensor x) {
    auto bytes = torch::empty({int64_t(x.nbytes())}, x.options().dtype(torch::kUInt8));
    auto y = torch::empty_like(x);
    launch_cube(x.data_ptr<double>(), (double*)bytes.data_ptr(), x.numel());
    launch_cube((double*)bytes.data_ptr(), y.data_ptr<double>(), x.numel());
    return y;
  });
  m.def("with_cublas", [](at::Tensor x) {
    float one = 1;
    cublasHandle_t handle = nullptr;
    cublasSscal(handle, x.numel(), &one, x.data_ptr<float>(), 1);
  });
  m.def("with_thrust", [](at::Tensor x) { thrust::sort(thrust::device, x.data_ptr<float>(), x.data_ptr<float>() + 2); });
}
