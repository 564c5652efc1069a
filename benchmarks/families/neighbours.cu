// Nearest neighbours, and pooling.

// The cloud passes through shared memory, and the best so far is kept in the results.
__global__ void nearest_in_tiles(const float* p, const float* q, float* distance, int* index, int n, int m) {
  const int TILE = 256;
  __shared__ float cloud[TILE * 3];
  for (int start = 0; start < m; start += TILE) {
    const int count = min(m, start + TILE) - start;
    for (int j = threadIdx.x; j < count * 3; j += blockDim.x) cloud[j] = q[start * 3 + j];
    __syncthreads();
    for (int i = threadIdx.x + blockIdx.x * blockDim.x; i < n; i += blockDim.x * gridDim.x) {
      const float x = p[i * 3], y = p[i * 3 + 1], z = p[i * 3 + 2];
      float best = 0;
      int where = 0;
      for (int k = 0; k < count; k++) {
        const float dx = cloud[k * 3] - x, dy = cloud[k * 3 + 1] - y, dz = cloud[k * 3 + 2] - z;
        const float d = dx * dx + dy * dy + dz * dz;
        if (k == 0 || d < best) best = d, where = start + k;
      }
      if (start == 0 || distance[i] > best) distance[i] = best, index[i] = where;
    }
    __syncthreads();
  }
}

// Any number of dimensions, with the coordinates on the first axis.
__global__ void nearest_by_fmin(const double* p, const double* q, double* distance, int n, int m, int dims) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) {
    double least = 1e300;
    for (int j = 0; j < m; ++j) {
      double sum = 0;
      for (int d = 0; d < dims; ++d) {
        const double gap = p[d * n + i] - q[d * m + j];
        sum += gap * gap;
      }
      least = fmin(least, sum);
    }
    distance[i] = sqrt(least);
  }
}

// The three nearest, in order.
__global__ void three_nearest(const float3* p, const float3* q, float3* distance, int n, int m) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= n) return;
  float first = 1e30f, second = 1e30f, third = 1e30f;
  for (int j = 0; j < m; j++) {
    const float d = (p[i].x - q[j].x) * (p[i].x - q[j].x) + (p[i].y - q[j].y) * (p[i].y - q[j].y) +
                    (p[i].z - q[j].z) * (p[i].z - q[j].z);
    if (d < first) {
      third = second, second = first, first = d;
    } else if (d < second) {
      third = second, second = d;
    } else if (d < third) {
      third = d;
    }
  }
  distance[i] = make_float3(first, second, third);
}

__global__ void max_pool(const float* x, float* y, int count, int side, int pooled, int window, int stride) {
  for (int index = blockIdx.x * blockDim.x + threadIdx.x; index < count; index += blockDim.x * gridDim.x) {
    const int column = index % pooled, row = index / pooled % pooled, plane = index / pooled / pooled;
    const int top = row * stride, left = column * stride;
    const int bottom = min(top + window, side), right = min(left + window, side);
    float best = -INFINITY;
    for (int r = top; r < bottom; r++)
      for (int c = left; c < right; c++)
        if (x[(plane * side + r) * side + c] > best) best = x[(plane * side + r) * side + c];
    y[index] = best;
  }
}

// A warp for each point, whose lanes share the other points out.
__global__ void nearest_by_warps(const float3* p, const float3* q, float* y, int n, int m) {
  const int point = blockIdx.x * blockDim.y + threadIdx.y;
  if (point >= n) return;
  const float3 own = p[point];
  float least = INFINITY;
  for (const float3* other = q + threadIdx.x; other < q + m; other += warpSize) {
    const float a = own.x - other->x, b = own.y - other->y, c = own.z - other->z;
    least = min(least, a * a + b * b + c * c);
  }
  for (int reach = 16; reach > 0; reach /= 2) least = min(least, __shfl_down_sync(~0u, least, reach));
  if (threadIdx.x == 0) y[point] = least;
}

// A smooth density from the first few points that lie within a radius.
__global__ void density_in_balls(const float* p, const float* q, float* density, int n, int m, float reach, int most) {
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += blockDim.x * gridDim.x) {
    float sum = 0;
    for (int j = 0, found = 0; j < m && found < most; j++) {
      float square = 0;
      for (int axis = 0; axis < 3; axis++) square += powf(p[3 * i + axis] - q[3 * j + axis], 2);
      if (square >= reach) continue;
      sum += (reach - square) * (reach - square);
      found++;
    }
    density[i] = sum;
  }
}

// The K nearest, by insertion into a sorted list.
template <int K>
__global__ void nearest_by_insertion(const float* p, const float* q, float* distances, int n, int m) {
  const int i = blockDim.x * blockIdx.x + threadIdx.x;
  if (i >= n) return;
  float best[K];
  for (int k = 0; k < K; k++) best[k] = 3e38f;
  for (int j = 0; j < m; j++) {
    float d = 0;
    for (int axis = 0; axis < 3; axis++) d += (p[3 * i + axis] - q[3 * j + axis]) * (p[3 * i + axis] - q[3 * j + axis]);
    if (d >= best[K - 1]) continue;
    int k = K - 1;
    for (; k > 0 && best[k - 1] > d; k--) best[k] = best[k - 1];
    best[k] = d;
  }
  for (int k = 0; k < K; k++) distances[i * K + k] = best[k];
}
