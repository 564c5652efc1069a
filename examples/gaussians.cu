// Paints 2-D Gaussians over one another, the first in front. A block has a tile of the picture.
constexpr int TILE = 16, BATCH = TILE * TILE;

// `conic` is the inverse of a covariance, as xx, xy and yy. `colour` ends with the opacity.
// Tile t has the Gaussians members[starts[t]] to members[starts[t + 1] - 1].
__global__ void rasterise(const float2* centre, const float3* conic, const float4* colour,
                          const int* starts, const int* members, float3* picture, int height,
                          int width) {
  __shared__ float2 centres[BATCH];
  __shared__ float3 conics[BATCH];
  __shared__ float4 colours[BATCH];
  const int x = blockIdx.x * TILE + threadIdx.x, y = blockIdx.y * TILE + threadIdx.y;
  const int tile = blockIdx.y * gridDim.x + blockIdx.x, own = threadIdx.y * TILE + threadIdx.x;
  float3 sum = {0, 0, 0};
  float clear = 1;  // the share of light that those in front let through
  for (int first = starts[tile]; first < starts[tile + 1]; first += BATCH) {
    const int count = min(BATCH, starts[tile + 1] - first);
    __syncthreads();
    if (own < count) {
      const int which = members[first + own];
      centres[own] = centre[which], conics[own] = conic[which], colours[own] = colour[which];
    }
    __syncthreads();
    for (int j = 0; j < count; j++) {
      const float dx = x - centres[j].x, dy = y - centres[j].y;
      const float power = 0.5f * (conics[j].x * dx * dx + conics[j].z * dy * dy) + conics[j].y * dx * dy;
      if (power > 4.5f) continue;  // three standard deviations
      const float alpha = colours[j].w * __expf(-power), weight = alpha * clear;
      sum.x += weight * colours[j].x, sum.y += weight * colours[j].y, sum.z += weight * colours[j].z;
      clear *= 1 - alpha;
    }
  }
  if (x < width && y < height) picture[y * width + x] = sum;
}
