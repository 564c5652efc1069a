#include <cuda_fp16.h>

#include "sums.cuh"

__global__ void embed(const long* tokens, const __half* g, float* d_table, int count, int width) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) atomicAdd(d_table + tokens[i / width] * width + i % width, (float)g[i]);
}

__global__ void pass_messages(const float* x, const float* weight, const int* source, const int* target, const float* g,
                              float* d_x, float* d_weight, int edges, int width) {
  for (int e = blockIdx.x; e < edges; e += gridDim.x) {
    float dot = 0;
    for (int f = threadIdx.x; f < width; f += blockDim.x) {
      const float seed = g[target[e] * width + f];
      atomicAdd(d_x + source[e] * width + f, weight[e] * seed), dot += seed * x[source[e] * width + f];
    }
    dot = warp_total(dot);
    if (threadIdx.x % 32 == 0) atomicAdd(d_weight + e, dot);
  }
}

__global__ void sparse_by_warps(const double* x, const double* entries, const int* starts, const int* columns,
                                const double* g, double* d_x, double* d_entries, int rows) {
  const int row = (blockIdx.x * blockDim.x + threadIdx.x) >> 5;
  if (row >= rows) return;
  for (int at = starts[row] + (threadIdx.x & 31); at < starts[row + 1]; at += 32)
    d_entries[at] = g[row] * x[columns[at]], atomicAdd(d_x + columns[at], g[row] * entries[at]);
}

__global__ void sample(const float* image, const float2* points, const float* g, float* d_image, float2* d_points,
                       int count, int planes, int side) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= count) return;
  const float u = points[i].x * side - 0.5f, v = points[i].y * side - 0.5f;
  const int left = (int)floorf(u), top = (int)floorf(v);
  float2 total = {0, 0};
  for (int plane = 0; plane < planes; plane++)
    for (int corner = 0; corner < 4; corner++) {
      const int c = left + (corner & 1), r = top + (corner >> 1), at = (plane * side + r) * side + c;
      if (c < 0 || c >= side || r < 0 || r >= side) continue;
      const float across = 1 - fabsf(u - c), down = 1 - fabsf(v - r), seed = g[plane * count + i];
      atomicAdd(d_image + at, across * down * seed);
      total.x += (corner & 1 ? down : -down) * seed * image[at], total.y += (corner >> 1 ? across : -across) * seed * image[at];
    }
  d_points[i] = {total.x * side, total.y * side};
}

__global__ void deposit(const double* place, const double* mass, const double* g, double* d_place, double* d_mass,
                        int count, int size) {
  for (long i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
    const double at = place[i] * size, lower = g[int(at)], rise = g[(int(at) + 1) % size] - lower;
    d_place[i] = mass[i] * rise * size, d_mass[i] = lower + (at - floor(at)) * rise;
  }
}

__global__ void neighbours_maximum(const float* x, const long* starts, const long* neighbours, const float* g,
                                   float* d_x, int width) {
  for (int f = threadIdx.x; f < width; f += blockDim.x) {
    long where = blockIdx.x * width + f;
    float most = x[where];
    for (long e = starts[blockIdx.x]; e < starts[blockIdx.x + 1]; e++)
      if (const long at = neighbours[e] * width + f; x[at] > most) most = x[at], where = at;
    atomicAdd(d_x + where, g[blockIdx.x * width + f]);
  }
}
