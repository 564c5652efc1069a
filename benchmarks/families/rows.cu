// Row reductions and norms.
#include <cuda_fp16.h>

#include <cfloat>
#include <cub/cub.cuh>

// A block for each row, with trees in shared memory.
__global__ void softmax_by_blocks(const float* x, float* y, int width) {
  extern __shared__ float partial[];
  const int tid = threadIdx.x;
  const float* row = x + blockIdx.x * width;
  float* out = y + blockIdx.x * width;
  float top = -INFINITY;
  for (int i = tid; i < width; i += blockDim.x) top = fmaxf(top, row[i]);
  partial[tid] = top;
  for (int stride = blockDim.x / 2; stride >= 1; stride /= 2) {
    __syncthreads();
    if (tid < stride) partial[tid] = fmaxf(partial[tid], partial[tid + stride]);
  }
  __syncthreads();
  top = partial[0];
  float sum = 0.f;
  for (int i = tid; i < width; i += blockDim.x) sum += out[i] = expf(row[i] - top);
  __syncthreads();
  partial[tid] = sum;
  for (int stride = blockDim.x / 2; stride >= 1; stride /= 2) {
    __syncthreads();
    if (tid < stride) partial[tid] += partial[tid + stride];
  }
  __syncthreads();
  for (int i = tid; i < width; i += blockDim.x) out[i] /= partial[0];
}

// A warp for each row, which it keeps in registers.
template <int STEPS>
__global__ void log_softmax_by_warps(const __half* x, __half* y, int rows, int width) {
  const int row = blockDim.y * blockIdx.x + threadIdx.y;
  if (row >= rows) return;
  x += row * width + threadIdx.x, y += row * width + threadIdx.x;
  float own[STEPS];
#pragma unroll
  for (int it = 0; it < STEPS; ++it) own[it] = threadIdx.x + it * 32 < width ? __half2float(x[it * 32]) : -INFINITY;
  float top = own[0];
#pragma unroll
  for (int it = 1; it < STEPS; ++it) top = top > own[it] ? top : own[it];
#pragma unroll
  for (int offset = 16; offset > 0; offset /= 2) {
    const float other = __shfl_xor_sync(0xffffffff, top, offset, 32);
    top = top < other ? other : top;
  }
  float sum = 0.f;
#pragma unroll
  for (int it = 0; it < STEPS; ++it) sum += expf(own[it] - top);
#pragma unroll
  for (int offset = 16; offset > 0; offset /= 2) sum += __shfl_xor_sync(0xffffffff, sum, offset, 32);
  sum = logf(sum);
#pragma unroll
  for (int it = 0; it < STEPS; ++it) {
    if (threadIdx.x + it * 32 >= width) break;
    y[it * 32] = __float2half(own[it] - top - sum);
  }
}

__device__ float block_sum(float value) {
  __shared__ float of_warps[32];
  const int lane = threadIdx.x & 31, warp = threadIdx.x >> 5;
  for (int offset = 16; offset > 0; offset >>= 1) value += __shfl_down_sync(0xffffffff, value, offset);
  __syncthreads();
  if (lane == 0) of_warps[warp] = value;
  __syncthreads();
  value = lane < (blockDim.x >> 5) ? of_warps[lane] : 0.f;
  for (int offset = 16; offset > 0; offset >>= 1) value += __shfl_xor_sync(0xffffffff, value, offset);
  return value;
}

// A block for each row, which it reads four floats at a time.
__global__ void layer_norm_by_blocks(const float* x, const float* gain, const float* bias, float* y, int width) {
  const float4* in = reinterpret_cast<const float4*>(x + (size_t)blockIdx.x * width);
  float4* out = reinterpret_cast<float4*>(y + (size_t)blockIdx.x * width);
  float sum = 0.f, squares = 0.f;
  for (int i = threadIdx.x; i < width / 4; i += blockDim.x) {
    const float4 v = in[i];
    sum += v.x + v.y + v.z + v.w;
    squares += v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w;
  }
  const float mean = block_sum(sum) / width;
  const float scale = rsqrtf(block_sum(squares) / width - mean * mean + 1e-5f);
  for (int i = threadIdx.x; i < width / 4; i += blockDim.x) {
    const float4 v = in[i], w = ((const float4*)gain)[i], b = ((const float4*)bias)[i];
    out[i] = make_float4((v.x - mean) * scale * w.x + b.x, (v.y - mean) * scale * w.y + b.y,
                         (v.z - mean) * scale * w.z + b.z, (v.w - mean) * scale * w.w + b.w);
  }
}

// One pass for the maximum and the sum, a warp for each row.
__global__ void online_softmax(const float* x, float* y, int rows, int width) {
  const int row = (blockIdx.x * blockDim.x + threadIdx.x) / warpSize, lane = threadIdx.x % warpSize;
  if (row >= rows) return;
  float top = -1e30f, sum = 0.f;
  for (int i = lane; i < width; i += warpSize) {
    const float v = x[row * width + i], higher = fmaxf(top, v);
    sum = sum * __expf(top - higher) + __expf(v - higher);
    top = higher;
  }
  for (int offset = warpSize / 2; offset > 0; offset >>= 1) {
    const float their_top = __shfl_down_sync(~0u, top, offset), their_sum = __shfl_down_sync(~0u, sum, offset);
    const float higher = fmaxf(top, their_top);
    sum = sum * __expf(top - higher) + their_sum * __expf(their_top - higher);
    top = higher;
  }
  top = __shfl_sync(~0u, top, 0), sum = __shfl_sync(~0u, sum, 0);
  for (int i = lane; i < width; i += warpSize) y[row * width + i] = __expf(x[row * width + i] - top) / sum;
}

// A thread for each row.
__global__ void rms_norm_by_threads(const double* x, const double* gain, double* y, long rows, long width) {
  for (long row = blockIdx.x * blockDim.x + threadIdx.x; row < rows; row += gridDim.x * blockDim.x) {
    double squares = 0;
    for (const double* p = x + row * width; p != x + (row + 1) * width; ++p) squares += *p * *p;
    const double scale = 1 / sqrt(squares / width + 1e-5);
    for (long j = 0; j < width; j++) y[row * width + j] = x[row * width + j] * scale * gain[j];
  }
}

// Two rows in each warp, with a running variance. The width is a multiple of 16.
__global__ void standardise_by_half_warps(const float* __restrict__ x, float* __restrict__ y, int rows, int width) {
  const size_t row = (blockIdx.x * blockDim.x + threadIdx.x) >> 4;
  const int part = threadIdx.x & 15;
  x += row * width, y += row * width;
  float mean = 0, squares = 0, seen = 0;
  for (int j = part; j < width; j += 16) {
    const float step = x[j] - mean;
    mean += step / ++seen;
    squares += step * (x[j] - mean);
  }
  for (int reach = 8; reach; reach >>= 1, seen *= 2) {
    const float gap = __shfl_xor_sync(~0u, mean, reach) - mean;
    squares += __shfl_xor_sync(~0u, squares, reach) + gap * gap * seen / 2;
    mean += gap / 2;
  }
  const float scale = rsqrtf(squares / width + 1e-5f);
  for (int j = part; j < width; j += 16) y[j] = (x[j] - mean) * scale;
}

struct Larger {
  __device__ float operator()(float a, float b) const { return a > b ? a : b; }
};

// The loss of each row, with cub's reductions.
__global__ void cross_entropy_by_cub(const float* logits, const long long* labels, float* loss, int classes) {
  using Reduce = cub::BlockReduce<float, 128>;
  __shared__ typename Reduce::TempStorage room;
  __shared__ float top;
  logits += size_t(blockIdx.x) * classes;
  float own = -FLT_MAX;
  for (size_t c = threadIdx.x; c < classes; c += blockDim.x) own = Larger()(own, logits[c]);
  own = Reduce(room).Reduce(own, Larger());
  if (!threadIdx.x) top = own;
  __syncthreads();
  own = 0;
  for (size_t c = threadIdx.x; c < classes; c += blockDim.x) own += exp2f((logits[c] - top) * 1.44269504f);
  own = Reduce(room).Sum(own);
  if (!threadIdx.x) loss[blockIdx.x] = logf(own) + top - logits[labels[blockIdx.x]];
}

// A block for each group of channels. Its threads meet in shared atomics.
__global__ void group_norm(const float* x, const float* gain, float* y, int groups, int channels, int area) {
  __shared__ float sum, squares;
  const int size = channels * area, first = blockIdx.x * size;
  if (threadIdx.x == 0) sum = squares = 0;
  __syncthreads();
  float own = 0, own_squares = 0;
  for (int i = threadIdx.x; i < size; i += blockDim.x) own += x[first + i], own_squares += x[first + i] * x[first + i];
  atomicAdd(&sum, own), atomicAdd(&squares, own_squares);
  __syncthreads();
  const float mean = sum / size, scale = rsqrtf(squares / size - mean * mean + 1e-5f);
  for (int i = threadIdx.x; i < size; i += blockDim.x)
    y[first + i] = (x[first + i] - mean) * scale * gain[blockIdx.x % groups * channels + i / area];
}
