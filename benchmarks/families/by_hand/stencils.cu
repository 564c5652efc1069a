#include "sums.cuh"

__global__ void laplacian(const double* g, double* d_u, int nz, int ny, int nx) {
  const int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
  if (x >= nx || y >= ny) return;
  auto at = [=](int k, int j, int i) {
    const bool is_inside = k > 0 && k < nz - 1 && j > 0 && j < ny - 1 && i > 0 && i < nx - 1;
    return is_inside ? g[((size_t)k * ny + j) * nx + i] : 0;
  };
  double below, here = 0, above = 0;
  for (int z = 0; z < nz; z++) {
    below = here, here = above, above = at(z + 1, y, x);
    d_u[((size_t)z * ny + y) * nx + x] =
        below + above + at(z, y, x - 1) + at(z, y, x + 1) + at(z, y - 1, x) + at(z, y + 1, x) - 6 * here;
  }
}

__global__ void convolve_in_tiles(const float* image, const float* filter, const float* g, float* d_image,
                                  float* d_filter, int height, int width) {
  const int row = blockIdx.y * 8 + threadIdx.y, column = blockIdx.x * 32 + threadIdx.x;
  const bool is_inside = row < height && column < width;
  const float own = is_inside ? image[row * width + column] : 0;
  float sum = 0;
  for (int r = 0; r < 5; r++)
    for (int c = 0; c < 5; c++) {
      const unsigned j = row + 2 - r, i = column + 2 - c;
      const float seed = j < height && i < width ? g[j * width + i] : 0, total = warp_total(seed * own);
      sum += filter[r * 5 + c] * seed;
      if (threadIdx.x == 0) atomicAdd(d_filter + r * 5 + c, total);
    }
  if (is_inside) d_image[row * width + column] = sum;
}

// A thread for each element of the input.
__global__ void convolve_directly(const float* x, const float* w, const float* g, float* d_x, float* d_w, int count,
                                  int channels, int side, int window) {
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  const int column = index % side, row = (index / side) % side, c = index / (side * side);
  float sum = 0;
  for (int plane = 0; plane < count / (side * side); ++plane)
    for (int i = 0; i < window; ++i)
      for (int j = 0; j < window; ++j) {
        const unsigned r = row - i + window / 2, s = column - j + window / 2;
        const int at = ((plane * channels + c) * window + i) * window + j;
        const float seed = r < side && s < side ? g[(plane * side + r) * side + s] : 0, total = warp_total(seed * x[index]);
        sum += seed * w[at];
        if (threadIdx.x % 32 == 0) atomicAdd(d_w + at, total);
      }
  d_x[index] = sum;
}

// The stencil is symmetric, also at the edges.
__global__ void wave(const float* now, const float* speed, const float* g, float* d_now, float* d_before, float* d_speed,
                     int n) {
  const int i = blockIdx.y * blockDim.y + threadIdx.y, j = blockIdx.x * blockDim.x + threadIdx.x, own = i * n + j;
  if (i >= n || j >= n) return;
  auto curvature = [=](auto f) {
    return f(own - n * (i > 0)) + f(own + n * (i < n - 1)) + f(own - (j > 0)) + f(own + (j < n - 1)) - 4 * f(own);
  };
  d_now[own] = 2 * g[own] + curvature([=](int at) { return g[at] * speed[at] * speed[at]; });
  d_before[own] = -g[own], d_speed[own] = 2 * g[own] * speed[own] * curvature([=](int at) { return now[at]; });
}

__global__ void depthwise(const float* x, const float* w, const float* g, float* d_x, float* d_w, int height, int width,
                          int channels) {
  const int c = threadIdx.x, own = (blockIdx.y * width + blockIdx.x) * channels + c;
  float sum = 0;
  for (int down = -1; down <= 1; ++down)
    for (int right = -1; right <= 1; ++right) {
      const unsigned r = blockIdx.y - down, k = blockIdx.x - right, tap = (3 * down + right + 4) * channels + c;
      if (r >= height || k >= width) continue;
      const float seed = g[(r * width + k) * channels + c];
      sum += seed * w[tap], atomicAdd(d_w + tap, seed * x[own]);
    }
  d_x[own] = sum;
}

__device__ inline float2 operator+(float2 a, float2 b) { return {a.x + b.x, a.y + b.y}; }

__global__ void react(const float2* field, const float2* g, float2* d_field, unsigned width, unsigned height) {
  const unsigned cell = blockIdx.x * blockDim.x + threadIdx.x, x = cell % width, y = cell / width;
  if (cell >= width * height) return;
  const float2 own = field[cell], seed = g[cell];
  const float2 around = g[y * width + (x + 1) % width] + g[y * width + (x + width - 1) % width] +
                        g[(y + 1) % height * width + x] + g[(y + height - 1) % height * width + x];
  const float made = (seed.y - seed.x) * own.y;
  d_field[cell] = {seed.x + 0.2f * (around.x - 4 * seed.x) + made * own.y,
                   seed.y + 0.1f * (around.y - 4 * seed.y) + 2 * made * own.x};
}

__global__ void bilateral(const float* image, const float* y, const float* g, float* d_image, int height, int width,
                          int radius, float sharpness) {
  const int u = blockIdx.x * blockDim.x + threadIdx.x, v = blockIdx.y * blockDim.y + threadIdx.y;
  if (u >= width || v >= height) return;
  const float own = image[v * width + u], mean = y[v * width + u];
  auto each = [=](auto use) {
    for (int dy = max(-radius, -v); dy <= min(radius, height - 1 - v); dy++)
      for (int dx = max(-radius, -u); dx <= min(radius, width - 1 - u); dx++) {
        const int at = (v + dy) * width + u + dx;
        use(at, expf(-0.1f * (dx * dx + dy * dy) - sharpness * (image[at] - own) * (image[at] - own)));
      }
  };
  float weights = 0, total = 0;
  each([&](int, float weight) { weights += weight; });
  const float seed = g[v * width + u] / weights;
  each([&](int at, float weight) {
    const float pull = 2 * sharpness * seed * weight * (image[at] - mean) * (image[at] - own);
    atomicAdd(d_image + at, seed * weight - pull), total += pull;
  });
  atomicAdd(d_image + v * width + u, total);
}
