// Only the first kernel's forward gives its winners. The others search again.

// Adds the gradient of a squared distance to q's, and gives p's.
__device__ float3 pull_apart(float3 own, const float3* q, float3* d_q, int j, float seed) {
  const float3 pull = {2 * seed * (own.x - q[j].x), 2 * seed * (own.y - q[j].y), 2 * seed * (own.z - q[j].z)};
  atomicAdd(&d_q[j].x, -pull.x), atomicAdd(&d_q[j].y, -pull.y), atomicAdd(&d_q[j].z, -pull.z);
  return pull;
}

__device__ float squared(float3 a, float3 b) {
  return (a.x - b.x) * (a.x - b.x) + (a.y - b.y) * (a.y - b.y) + (a.z - b.z) * (a.z - b.z);
}

__device__ void operator+=(float3& a, float3 b) { a.x += b.x, a.y += b.y, a.z += b.z; }

__global__ void nearest_in_tiles(const float3* p, const float3* q, const int* y1, const float* g, float3* d_p,
                                 float3* d_q, int n) {
  for (int i = threadIdx.x + blockIdx.x * blockDim.x; i < n; i += blockDim.x * gridDim.x)
    d_p[i] = pull_apart(p[i], q, d_q, y1[i], g[i]);
}

__global__ void nearest_by_fmin(const double* p, const double* q, const double* g, double* d_p, double* d_q, int n,
                                int m, int dims) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= n) return;
  double least = 1e300;
  int where = 0;
  for (int j = 0; j < m; ++j) {
    double sum = 0;
    for (int d = 0; d < dims; ++d) sum += (p[d * n + i] - q[d * m + j]) * (p[d * n + i] - q[d * m + j]);
    if (sum < least) least = sum, where = j;
  }
  const double seed = g[i] / sqrt(least);
  for (int d = 0; d < dims; ++d)
    atomicAdd(d_q + d * m + where, -(d_p[d * n + i] = seed * (p[d * n + i] - q[d * m + where])));
}

__global__ void three_nearest(const float3* p, const float3* q, const float* g, float3* d_p, float3* d_q, int n, int m) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= n) return;
  float first = 1e30f, second = 1e30f, third = 1e30f;
  int a = 0, b = 0, c = 0;
  const float3 own = p[i];
  for (int j = 0; j < m; j++) {
    const float d = squared(own, q[j]);
    if (d < first) third = second, second = first, first = d, c = b, b = a, a = j;
    else if (d < second) third = second, second = d, c = b, b = j;
    else if (d < third) third = d, c = j;
  }
  float3 total = pull_apart(own, q, d_q, a, g[3 * i]);
  total += pull_apart(own, q, d_q, b, g[3 * i + 1]), total += pull_apart(own, q, d_q, c, g[3 * i + 2]);
  d_p[i] = total;
}

__global__ void max_pool(const float* x, const float* g, float* d_x, int count, int side, int pooled, int window,
                         int stride) {
  for (int index = blockIdx.x * blockDim.x + threadIdx.x; index < count; index += blockDim.x * gridDim.x) {
    const int top = index / pooled % pooled * stride, left = index % pooled * stride, plane = index / pooled / pooled;
    float best = -INFINITY;
    int where = -1;
    for (int r = top; r < min(top + window, side); r++)
      for (int c = left; c < min(left + window, side); c++)
        if (const int at = (plane * side + r) * side + c; x[at] > best) best = x[at], where = at;
    if (where >= 0) atomicAdd(d_x + where, g[index]);
  }
}

__global__ void nearest_by_warps(const float3* p, const float3* q, const float* g, float3* d_p, float3* d_q, int n, int m) {
  const int point = blockIdx.x * blockDim.y + threadIdx.y;
  if (point >= n) return;
  const float3 own = p[point];
  float least = INFINITY;
  int where = 0;
  for (int j = threadIdx.x; j < m; j += 32)
    if (const float d = squared(own, q[j]); d < least) least = d, where = j;
  for (int reach = 16; reach > 0; reach /= 2) {
    const float d = __shfl_down_sync(~0u, least, reach);
    const int j = __shfl_down_sync(~0u, where, reach);
    if (d < least) least = d, where = j;
  }
  if (threadIdx.x == 0) d_p[point] = pull_apart(own, q, d_q, where, g[point]);
}

__global__ void density_in_balls(const float3* p, const float3* q, const float* g, float3* d_p, float3* d_q, int n,
                                 int m, float reach, int most) {
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += blockDim.x * gridDim.x) {
    const float3 own = p[i];
    float3 total = {0, 0, 0};
    for (int j = 0, found = 0; j < m && found < most; j++)
      if (const float square = squared(own, q[j]); square < reach)
        total += pull_apart(own, q, d_q, j, 2 * (square - reach) * g[i]), found++;
    d_p[i] = total;
  }
}

__global__ void nearest_by_insertion(const float3* p, const float3* q, const float* g, float3* d_p, float3* d_q, int n,
                                     int m) {
  constexpr int K = 8;
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= n) return;
  float best[K];
  int where[K] = {};
  for (float& d : best) d = 3e38f;
  const float3 own = p[i];
  for (int j = 0; j < m; j++) {
    const float d = squared(own, q[j]);
    if (d >= best[K - 1]) continue;
    int k = K - 1;
    for (; k > 0 && best[k - 1] > d; k--) best[k] = best[k - 1], where[k] = where[k - 1];
    best[k] = d, where[k] = j;
  }
  float3 total = {0, 0, 0};
  for (int k = 0; k < K; k++) total += pull_apart(own, q, d_q, where[k], g[i * K + k]);
  d_p[i] = total;
}
