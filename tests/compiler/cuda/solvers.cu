// Solvers that keep their time loop in the kernel.
#include <cooperative_groups.h>
namespace cg = cooperative_groups;

// Two buffers take turns. The threads beyond the end return at once.
__global__ void heat(double* u, const double* rate, double* spare, int n, int steps) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= n) return;
  cg::grid_group grid = cg::this_grid();
  double *now = u, *next = spare;
  for (int step = 0; step < steps; step++) {
    const double left = i ? now[i - 1] : 0, right = i + 1 < n ? now[i + 1] : 0;
    next[i] = now[i] + rate[i] * tanh(left - 2 * now[i] + right);
    grid.sync();
    double* old = now;
    now = next, next = old;
  }
}

// It keeps every step, and strides over a row that is longer than the grid.
__global__ void mirror(const float* x, float* rows, int n, int steps) {
  auto grid = cg::this_grid();
  for (int i = grid.thread_rank(); i < n; i += grid.size()) rows[i] = x[i];
  for (int step = 1; step < steps; step++) {
    cg::sync(grid);
    const float* before = rows + (step - 1) * n;
    for (int i = grid.thread_rank(); i < n; i += grid.size())
      rows[step * n + i] = sinf(before[n - 1 - i]) * before[0] + x[i];
  }
}

// Power iteration, until the norm settles. Every thread reads the sums that all have made.
__global__ void power(const double* a, double* v, double* w, double* norms, int n, int most) {
  const auto grid = cg::this_grid();
  const int i = grid.thread_rank();
  if (i < n) v[i] = 1;
  grid.sync();
  for (int k = 0; k < most; k++) {
    if (i < n) {
      double sum = 0;
      for (int j = 0; j < n; j++) sum += a[i * n + j] * v[j];
      w[i] = sum, atomicAdd(norms + k, sum * sum);
    }
    grid.sync();
    if (i < n) v[i] = w[i] * rsqrt(norms[k]);
    if (k && fabs(norms[k] - norms[k - 1]) < 1e-3 * norms[k]) break;
    grid.sync();
  }
}

// Shared memory outlasts the grid's barriers, and each block has its own number of others between.
__global__ void tiles(const double* x, double* y, double* totals) {
  __shared__ double own[32], tree[32];
  const int t = threadIdx.x, b = blockIdx.x;
  own[t] = x[32 * b + t];
  for (int round = 0; round < 2; round++) {
    for (int k = 0; k < b; k++) {
      __syncthreads();
      const double next = own[(t + 1) % 32];
      __syncthreads();
      own[t] = sin(next);
    }
    tree[t] = own[t] * own[t];
    __syncthreads();
    for (int by = 16; by; by /= 2) {
      if (t < by) tree[t] += tree[t + by];
      __syncthreads();
    }
    if (!t) totals[round * gridDim.x + b] = tree[0];
    cg::this_grid().sync();
    own[t] *= cos(totals[round * gridDim.x + (b + 1) % gridDim.x]);
  }
  y[32 * b + t] = own[t];
}
