#pragma once

template <int WIDTH = 32, class T> __device__ T warp_total(T value) {
  for (int step = WIDTH / 2; step; step /= 2) value += __shfl_xor_sync(~0u, value, step);
  return value;
}

// For a block of whole warps, along x. Each thread gets it.
__device__ inline float block_total(float value) {
  __shared__ float sums[32];
  value = warp_total(value);
  __syncthreads();
  if (threadIdx.x % 32 == 0) sums[threadIdx.x / 32] = value;
  __syncthreads();
  value = 0;
  for (int warp = 0; warp < blockDim.x / 32; warp++) value += sums[warp];
  return value;
}
