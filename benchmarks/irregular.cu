// Kernels with long loops, and with addresses that come from data.

// The squared distance from each point of `p` to the nearest of `q`.
__global__ void nearest(const float3* p, const float3* q, float* distance, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= n) return;
  const float3 mine = p[i];
  float least = INFINITY;
  for (int j = 0; j < n; j++) {
    const float x = q[j].x - mine.x, y = q[j].y - mine.y, z = q[j].z - mine.z;
    if (const float here = x * x + y * y + z * z; here < least) least = here;
  }
  distance[i] = least;
}

constexpr int HEAD = 64;

// Linear attention with a decay, as in RWKV. A block has a head, and each thread a column of its
// state. The arrays are steps x heads x HEAD.
__global__ void recurrence(const float* query, const float* key, const float* value, const float* decay,
                           float* y, int steps) {
  __shared__ float r[HEAD], k[HEAD], w[HEAD];
  float state[HEAD] = {};
  const int i = threadIdx.x;
  for (int t = 0; t < steps; t++) {
    const int at = (t * gridDim.x + blockIdx.x) * HEAD + i;
    __syncthreads();
    r[i] = query[at], k[i] = key[at], w[i] = __expf(-decay[at]);
    __syncthreads();
    const float v = value[at];
    float sum = 0;
    for (int j = 0; j < HEAD; j++) {
      state[j] = state[j] * w[j] + k[j] * v;
      sum += r[j] * state[j];
    }
    y[at] = sum;
  }
}

// Deformable attention: each query sums an image's features at its own points, with its own weights.
// A thread has one channel of one head of one query.
//   image: side x side x heads x channels; places: queries x heads x points x 2, from 0 to 1
__global__ void deformable(const float* image, const float2* places, const float* weights, float* y,
                           int outputs, int side, int heads, int channels, int points) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= outputs) return;
  const int channel = i % channels, query_and_head = i / channels, head = query_and_head % heads;
  auto at = [=](int row, int column) {
    const bool is_inside = row >= 0 && row < side && column >= 0 && column < side;
    return is_inside ? image[((row * side + column) * heads + head) * channels + channel] : 0;
  };
  float sum = 0;
  for (int n = query_and_head * points; n < (query_and_head + 1) * points; n++) {
    const float u = places[n].x * side - 0.5f, v = places[n].y * side - 0.5f;
    const int left = floorf(u), top = floorf(v);
    const float right = u - left, down = v - top;
    sum += weights[n] * ((1 - down) * ((1 - right) * at(top, left) + right * at(top, left + 1)) +
                         down * ((1 - right) * at(top + 1, left) + right * at(top + 1, left + 1)));
  }
  y[i] = sum;
}
