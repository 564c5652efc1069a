// Tiled products, and attention.

// A thread for each element.
__global__ void product_by_elements(const double* a, const double* b, double* c, int m, int n, int k) {
  const int row = blockIdx.y * blockDim.y + threadIdx.y, column = blockIdx.x * blockDim.x + threadIdx.x;
  if (row < m && column < n) {
    double sum = 0.0;
    for (int i = 0; i < k; ++i) sum += a[row * k + i] * b[i * n + column];
    c[row * n + column] = sum;
  }
}

// Tiles in shared memory. The sizes are multiples of 32.
__global__ void product_in_tiles(const float* a, const float* b, float* c, int m, int n, int k) {
  __shared__ float as[32 * 32], bs[32 * 32];
  const unsigned column = threadIdx.x % 32, row = threadIdx.x / 32;
  a += blockIdx.y * 32 * k, b += blockIdx.x * 32, c += blockIdx.y * 32 * n + blockIdx.x * 32;
  float sum = 0.f;
  for (int done = 0; done < k; done += 32, a += 32, b += 32 * n) {
    as[row * 32 + column] = a[row * k + column];
    bs[row * 32 + column] = b[row * n + column];
    __syncthreads();
    for (int i = 0; i < 32; ++i) sum += as[row * 32 + i] * bs[i * 32 + column];
    __syncthreads();
  }
  c[row * n + column] = sum;
}

// Each thread has 4 x 4 of a tile of 64 x 64 in registers. The sizes are multiples of 64.
__global__ void product_in_registers(const float* a, const float* b, float* c, int m, int n, int k) {
  __shared__ float as[16][64], bs[16][64];
  const int tx = threadIdx.x, ty = threadIdx.y, id = ty * 16 + tx;
  float sums[4][4] = {};
  for (int done = 0; done < k; done += 16) {
    for (int i = id; i < 16 * 64; i += 256) {
      as[i % 16][i / 16] = a[(blockIdx.y * 64 + i / 16) * k + done + i % 16];
      bs[i / 64][i % 64] = b[(done + i / 64) * n + blockIdx.x * 64 + i % 64];
    }
    __syncthreads();
    for (int i = 0; i < 16; i++) {
      float left[4], right[4];
      for (int j = 0; j < 4; j++) left[j] = as[i][ty + 16 * j], right[j] = bs[i][tx + 16 * j];
      for (int r = 0; r < 4; r++)
        for (int s = 0; s < 4; s++) sums[r][s] += left[r] * right[s];
    }
    __syncthreads();
  }
  for (int r = 0; r < 4; r++)
    for (int s = 0; s < 4; s++) c[(blockIdx.y * 64 + ty + 16 * r) * n + blockIdx.x * 64 + tx + 16 * s] = sums[r][s];
}

// A thread for each query, with a running softmax. The arrays are heads x n x D.
template <int D>
__global__ void attention_by_queries(const float* q, const float* k, const float* v, float* y, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x, head = blockIdx.y * n * D;
  if (i >= n) return;
  float query[D], total[D], top = -1e30f, norm = 0.f;
  for (int d = 0; d < D; d++) query[d] = q[head + i * D + d] * rsqrtf(D), total[d] = 0.f;
  for (int j = 0; j < n; j++) {
    float score = 0.f;
    for (int d = 0; d < D; d++) score += query[d] * k[head + j * D + d];
    const float higher = fmaxf(top, score), shrink = __expf(top - higher), weight = __expf(score - higher);
    for (int d = 0; d < D; d++) total[d] = total[d] * shrink + weight * v[head + j * D + d];
    norm = norm * shrink + weight, top = higher;
  }
  for (int d = 0; d < D; d++) y[head + i * D + d] = total[d] / norm;
}

// The second factor comes transposed. A warp has an element, and shares its sum out.
__global__ void product_by_warps(const float* a, const float* b, float* c, int m, int n, int k) {
  const int row = blockIdx.y, column = blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32;
  float sum = 0;
#pragma unroll 4
  for (int j = threadIdx.x % 32; j < k; j += 32) sum += a[row * k + j] * b[column * k + j];
  for (int mask = 1; mask < 32; mask <<= 1) sum += __shfl_xor_sync(0xffffffff, sum, mask);
  if (threadIdx.x % 32 == 0) c[row * n + column] = sum;
}

// Each pixel's features times those of its neighbours in another image. Both are channels x side x side.
__global__ void correlate(const float* one, const float* other, float* cost, int channels, int side, int reach) {
  const int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
  const int span = 2 * reach + 1, there_x = x + int(blockIdx.z) % span - reach, there_y = y + int(blockIdx.z) / span - reach;
  if (x >= side || y >= side || min(there_x, there_y) < 0 || max(there_x, there_y) >= side) return;
  const float *a = one + y * side + x, *b = other + there_y * side + there_x;
  float dot = 0;
  for (int c = channels; c > 0; c--, a += side * side, b += side * side) dot += *a * *b;
  cost[(blockIdx.z * side + y) * side + x] = dot / channels;
}

// A dense layer with its bias and activation. A thread has four rows of one column.
__global__ void dense(const float* x, const float* w, const float* bias, float* y, int depth, int width) {
  const int column = blockIdx.x * blockDim.x + threadIdx.x, row = 4 * blockIdx.y;
  if (column >= width) return;
  float4 sum = make_float4(bias[column], bias[column], bias[column], bias[column]);
  for (int k = 0; k < depth; k++) {
    const float weight = __ldg(&w[k * width + column]);
    sum.x += x[row * depth + k] * weight, sum.y += x[(row + 1) * depth + k] * weight;
    sum.z += x[(row + 2) * depth + k] * weight, sum.w += x[(row + 3) * depth + k] * weight;
  }
  const float sums[] = {sum.x, sum.y, sum.z, sum.w};
  for (int r = 0; r < 4; r++) y[(row + r) * width + column] = sums[r] / (1 + __expf(-sums[r]));
}
