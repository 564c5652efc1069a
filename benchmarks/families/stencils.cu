// Stencils and convolutions.

// A thread marches along the first axis, with its column's neighbours in registers.
__global__ void laplacian(const double* u, double* out, int nz, int ny, int nx) {
  const int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
  if (x < 1 || x >= nx - 1 || y < 1 || y >= ny - 1) return;
  const size_t plane = (size_t)ny * nx;
  size_t at = plane + y * nx + x;
  double below, here = u[at - plane], above = u[at];
  for (int z = 1; z < nz - 1; z++, at += plane) {
    below = here, here = above, above = u[at + plane];
    out[at] = below + above + u[at - 1] + u[at + 1] + u[at - nx] + u[at + nx] - 6 * here;
  }
}

#define TILE 32
#define RADIUS 2
#define SIDE (2 * RADIUS + 1)

// One image and one filter. The tile and its halo go to shared memory first.
__global__ void convolve_in_tiles(const float* image, const float* filter, float* out, int height, int width) {
  __shared__ float tile[8 + 2 * RADIUS][TILE + 2 * RADIUS];
  const int top = blockIdx.y * 8 - RADIUS, left = blockIdx.x * TILE - RADIUS;
  for (int i = threadIdx.y * TILE + threadIdx.x; i < (8 + 2 * RADIUS) * (TILE + 2 * RADIUS); i += 8 * TILE) {
    const int r = i / (TILE + 2 * RADIUS), c = i % (TILE + 2 * RADIUS);
    const bool inside = top + r >= 0 && top + r < height && left + c >= 0 && left + c < width;
    tile[r][c] = inside ? image[(top + r) * width + left + c] : 0.f;
  }
  __syncthreads();
  const int row = blockIdx.y * 8 + threadIdx.y, column = blockIdx.x * TILE + threadIdx.x;
  if (row < height && column < width) {
    float sum = 0.f;
#pragma unroll
    for (int r = 0; r < SIDE; r++)
#pragma unroll
      for (int c = 0; c < SIDE; c++) sum += filter[r * SIDE + c] * tile[threadIdx.y + r][threadIdx.x + c];
    out[row * width + column] = sum;
  }
}

// A thread for each element of the result, whose planes each read all of the input's.
__global__ void convolve_directly(const float* x, const float* w, float* y, int count, int channels, int side,
                                  int window) {
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= count) return;
  const int column = index % side, row = (index / side) % side, plane = index / (side * side);
  float sum = 0;
  for (int c = 0; c < channels; ++c)
    for (int i = 0; i < window; ++i)
      for (int j = 0; j < window; ++j) {
        const int r = row + i - window / 2, s = column + j - window / 2;
        if (r >= 0 && r < side && s >= 0 && s < side)
          sum += x[(c * side + r) * side + s] * w[((plane * channels + c) * window + i) * window + j];
      }
  y[index] = sum;
}

// A wave's step, whose edges repeat their neighbours.
__global__ void wave(const float* now, const float* before, const float* speed, float* next, int n) {
  const int i = blockIdx.y * blockDim.y + threadIdx.y, j = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= n || j >= n) return;
  auto at = [&](int r, int c) { return now[min(max(r, 0), n - 1) * n + min(max(c, 0), n - 1)]; };
  const float curvature = at(i - 1, j) + at(i + 1, j) + at(i, j - 1) + at(i, j + 1) - 4.f * at(i, j);
  next[i * n + j] = 2.f * at(i, j) - before[i * n + j] + speed[i * n + j] * speed[i * n + j] * curvature;
}

// A filter of 3 x 3 for each channel, on height x width x channels, with zeros outside.
__global__ void depthwise(const float* x, const float* w, float* y, int height, int width, int channels) {
  const int c = threadIdx.x, column = blockIdx.x, row = blockIdx.y;
  float sum = 0;
  for (int down = -1; down <= 1; ++down)
    for (int right = -1; right <= 1; ++right) {
      const unsigned r = row + down, k = column + right;
      if (r >= height || k >= width) continue;
      sum = fmaf(x[(r * width + k) * channels + c], w[(3 * down + right + 4) * channels + c], sum);
    }
  y[(row * width + column) * channels + c] = sum;
}

__device__ inline float2 operator+(float2 a, float2 b) { return {a.x + b.x, a.y + b.y}; }

// Two chemicals react and spread on a torus.
__global__ void react(const float2* __restrict__ field, float2* __restrict__ next, unsigned width, unsigned height) {
  const unsigned cell = blockIdx.x * blockDim.x + threadIdx.x;
  if (cell >= width * height) return;
  const unsigned x = cell % width, y = cell / width;
  const float2 own = field[cell];
  const float2 around = field[y * width + (x + 1) % width] + field[y * width + (x + width - 1) % width] +
                        field[(y + 1) % height * width + x] + field[(y + height - 1) % height * width + x];
  const float made = own.x * own.y * own.y;
  next[cell] = {own.x + 0.2f * (around.x - 4 * own.x) - made, own.y + 0.1f * (around.y - 4 * own.y) + made};
}

// Smooths an image but for its edges. The window is cut off at the border.
__global__ void bilateral(const float* image, float* out, int height, int width, int radius, float sharpness) {
  const int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
  if (x >= width || y >= height) return;
  const float own = image[y * width + x];
  float sum = 0, weights = 0;
  for (int dy = -radius; dy <= radius; dy++)
    for (int dx = -radius; dx <= radius; dx++) {
      if (y + dy < 0 || y + dy >= height || x + dx < 0 || x + dx >= width) continue;
      const float other = image[(y + dy) * width + x + dx];
      const float weight = expf(-0.1f * (dx * dx + dy * dy) - sharpness * (other - own) * (other - own));
      sum += weight * other, weights += weight;
    }
  out[y * width + x] = sum / weights;
}
