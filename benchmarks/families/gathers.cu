// Gathers and scatters.
#include <cuda_fp16.h>

// A thread for each element of the result.
__global__ void embed(const __half* table, const long* tokens, __half* y, int count, int width) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) y[i] = table[tokens[i / width] * width + i % width];
}

// Each edge of a graph adds its source's features to its target's. A block has an edge at a time.
__global__ void pass_messages(const float* x, const float* weight, const int* source, const int* target,
                              float* y, int edges, int width) {
  for (int e = blockIdx.x; e < edges; e += gridDim.x)
    for (int f = threadIdx.x; f < width; f += blockDim.x)
      atomicAdd(&y[target[e] * width + f], weight[e] * x[source[e] * width + f]);
}

// A sparse matrix in compressed rows times a vector, with a warp for each row.
__global__ void sparse_by_warps(const double* x, const double* entries, const int* starts, const int* columns,
                                double* y, int rows) {
  const int row = (blockIdx.x * blockDim.x + threadIdx.x) >> 5, lane = threadIdx.x & 31;
  if (row < rows) {
    double sum = 0;
    for (int at = starts[row] + lane; at < starts[row + 1]; at += 32) sum += entries[at] * x[columns[at]];
    for (int offset = 16; offset; offset >>= 1) sum += __shfl_down_sync(0xffffffffu, sum, offset);
    if (lane == 0) y[row] = sum;
  }
}

// Samples an image of planes x side x side at points from 0 to 1, with zeros outside.
__global__ void sample(const float* image, const float2* points, float* y, int count, int planes, int side) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= count) return;
  const float u = points[i].x * side - 0.5f, v = points[i].y * side - 0.5f;
  const int left = (int)floorf(u), top = (int)floorf(v);
  for (int plane = 0; plane < planes; plane++) {
    float sum = 0;
    for (int corner = 0; corner < 4; corner++) {
      const int c = left + (corner & 1), r = top + (corner >> 1);
      if (c < 0 || c >= side || r < 0 || r >= side) continue;
      sum += (1 - fabsf(u - c)) * (1 - fabsf(v - r)) * image[(plane * side + r) * side + c];
    }
    y[plane * count + i] = sum;
  }
}

// Each particle shares its mass between two cells of a ring.
__global__ void deposit(const double* place, const double* mass, double* cells, int count, int size) {
  for (long i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
    const double at = place[i] * size, share = at - floor(at);
    atomicAdd(cells + int(at), mass[i] * (1 - share));
    atomicAdd(cells + (int(at) + 1) % size, mass[i] * share);
  }
}

// The greatest of each feature over a node's neighbours. A block has a node.
__global__ void neighbours_maximum(const float* x, const long* starts, const long* neighbours, float* y, int width) {
  for (int f = threadIdx.x; f < width; f += blockDim.x) {
    float most = x[blockIdx.x * width + f];
    for (long e = starts[blockIdx.x]; e < starts[blockIdx.x + 1]; e++) {
      const float other = x[neighbours[e] * width + f];
      most = other > most ? other : most;
    }
    y[blockIdx.x * width + f] = most;
  }
}
