// A thread for each query, which needs its row's log-sum again.
__global__ void attention_for_queries(const float* q, const float* k, const float* v, const float* y, const float* g,
                                      float* d_q, float* tape, int n) {
  constexpr int D = 32;
  const int i = blockIdx.x * blockDim.x + threadIdx.x, head = blockIdx.y * n * D;
  if (i >= n) return;
  float query[D], seed[D], total[D] = {}, top = -1e30f, norm = 0, dot = 0;
  for (int d = 0; d < D; d++) {
    query[d] = q[head + i * D + d] * rsqrtf(D), seed[d] = g[head + i * D + d];
    dot += seed[d] * y[head + i * D + d];
  }
  for (int j = 0; j < n; j++) {
    float score = 0, pull = -dot;
    for (int d = 0; d < D; d++) score += query[d] * k[head + j * D + d], pull += seed[d] * v[head + j * D + d];
    const float higher = fmaxf(top, score), shrink = __expf(top - higher), weight = __expf(score - higher);
    for (int d = 0; d < D; d++) total[d] = total[d] * shrink + weight * pull * k[head + j * D + d];
    norm = norm * shrink + weight, top = higher;
  }
  for (int d = 0; d < D; d++) d_q[head + i * D + d] = total[d] * rsqrtf(D) / norm;
  ((float2*)tape)[blockIdx.y * n + i] = {top + __logf(norm), dot};
}

// A thread for each key.
__global__ void attention_for_keys(const float* q, const float* k, const float* v, const float* g, const float* tape,
                                   float* d_k, float* d_v, int n) {
  constexpr int D = 32;
  const int j = blockIdx.x * blockDim.x + threadIdx.x, head = blockIdx.y * n * D;
  if (j >= n) return;
  float key[D], value[D], of_key[D] = {}, of_value[D] = {};
  for (int d = 0; d < D; d++) key[d] = k[head + j * D + d] * rsqrtf(D), value[d] = v[head + j * D + d];
  for (int i = 0; i < n; i++) {
    const float2 row = ((const float2*)tape)[blockIdx.y * n + i];
    float score = -row.x, pull = -row.y;
    for (int d = 0; d < D; d++) score += q[head + i * D + d] * key[d], pull += g[head + i * D + d] * value[d];
    const float weight = __expf(score);
    for (int d = 0; d < D; d++) of_key[d] += weight * pull * q[head + i * D + d], of_value[d] += weight * g[head + i * D + d];
  }
  for (int d = 0; d < D; d++) d_k[head + j * D + d] = of_key[d] * rsqrtf(D), d_v[head + j * D + d] = of_value[d];
}

// A thread for each element of either gradient.
__global__ void product_by_warps(const float* a, const float* b, const float* g, float* d_a, float* d_b, int m, int n,
                                 int k) {
  const int j = blockIdx.x * blockDim.x + threadIdx.x, row = blockIdx.y;
  if (j >= k) return;
  float sum = 0;
  if (row < m) {
    for (int column = 0; column < n; column++) sum += g[row * n + column] * b[column * k + j];
    d_a[row * k + j] = sum;
  } else {
    for (int other = 0; other < m; other++) sum += g[other * n + row - m] * a[other * k + j];
    d_b[(row - m) * k + j] = sum;
  }
}

// A thread for each channel of each pixel.
__global__ void correlate(const float* one, const float* other, const float* g, float* d_one, float* d_other,
                          int channels, int side, int reach) {
  const int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
  if (x >= side || y >= side) return;
  const int plane = blockIdx.z * side * side;
  float of_one = 0, of_other = 0;
  for (int down = -reach; down <= reach; down++)
    for (int right = -reach; right <= reach; right++, g += side * side) {
      if (unsigned(y + down) < side && unsigned(x + right) < side)
        of_one += g[y * side + x] * other[plane + (y + down) * side + x + right];
      if (unsigned(y - down) < side && unsigned(x - right) < side)
        of_other += g[(y - down) * side + x - right] * one[plane + (y - down) * side + x - right];
    }
  d_one[plane + y * side + x] = of_one / channels, d_other[plane + y * side + x] = of_other / channels;
}

// The cotangent before the activation.
__global__ void dense_activation(const float* x, const float* w, const float* bias, const float* g, float* tape,
                                 int depth, int width) {
  const int column = blockIdx.x * blockDim.x + threadIdx.x, row = 4 * blockIdx.y;
  float sums[4] = {bias[column], bias[column], bias[column], bias[column]};
  for (int k = 0; k < depth; k++)
    for (int r = 0; r < 4; r++) sums[r] += x[(row + r) * depth + k] * w[k * width + column];
  for (int r = 0; r < 4; r++) {
    const float gate = 1 / (1 + __expf(-sums[r]));
    tape[(row + r) * width + column] = g[(row + r) * width + column] * gate * (1 + sums[r] * (1 - gate));
  }
}

// A block for each row of x's gradient, of the weights' and of the bias's.
__global__ void dense_products(const float* x, const float* w, const float* tape, float* d_x, float* d_w, float* d_bias,
                               int depth, int width) {
  const int rows = gridDim.x - depth - 1, k = (int)blockIdx.x - rows;
  for (int at = threadIdx.x; at < (k < 0 ? depth : width); at += blockDim.x) {
    float sum = 0;
    if (k < 0) {
      for (int column = 0; column < width; column++) sum += tape[blockIdx.x * width + column] * w[at * width + column];
      d_x[blockIdx.x * depth + at] = sum;
    } else {
      for (int row = 0; row < rows; row++) sum += tape[row * width + at] * (k < depth ? x[row * depth + k] : 1);
      (k < depth ? d_w + k * width : d_bias)[at] = sum;
    }
  }
}
