// The backward kernels that one would write by hand. Each takes its forward's inputs, the cotangent
// `g`, the gradients, and its forward's numbers, and is launched like that. Like a derived pullback,
// none is given the forward's results.
#include "kernels.cu"

__global__ void stencil_backward(const float* u, const float* g, float* du, int height, int width) {
  const int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
  if (x >= width || y >= height) return;
  auto at = [=](int x, int y) {
    return x < 1 || y < 1 || x >= width - 1 || y >= height - 1 ? 0 : g[y * width + x];
  };
  du[y * width + x] = at(x, y) * (2 * u[y * width + x] - 1) +
                      0.25f * (at(x - 1, y) + at(x + 1, y) + at(x, y - 1) + at(x, y + 1));
}

// The force is symmetric, so each thread can gather all that its own point gets.
__global__ void all_pairs_backward(const float3* p, const float* mass, const float3* g, float3* dp,
                                   float* dmass, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= n) return;
  const float3 mine = p[i], seed = g[i];
  const float weight = mass[i];
  float3 sum = {0, 0, 0};
  float by_mass = 0;
  for (int j = 0; j < n; j++) {
    const float x = p[j].x - mine.x, y = p[j].y - mine.y, z = p[j].z - mine.z;
    const float r = rsqrtf(x * x + y * y + z * z + 0.01f), cube = r * r * r;
    const float a = weight * g[j].x - mass[j] * seed.x, b = weight * g[j].y - mass[j] * seed.y,
                c = weight * g[j].z - mass[j] * seed.z, along = 3 * r * r * (a * x + b * y + c * z);
    sum.x += (a - along * x) * cube, sum.y += (b - along * y) * cube, sum.z += (c - along * z) * cube;
    by_mass -= (g[j].x * x + g[j].y * y + g[j].z * z) * cube;
  }
  dp[i] = sum, dmass[i] = by_mass;
}

// It adds to `dimage`, which must start as zeros.
__global__ void bilinear_backward(const float* image, const float* coords, const float* g,
                                  float* dimage, float* dcoords, int channels, int height, int width,
                                  int points) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= points) return;
  const float top = floorf(coords[i]), left = floorf(coords[points + i]);
  const float down = coords[i] - top, right = coords[points + i] - left;
  float by_row = 0, by_column = 0;
  for (int c = 0; c < channels; c++)
#pragma unroll
    for (int corner = 0; corner < 4; corner++) {
      const float row = top + corner / 2, column = left + corner % 2, seed = g[c * points + i];
      if (!(row >= 0 && row < height && column >= 0 && column < width)) continue;
      const int at = (c * height + int(row)) * width + int(column);
      const float a = corner / 2 ? down : 1 - down, b = corner % 2 ? right : 1 - right;
      atomicAdd(dimage + at, seed * a * b);
      by_row += seed * image[at] * (corner / 2 ? b : -b);
      by_column += seed * image[at] * (corner % 2 ? a : -a);
    }
  dcoords[i] = by_row, dcoords[points + i] = by_column;
}

__global__ void swish_backward(const float* x, const float* g, float* dx, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= n) return;
  const float gate = 1 / (1 + __expf(-x[i]));
  dx[i] = g[i] * gate * (1 + x[i] * (1 - gate));
}

__global__ void softmax_backward(const float* x, const float* g, float* dx, int width) {
  x += blockIdx.x * width, g += blockIdx.x * width, dx += blockIdx.x * width;
  float top = -INFINITY, sum = 0, dot = 0;
  for (int j = threadIdx.x; j < width; j += blockDim.x) top = fmaxf(top, x[j]);
  top = block_reduce(top, Larger());
  for (int j = threadIdx.x; j < width; j += blockDim.x) {
    const float weight = expf(x[j] - top);
    sum += weight, dot += weight * g[j];
  }
  sum = block_reduce(sum, Add()), dot = block_reduce(dot, Add());
  for (int j = threadIdx.x; j < width; j += blockDim.x) dx[j] = expf(x[j] - top) / sum * (g[j] - dot / sum);
}
