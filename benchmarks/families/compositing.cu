// Compositing from front to back.

// A thread for each ray, which stops once it is nearly opaque. A ray's samples are consecutive.
__global__ void march(const float* density, const float* colour, const int* starts, float* pixel, int rays) {
  const int ray = threadIdx.x + blockIdx.x * blockDim.x;
  if (ray >= rays) return;
  const float *sigma = density + starts[ray], *rgb = colour + 3 * starts[ray];
  float clear = 1.0f, r = 0, g = 0, b = 0;
  int left = starts[ray + 1] - starts[ray];
  while (left-- > 0) {
    const float alpha = 1.0f - __expf(-sigma[0]), weight = alpha * clear;
    r += weight * rgb[0], g += weight * rgb[1], b += weight * rgb[2];
    clear *= 1.0f - alpha;
    if (clear < 1e-6f) break;
    sigma++, rgb += 3;
  }
  pixel[ray * 3] = r, pixel[ray * 3 + 1] = g, pixel[ray * 3 + 2] = b;
}

// A block for each tile of 16 x 16 pixels. Round blobs come through shared memory in batches.
// A blob is its centre, its sharpness and its opacity.
__global__ void splat(const float4* blobs, const float3* colours, float3* image, int count, int side) {
  __shared__ float4 batch[256];
  __shared__ float3 tints[256];
  const int x = blockIdx.x * 16 + threadIdx.x, y = blockIdx.y * 16 + threadIdx.y, rank = threadIdx.y * 16 + threadIdx.x;
  float3 sum = {0.f, 0.f, 0.f};
  float clear = 1.f;
  bool done = false;
  for (int first = 0; first < count; first += 256) {
    if (__syncthreads_count(done) == 256) break;
    if (first + rank < count) batch[rank] = blobs[first + rank], tints[rank] = colours[first + rank];
    __syncthreads();
    for (int j = 0; !done && j < min(256, count - first); j++) {
      const float dx = batch[j].x - x, dy = batch[j].y - y;
      const float alpha = fminf(0.99f, batch[j].w * __expf(-batch[j].z * (dx * dx + dy * dy)));
      if (alpha < 1e-8f) continue;
      sum.x += tints[j].x * alpha * clear, sum.y += tints[j].y * alpha * clear, sum.z += tints[j].z * alpha * clear;
      clear *= 1.f - alpha;
      done = clear < 1e-7f;
    }
  }
  image[y * side + x] = sum;
}

// A thread for each channel of each pixel. The layers are the first axis, and the sum is in memory.
__global__ void layers(const double* colour, const double* alpha, double* out, int depth, int channels, int pixels) {
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < channels * pixels; i += gridDim.x * blockDim.x) {
    double clear = 1.;
    for (int k = 0; k < depth; ++k) {
      const double a = alpha[k * pixels + i % pixels];
      out[i] += clear * a * colour[k * channels * pixels + i];
      clear = clear * (1 - a);
    }
  }
}

// From back to front, on layers x pixels of colour and opacity.
__global__ void paint_over(const float4* layers, float3* image, int depth, int pixels) {
  const int pixel = blockIdx.x * blockDim.x + threadIdx.x;
  if (pixel >= pixels) return;
  float3 seen = {0, 0, 0};
  for (int layer = depth - 1; layer >= 0; layer--) {
    const float4 top = layers[layer * pixels + pixel];
    seen.x += top.w * (top.x - seen.x);
    seen.y += top.w * (top.y - seen.y);
    seen.z += top.w * (top.z - seen.z);
  }
  image[pixel] = seen;
}

struct Disc { float x, y, radius, depth, shade; };

// Soft discs in any order. The nearer ones weigh more, and what none covers is black.
__global__ void blend_discs(const float* given, float* image, int count, int side) {
  const Disc* discs = reinterpret_cast<const Disc*>(given);
  const int pixel = blockIdx.x * blockDim.x + threadIdx.x;
  const float u = (pixel % side + 0.5f) / side, v = (pixel / side + 0.5f) / side;
  float clear = 1, weights = 1e-3f, sum = 0;
  for (int k = 0; k != count; ++k) {
    const Disc disc = discs[k];
    const float cover = 1 / (1 + __expf(40 * (hypotf(u - disc.x, v - disc.y) - 0.1f * disc.radius)));
    const float weight = cover * __expf(-4 * disc.depth);
    clear *= 1 - cover, weights += weight, sum += weight * disc.shade;
  }
  image[pixel] = (1 - clear) * sum / weights;
}

// Each pixel has a list of the points that cover it, the nearest first, which ends at a negative one.
__global__ void blend_points(const float* features, const float* alphas, const int* points, float* image, int count, int depth, int pixels) {
  const int pixel = blockIdx.x * blockDim.x + threadIdx.x, channel = blockIdx.y;
  if (pixel >= pixels) return;
  float sum = 0, clear = 1;
  for (int k = 0; k < depth && points[k * pixels + pixel] >= 0; ++k) {
    const float alpha = alphas[k * pixels + pixel];
    sum += features[channel * count + points[k * pixels + pixel]] * alpha * clear;
    clear -= clear * alpha;
  }
  image[channel * pixels + pixel] = sum;
}
