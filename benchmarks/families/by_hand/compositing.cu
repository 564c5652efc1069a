// As in published renderers, these keep no tape. What lies behind a sample is the result less what lies
// before it, and most divide that by the sample's transparency. So they fail at an opacity of 1.
#include "sums.cuh"

__global__ void march(const float* density, const float3* colour, const int* starts, const float3* y, const float3* g,
                      float* d_density, float3* d_colour, int rays) {
  const int ray = threadIdx.x + blockIdx.x * blockDim.x;
  if (ray >= rays) return;
  const float3 seed = g[ray];
  float clear = 1, behind = seed.x * y[ray].x + seed.y * y[ray].y + seed.z * y[ray].z;
  for (int at = starts[ray]; at < starts[ray + 1] && clear >= 1e-6f; at++) {
    const float alpha = 1 - __expf(-density[at]), weight = alpha * clear;
    const float own = seed.x * colour[at].x + seed.y * colour[at].y + seed.z * colour[at].z;
    clear *= 1 - alpha, behind -= weight * own;
    d_density[at] = clear * own - behind, d_colour[at] = {weight * seed.x, weight * seed.y, weight * seed.z};
  }
}

__global__ void splat(const float4* blobs, const float3* colours, const float3* y, const float3* g, float4* d_blobs,
                      float3* d_colours, int count, int side) {
  __shared__ float4 batch[256];
  __shared__ float3 tints[256];
  const int u = blockIdx.x * 16 + threadIdx.x, v = blockIdx.y * 16 + threadIdx.y, rank = threadIdx.y * 16 + threadIdx.x;
  const float3 seed = g[v * side + u], result = y[v * side + u];
  float clear = 1, behind = seed.x * result.x + seed.y * result.y + seed.z * result.z;
  for (int first = 0; first < count; first += 256) {
    if (__syncthreads_count(clear < 1e-7f) == 256) break;
    if (first + rank < count) batch[rank] = blobs[first + rank], tints[rank] = colours[first + rank];
    __syncthreads();
    for (int j = 0; clear >= 1e-7f && j < min(256, count - first); j++) {
      const float dx = batch[j].x - u, dy = batch[j].y - v, fade = __expf(-batch[j].z * (dx * dx + dy * dy));
      const float alpha = fminf(0.99f, batch[j].w * fade), weight = alpha * clear;
      if (alpha < 1e-8f) continue;
      const float own = seed.x * tints[j].x + seed.y * tints[j].y + seed.z * tints[j].z;
      behind -= weight * own;
      const float pull = alpha < 0.99f ? clear * own - behind / (1 - alpha) : 0, inward = -2 * pull * alpha * batch[j].z;
      float4& blob = d_blobs[first + j];
      float3& tint = d_colours[first + j];
      atomicAdd(&blob.x, inward * dx), atomicAdd(&blob.y, inward * dy);
      atomicAdd(&blob.z, -pull * alpha * (dx * dx + dy * dy)), atomicAdd(&blob.w, pull * fade);
      atomicAdd(&tint.x, weight * seed.x), atomicAdd(&tint.y, weight * seed.y), atomicAdd(&tint.z, weight * seed.z);
      clear *= 1 - alpha;
    }
  }
}

__global__ void layers(const double* colour, const double* alpha, const double* y, const double* g, double* d_colour,
                       double* d_alpha, int depth, int channels, int pixels) {
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < channels * pixels; i += gridDim.x * blockDim.x) {
    double clear = 1, behind = y[i];
    for (int k = 0; k < depth; ++k) {
      const double a = alpha[k * pixels + i % pixels], own = colour[k * channels * pixels + i];
      behind -= clear * a * own, d_colour[k * channels * pixels + i] = g[i] * clear * a;
      atomicAdd(d_alpha + k * pixels + i % pixels, g[i] * (clear * own - behind / (1 - a)));
      clear *= 1 - a;
    }
  }
}

__global__ void paint_over(const float4* layers, const float3* y, const float3* g, float4* d_layers, int depth, int pixels) {
  const int pixel = blockIdx.x * blockDim.x + threadIdx.x;
  if (pixel >= pixels) return;
  const float3 seed = g[pixel];
  float clear = 1, behind = seed.x * y[pixel].x + seed.y * y[pixel].y + seed.z * y[pixel].z;
  for (int at = pixel; at < depth * pixels; at += pixels) {
    const float4 top = layers[at];
    const float own = seed.x * top.x + seed.y * top.y + seed.z * top.z, weight = clear * top.w;
    behind -= weight * own;
    d_layers[at] = {weight * seed.x, weight * seed.y, weight * seed.z, clear * own - behind / (1 - top.w)};
    clear *= 1 - top.w;
  }
}

struct Disc { float x, y, radius, depth, shade; };

__global__ void blend_discs(const float* given, const float* g, float* d_given, int count, int side) {
  const Disc* discs = reinterpret_cast<const Disc*>(given);
  const int pixel = blockIdx.x * blockDim.x + threadIdx.x;
  const float u = (pixel % side + 0.5f) / side, v = (pixel / side + 0.5f) / side;
  auto covering = [=](Disc disc) { return 1 / (1 + __expf(40 * (hypotf(u - disc.x, v - disc.y) - 0.1f * disc.radius))); };
  float clear = 1, weights = 1e-3f, sum = 0;
  for (int k = 0; k < count; ++k) {
    const float cover = covering(discs[k]), weight = cover * __expf(-4 * discs[k].depth);
    clear *= 1 - cover, weights += weight, sum += weight * discs[k].shade;
  }
  const float mean = sum / weights, of_sum = g[pixel] * (1 - clear) / weights, of_cover = g[pixel] * mean * clear;
  for (int k = 0; k < count; ++k) {
    const Disc disc = discs[k];
    const float cover = covering(disc), weight = cover * __expf(-4 * disc.depth), pull = of_sum * (disc.shade - mean) * weight;
    const float edge = 40 * (pull * (1 - cover) + of_cover * cover), along = edge / hypotf(u - disc.x, v - disc.y);
    const float terms[] = {along * (u - disc.x), along * (v - disc.y), 0.1f * edge, -4 * pull, of_sum * weight};
    for (int field = 0; field < 5; field++)
      if (const float total = warp_total(terms[field]); threadIdx.x % 32 == 0) atomicAdd(d_given + 5 * k + field, total);
  }
}

__global__ void blend_points(const float* features, const float* alphas, const int* points, const float* y, const float* g,
                             float* d_features, float* d_alphas, int count, int depth, int pixels) {
  const int pixel = blockIdx.x * blockDim.x + threadIdx.x, channel = blockIdx.y;
  if (pixel >= pixels) return;
  const float seed = g[channel * pixels + pixel];
  float clear = 1, behind = y[channel * pixels + pixel];
  for (int at = pixel; at < depth * pixels && points[at] >= 0; at += pixels) {
    const float alpha = alphas[at], own = features[channel * count + points[at]];
    behind -= own * alpha * clear;
    atomicAdd(d_features + channel * count + points[at], seed * alpha * clear);
    atomicAdd(d_alphas + at, seed * (clear * own - behind / (1 - alpha)));
    clear -= clear * alpha;
  }
}
