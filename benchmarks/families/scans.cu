// Scans and recurrences.
#include <cuda_bf16.h>

// A thread for each channel. The arrays are steps x channels.
__global__ void gated(const float* x, const float* gate, float* y, int steps, int channels) {
  const int c = blockIdx.x * blockDim.x + threadIdx.x;
  if (c >= channels) return;
  float state = 0.f;
  for (int t = 0; t < steps; ++t) {
    const float keep = 1.f / (1.f + expf(-*(gate + c)));
    state = keep * state + (1.f - keep) * x[c];
    y[c] = tanhf(state);
    x += channels, gate += channels, y += channels;
  }
}

// A block for each row, which doubles its reach in shared memory.
__global__ void cumsum_in_shared(const float* x, float* y, int width) {
  __shared__ float tile[256];
  float carry = 0;
  for (int start = 0; start < width; start += 256) {
    const int at = blockIdx.x * width + start + threadIdx.x;
    tile[threadIdx.x] = start + threadIdx.x < width ? x[at] : 0;
    __syncthreads();
    for (int reach = 1; reach < 256; reach *= 2) {
      const float earlier = threadIdx.x >= reach ? tile[threadIdx.x - reach] : 0;
      __syncthreads();
      tile[threadIdx.x] += earlier;
      __syncthreads();
    }
    if (start + threadIdx.x < width) y[at] = carry + tile[threadIdx.x];
    carry += tile[255];
    __syncthreads();
  }
}

// y[t] = a[t] * y[t - 1] + x[t], with a warp for each row.
__global__ void linear_by_warps(const __nv_bfloat16* x, const __nv_bfloat16* a, __nv_bfloat16* y, int width) {
  const unsigned row = blockIdx.x * blockDim.y + threadIdx.y, lane = threadIdx.x;
  float carry = 0;
  for (unsigned at = row * width + lane; at < (row + 1) * width; at += 32) {
    float factor = __bfloat162float(a[at]), sum = __bfloat162float(x[at]);
#pragma unroll
    for (unsigned reach = 1; reach < 32; reach <<= 1) {
      const float their_factor = __shfl_up_sync(~0u, factor, reach), their_sum = __shfl_up_sync(~0u, sum, reach);
      if (lane >= reach) sum = fmaf(factor, their_sum, sum), factor *= their_factor;
    }
    sum += factor * carry;
    y[at] = __float2bfloat16(sum);
    carry = __shfl_sync(~0u, sum, 31);
  }
}

// A filter with two poles, from the last step to the first. A thread has a row, and its own poles.
__global__ void two_poles(const double* x, const double2* poles, double* y, int rows, int steps) {
  const int row = blockIdx.x * blockDim.x + threadIdx.x;
  if (row >= rows) return;
  double last = 0, before = 0;
  int left = steps;
  while (left--) {
    const double now = x[row * steps + left] + poles[row].x * last - poles[row].y * before;
    y[row * steps + left] = now;
    before = last, last = now;
  }
}

// A state-space model whose step depends on the input. A thread has a channel, with N modes.
template <int N>
__global__ void selective(const float* u, const float* step, const float* rate, const float* in, const float* out,
                          float* y, int length, int channels) {
  const int channel = blockIdx.x * blockDim.x + threadIdx.x;
  float modes[N];
  for (float& mode : modes) mode = 0;
  for (int t = 0; t < length; t++) {
    const float dt = log1pf(expf(step[t * channels + channel])), pushed = dt * u[t * channels + channel];
    float sum = 0;
#pragma unroll
    for (int n = 0; n < N; n++) {
      modes[n] = expf(-dt * rate[channel * N + n]) * modes[n] + pushed * in[t * N + n];
      sum += modes[n] * out[t * N + n];
    }
    y[t * channels + channel] = sum;
  }
}

// The products before each element of a row of 512, by a sweep up a tree and a sweep down.
__global__ void products_by_sweeps(const float* x, float* y) {
  __shared__ float tree[512];
  const int t = threadIdx.x, row = blockIdx.x * 512;
  tree[2 * t] = x[row + 2 * t], tree[2 * t + 1] = x[row + 2 * t + 1];
  int reach = 1;
  for (int busy = 256; busy > 0; busy >>= 1, reach *= 2) {
    __syncthreads();
    if (t < busy) tree[reach * (2 * t + 2) - 1] *= tree[reach * (2 * t + 1) - 1];
  }
  if (t == 0) tree[511] = 1;
  for (int busy = 1; busy < 512; busy *= 2) {
    reach >>= 1;
    __syncthreads();
    if (t < busy) {
      const int left = reach * (2 * t + 1) - 1, right = left + reach;
      const float before = tree[left];
      tree[left] = tree[right], tree[right] *= before;
    }
  }
  __syncthreads();
  y[row + 2 * t] = tree[2 * t], y[row + 2 * t + 1] = tree[2 * t + 1];
}
