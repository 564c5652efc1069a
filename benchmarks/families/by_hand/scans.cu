#include <cuda_bf16.h>

#include "sums.cuh"

__global__ void gated(const float* x, const float* gate, const float* g, float* d_x, float* d_gate, float* tape,
                      int steps, int channels) {
  const int c = blockIdx.x * blockDim.x + threadIdx.x;
  if (c >= channels) return;
  float state = 0, pull = 0;
  for (int at = c; at < steps * channels; at += channels) {
    const float keep = 1 / (1 + expf(-gate[at]));
    tape[at] = state, state = keep * state + (1 - keep) * x[at];
  }
  for (int at = (steps - 1) * channels + c; at >= 0; at -= channels) {
    const float keep = 1 / (1 + expf(-gate[at])), result = tanhf(state);
    pull += g[at] * (1 - result * result), state = tape[at];
    d_x[at] = pull * (1 - keep), d_gate[at] = pull * (state - x[at]) * keep * (1 - keep);
    pull *= keep;
  }
}

// The same sum, from the end.
__global__ void cumsum_in_shared(const float* g, float* d_x, int width) {
  __shared__ float tile[256];
  float carry = 0;
  for (int start = 0; start < width; start += 256) {
    const int at = (blockIdx.x + 1) * width - 1 - start - threadIdx.x;
    tile[threadIdx.x] = start + threadIdx.x < width ? g[at] : 0;
    __syncthreads();
    for (int reach = 1; reach < 256; reach *= 2) {
      const float earlier = threadIdx.x >= reach ? tile[threadIdx.x - reach] : 0;
      __syncthreads();
      tile[threadIdx.x] += earlier;
      __syncthreads();
    }
    if (start + threadIdx.x < width) d_x[at] = carry + tile[threadIdx.x];
    carry += tile[255];
    __syncthreads();
  }
}

// The same scan from the end, with the factors moved by one. The result has the states.
__global__ void linear_by_warps(const __nv_bfloat16* a, const __nv_bfloat16* y, const __nv_bfloat16* g,
                                __nv_bfloat16* d_x, __nv_bfloat16* d_a, int width) {
  const int start = (blockIdx.x * blockDim.y + threadIdx.y) * width, lane = threadIdx.x;
  float carry = 0;
  for (int at = start + width - 1 - lane; at >= start; at -= 32) {
    float factor = at + 1 < start + width ? (float)a[at + 1] : 0, sum = g[at];
#pragma unroll
    for (int reach = 1; reach < 32; reach <<= 1) {
      const float their_factor = __shfl_up_sync(~0u, factor, reach), their_sum = __shfl_up_sync(~0u, sum, reach);
      if (lane >= reach) sum = fmaf(factor, their_sum, sum), factor *= their_factor;
    }
    sum += factor * carry;
    d_x[at] = sum, d_a[at] = at > start ? sum * (float)y[at - 1] : 0;
    carry = __shfl_sync(~0u, sum, 31);
  }
}

// A thread has a row of the state, and a column of its cotangent. Each step's row is taped.
__global__ void recurrence(const float* query, const float* key, const float* value, const float* decay, const float* g,
                           float* d_query, float* d_key, float* d_value, float* d_decay, float* tape, int steps) {
  constexpr int HEAD = 64;
  __shared__ float v[HEAD], s[HEAD], r[HEAD], k[HEAD], w[HEAD];
  const int i = threadIdx.x;
  float row[HEAD] = {}, column[HEAD] = {};
  for (int t = 0; t < steps; t++) {
    const int at = (t * gridDim.x + blockIdx.x) * HEAD + i;
    __syncthreads();
    v[i] = value[at], s[i] = g[at];
    __syncthreads();
    const float keep = __expf(-decay[at]), own = key[at];
    float sum = 0;
#pragma unroll
    for (int j = 0; j < HEAD; j++) {
      tape[(size_t)(at - i + j) * HEAD + i] = row[j];
      row[j] = row[j] * keep + own * v[j], sum += row[j] * s[j];
    }
    d_query[at] = sum;
  }
  for (float& pull : row) pull = 0;
  for (int t = steps - 1; t >= 0; t--) {
    const int at = (t * gridDim.x + blockIdx.x) * HEAD + i;
    __syncthreads();
    v[i] = value[at], s[i] = g[at], r[i] = query[at], k[i] = key[at], w[i] = __expf(-decay[at]);
    __syncthreads();
    float of_key = 0, of_keep = 0, of_value = 0;
#pragma unroll
    for (int j = 0; j < HEAD; j++) {
      row[j] += r[i] * s[j], column[j] += r[j] * s[i];
      of_key += row[j] * v[j], of_keep += row[j] * tape[(size_t)(at - i + j) * HEAD + i], of_value += column[j] * k[j];
      row[j] *= w[i], column[j] *= w[j];
    }
    d_key[at] = of_key, d_decay[at] = -of_keep * w[i], d_value[at] = of_value;
  }
}

__global__ void two_poles(const double2* poles, const double* y, const double* g, double* d_x, double2* d_poles,
                          int rows, int steps) {
  const int row = blockIdx.x * blockDim.x + threadIdx.x;
  if (row >= rows) return;
  const double2 own = poles[row];
  double2 total = {0, 0};
  double last = 0, before = 0;
  for (int at = row * steps; at < (row + 1) * steps; at++) {
    total.x += last * y[at], total.y -= before * y[at];
    const double now = g[at] + own.x * last - own.y * before;
    d_x[at] = now, before = last, last = now;
  }
  d_poles[row] = total;
}

__global__ void selective(const float* u, const float* step, const float* rate, const float* in, const float* out,
                          const float* g, float* d_u, float* d_step, float* d_rate, float* d_in, float* d_out,
                          float* tape, int length, int channels) {
  constexpr int N = 16;
  const int channel = blockIdx.x * blockDim.x + threadIdx.x;
  float modes[N] = {}, pulls[N] = {}, of_rate[N] = {};
  for (int t = 0; t < length; t++) {
    const float dt = log1pf(expf(step[t * channels + channel])), pushed = dt * u[t * channels + channel];
#pragma unroll
    for (int n = 0; n < N; n++) {
      tape[(t * N + n) * channels + channel] = modes[n];
      modes[n] = expf(-dt * rate[channel * N + n]) * modes[n] + pushed * in[t * N + n];
    }
  }
  for (int t = length - 1; t >= 0; t--) {
    const int at = t * channels + channel;
    const float dt = log1pf(expf(step[at])), pushed = dt * u[at], seed = g[at];
    float of_dt = 0, of_pushed = 0;
#pragma unroll
    for (int n = 0; n < N; n++) {
      const float keep = expf(-dt * rate[channel * N + n]), kept = keep * tape[(t * N + n) * channels + channel];
      const float pull = pulls[n] + seed * out[t * N + n];
      const float of_out = warp_total(seed * (kept + pushed * in[t * N + n])), of_in = warp_total(pull * pushed);
      if (threadIdx.x % 32 == 0) atomicAdd(d_out + t * N + n, of_out), atomicAdd(d_in + t * N + n, of_in);
      of_dt -= pull * kept * rate[channel * N + n], of_rate[n] -= pull * kept * dt, of_pushed += pull * in[t * N + n];
      pulls[n] = pull * keep;
    }
    d_u[at] = of_pushed * dt, d_step[at] = (of_dt + of_pushed * u[at]) / (1 + expf(-step[at]));
  }
#pragma unroll
  for (int n = 0; n < N; n++) d_rate[channel * N + n] = of_rate[n];
}

// A linear scan from the end, which doubles its reach. It divides by nothing, so x may have zeros.
__global__ void products_by_sweeps(const float* x, const float* y, const float* g, float* d_x) {
  __shared__ float factors[512], sums[512];
  const int t = threadIdx.x, at = blockIdx.x * 512 + t;
  float factor = t < 511 ? x[at + 1] : 0, sum = t < 511 ? g[at + 1] : 0;
  for (int reach = 1; reach < 512; reach *= 2) {
    factors[t] = factor, sums[t] = sum;
    __syncthreads();
    if (t + reach < 512) sum += factor * sums[t + reach], factor *= factors[t + reach];
    __syncthreads();
  }
  d_x[at] = y[at] * sum;
}
