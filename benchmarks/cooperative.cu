// Kernels whose threads work together. One more is `softmax`, in kernels.cu.

__device__ float warp_sum(float own) {
  for (int step = 16; step > 0; step >>= 1) own += __shfl_xor_sync(~0u, own, step);
  return own;
}

// A warp for each row.
__global__ void layer_norm(const float* x, const float* gain, const float* bias, float* y, int rows,
                           int width) {
  const int row = blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32, lane = threadIdx.x % 32;
  if (row >= rows) return;
  x += row * width, y += row * width;
  float sum = 0, squares = 0;
  for (int j = lane; j < width; j += 32) sum += x[j];
  const float mean = warp_sum(sum) / width;
  for (int j = lane; j < width; j += 32) squares += (x[j] - mean) * (x[j] - mean);
  const float scale = rsqrtf(warp_sum(squares) / width + 1e-5f);
  for (int j = lane; j < width; j += 32) y[j] = (x[j] - mean) * scale * gain[j] + bias[j];
}

constexpr int TILE = 16;

// Of square matrices.
__global__ void matmul(const float* a, const float* b, float* c, int n) {
  __shared__ float left[TILE][TILE], right[TILE][TILE];
  const int x = threadIdx.x, y = threadIdx.y, row = blockIdx.y * TILE + y, column = blockIdx.x * TILE + x;
  float sum = 0;
  for (int start = 0; start < n; start += TILE) {
    left[y][x] = row < n && start + x < n ? a[row * n + start + x] : 0;
    right[y][x] = column < n && start + y < n ? b[(start + y) * n + column] : 0;
    __syncthreads();
    for (int k = 0; k < TILE; k++) sum += left[y][k] * right[k][x];
    __syncthreads();
  }
  if (row < n && column < n) c[row * n + column] = sum;
}

constexpr int RADIUS = 3, SIDE = 2 * RADIUS + 1, PADDED = TILE + 2 * RADIUS;

// The structural similarity of two square images in each 7 x 7 window, with zeros outside.
__global__ void ssim(const float* p, const float* q, float* map, int n) {
  __shared__ float first[PADDED][PADDED], second[PADDED][PADDED];
  for (int y = threadIdx.y; y < PADDED; y += TILE)
    for (int x = threadIdx.x; x < PADDED; x += TILE) {
      const int row = blockIdx.y * TILE + y - RADIUS, column = blockIdx.x * TILE + x - RADIUS;
      const bool is_inside = row >= 0 && row < n && column >= 0 && column < n;
      first[y][x] = is_inside ? p[row * n + column] : 0;
      second[y][x] = is_inside ? q[row * n + column] : 0;
    }
  __syncthreads();
  float a = 0, b = 0, squares = 0, products = 0;
  for (int y = 0; y < SIDE; y++)
    for (int x = 0; x < SIDE; x++) {
      const float u = first[threadIdx.y + y][threadIdx.x + x], v = second[threadIdx.y + y][threadIdx.x + x];
      a += u, b += v, squares += u * u + v * v, products += u * v;
    }
  constexpr float MEAN = 1.f / (SIDE * SIDE);
  a *= MEAN, b *= MEAN;
  const float variances = squares * MEAN - a * a - b * b, covariance = products * MEAN - a * b;
  const int row = blockIdx.y * TILE + threadIdx.y, column = blockIdx.x * TILE + threadIdx.x;
  if (row < n && column < n)
    map[row * n + column] = (2 * a * b + 1e-4f) * (2 * covariance + 9e-4f) /
                            ((a * a + b * b + 1e-4f) * (variances + 9e-4f));
}
