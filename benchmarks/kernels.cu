// One more kernel is examples/bilinear_warp.cu. backward.cu has a hand-written backward for each.

// One step of a reaction and diffusion. The border is zero.
template <class T>
__global__ void stencil(const T* u, T* v, int height, int width) {
  const int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
  if (x < 1 || y < 1 || x >= width - 1 || y >= height - 1) return;
  const T* c = u + y * width + x;
  v[y * width + x] = *c * *c + T(0.25) * (c[-1] + c[1] + c[-width] + c[width] - 4 * *c);
}

// The softened gravity of all points on each.
__global__ void all_pairs(const float3* p, const float* mass, float3* force, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= n) return;
  const float3 mine = p[i];
  float3 sum = {0, 0, 0};
  for (int j = 0; j < n; j++) {
    const float x = p[j].x - mine.x, y = p[j].y - mine.y, z = p[j].z - mine.z;
    const float r = rsqrtf(x * x + y * y + z * z + 0.01f), pull = mass[j] * r * r * r;
    sum.x += x * pull, sum.y += y * pull, sum.z += z * pull;
  }
  force[i] = sum;
}

__global__ void swish(const float* x, float* y, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = x[i] / (1 + __expf(-x[i]));
}

// Over a block whose size is a power of two, by a tree in shared memory.
template <class F> __device__ float block_reduce(float own, F combine) {
  __shared__ float partial[256];
  partial[threadIdx.x] = own;
  __syncthreads();
  for (int half = blockDim.x / 2; half > 0; half >>= 1) {
    if (threadIdx.x < half) partial[threadIdx.x] = combine(partial[threadIdx.x], partial[threadIdx.x + half]);
    __syncthreads();
  }
  const float total = partial[0];
  __syncthreads();
  return total;
}
struct Add { __device__ float operator()(float a, float b) const { return a + b; } };
struct Larger { __device__ float operator()(float a, float b) const { return fmaxf(a, b); } };

// A block for each row.
__global__ void softmax(const float* x, float* y, int width) {
  x += blockIdx.x * width, y += blockIdx.x * width;
  float top = -INFINITY, sum = 0;
  for (int j = threadIdx.x; j < width; j += blockDim.x) top = fmaxf(top, x[j]);
  top = block_reduce(top, Larger());
  for (int j = threadIdx.x; j < width; j += blockDim.x) sum += expf(x[j] - top);
  sum = block_reduce(sum, Add());
  for (int j = threadIdx.x; j < width; j += blockDim.x) y[j] = expf(x[j] - top) / sum;
}
