// The third kernel is examples/bilinear_warp.cu.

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
