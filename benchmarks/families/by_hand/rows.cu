#include <cuda_fp16.h>

#include "sums.cuh"

__global__ void softmax_by_blocks(const float* g, const float* y, float* d_x, int width) {
  __shared__ float sums[32];
  const int start = blockIdx.x * width;
  float dot = 0;
  for (int i = threadIdx.x; i < width; i += blockDim.x) dot += g[start + i] * y[start + i];
  for (int step = 16; step; step /= 2) dot += __shfl_xor_sync(~0u, dot, step);
  if (threadIdx.x % 32 == 0) sums[threadIdx.x / 32] = dot;
  __syncthreads();
  dot = 0;
  for (int warp = 0; warp < blockDim.x / 32; warp++) dot += sums[warp];
  for (int i = threadIdx.x; i < width; i += blockDim.x) d_x[start + i] = y[start + i] * (g[start + i] - dot);
}

__global__ void log_softmax_by_warps(const __half* g, const __half* y, __half* d_x, int rows, int width) {
  const int row = blockDim.y * blockIdx.x + threadIdx.y, end = (row + 1) * width;
  if (row >= rows) return;
  float sum = 0;
  for (int i = row * width + threadIdx.x; i < end; i += 32) sum += (float)g[i];
  for (int step = 16; step; step /= 2) sum += __shfl_xor_sync(~0u, sum, step);
  for (int i = row * width + threadIdx.x; i < end; i += 32) d_x[i] = (float)g[i] - expf((float)y[i]) * sum;
}

__global__ void layer_norm_by_blocks(const float* x, const float* gain, const float* g, float* d_x, float* d_gain,
                                     float* d_bias, int width) {
  const size_t row = (size_t)blockIdx.x * width;
  const float4 *in = (const float4*)(x + row), *gains = (const float4*)gain, *seeds = (const float4*)(g + row);
  float4* out = (float4*)(d_x + row);
  float sum = 0, squares = 0, pull = 0, dot = 0;
  for (int i = threadIdx.x; i < width / 4; i += blockDim.x) {
    const float4 v = in[i], w = gains[i], s = seeds[i];
    sum += v.x + v.y + v.z + v.w, squares += v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w;
    pull += s.x * w.x + s.y * w.y + s.z * w.z + s.w * w.w;
    dot += s.x * w.x * v.x + s.y * w.y * v.y + s.z * w.z * v.z + s.w * w.w * v.w;
  }
  const float mean = block_total(sum) / width, scale = rsqrtf(block_total(squares) / width - mean * mean + 1e-5f);
  pull = block_total(pull) / width, dot = (block_total(dot) / width - mean * pull) * scale;
  auto one = [&](float v, float w, float s, int at) {
    const float normal = (v - mean) * scale;
    atomicAdd(d_gain + at, s * normal), atomicAdd(d_bias + at, s);
    return (s * w - pull - normal * dot) * scale;
  };
  for (int i = threadIdx.x; i < width / 4; i += blockDim.x) {
    const float4 v = in[i], w = gains[i], s = seeds[i];
    out[i] = {one(v.x, w.x, s.x, 4 * i), one(v.y, w.y, s.y, 4 * i + 1), one(v.z, w.z, s.z, 4 * i + 2),
              one(v.w, w.w, s.w, 4 * i + 3)};
  }
}

__global__ void online_softmax(const float* g, const float* y, float* d_x, int rows, int width) {
  const int row = (blockIdx.x * blockDim.x + threadIdx.x) / 32, start = row * width + threadIdx.x % 32;
  if (row >= rows) return;
  float dot = 0;
  for (int i = start; i < (row + 1) * width; i += 32) dot += g[i] * y[i];
  dot = warp_total(dot);
  for (int i = start; i < (row + 1) * width; i += 32) d_x[i] = y[i] * (g[i] - dot);
}

__global__ void rms_norm_by_threads(const double* x, const double* gain, const double* g, double* d_x, double* d_gain,
                                    long rows, long width) {
  for (long row = blockIdx.x * blockDim.x + threadIdx.x; row < rows; row += gridDim.x * blockDim.x) {
    const long start = row * width;
    double squares = 0, dot = 0;
    for (long j = 0; j < width; j++) squares += x[start + j] * x[start + j], dot += g[start + j] * gain[j] * x[start + j];
    const double scale = 1 / sqrt(squares / width + 1e-5);
    dot *= scale * scale / width;
    for (long j = 0; j < width; j++) {
      d_x[start + j] = (g[start + j] * gain[j] - x[start + j] * dot) * scale;
      atomicAdd(d_gain + j, g[start + j] * x[start + j] * scale);
    }
  }
}

__global__ void standardise_by_half_warps(const float* x, const float* g, float* d_x, int width) {
  const size_t start = (size_t)((blockIdx.x * blockDim.x + threadIdx.x) >> 4) * width;
  x += start, g += start, d_x += start;
  float mean = 0, pull = 0, squares = 0, dot = 0;
  for (int j = threadIdx.x & 15; j < width; j += 16) mean += x[j], pull += g[j];
  mean = warp_total<16>(mean) / width, pull = warp_total<16>(pull) / width;
  for (int j = threadIdx.x & 15; j < width; j += 16) squares += (x[j] - mean) * (x[j] - mean), dot += g[j] * (x[j] - mean);
  const float scale = rsqrtf(warp_total<16>(squares) / width + 1e-5f);
  dot = warp_total<16>(dot) * scale * scale / width;
  for (int j = threadIdx.x & 15; j < width; j += 16) d_x[j] = (g[j] - pull - (x[j] - mean) * dot) * scale;
}

__global__ void cross_entropy_by_cub(const float* logits, const long long* labels, const float* y, const float* g,
                                     float* d_logits, int classes) {
  const size_t start = size_t(blockIdx.x) * classes;
  const long long label = labels[blockIdx.x];
  const float log_sum = y[blockIdx.x] + logits[start + label];
  for (int c = threadIdx.x; c < classes; c += blockDim.x)
    d_logits[start + c] = g[blockIdx.x] * (expf(logits[start + c] - log_sum) - (c == label));
}

__global__ void group_norm(const float* x, const float* gain, const float* g, float* d_x, float* d_gain, int groups,
                           int channels, int area) {
  const int size = channels * area, first = blockIdx.x * size, channel = blockIdx.x % groups * channels;
  float sum = 0, squares = 0, pull = 0, dot = 0;
  for (int i = threadIdx.x; i < size; i += blockDim.x) {
    const float v = x[first + i], s = g[first + i] * gain[channel + i / area];
    sum += v, squares += v * v, pull += s, dot += s * v;
  }
  const float mean = block_total(sum) / size, scale = rsqrtf(block_total(squares) / size - mean * mean + 1e-5f);
  pull = block_total(pull) / size, dot = (block_total(dot) / size - mean * pull) * scale;
  for (int c = 0; c < channels; c++) {
    float own = 0;
    for (int i = first + c * area + threadIdx.x; i < first + (c + 1) * area; i += blockDim.x) {
      const float normal = (x[i] - mean) * scale;
      d_x[i] = (g[i] * gain[channel + c] - pull - normal * dot) * scale, own += g[i] * normal;
    }
    own = warp_total(own);
    if (threadIdx.x % 32 == 0) atomicAdd(d_gain + channel + c, own);
  }
}
