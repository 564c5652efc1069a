// Kernels that do little but follow indices, so that no launch can prove them safe.

// Rows of a table, a block for each.
__global__ void gather(const float* table, const int* rows, float* y, int width) {
  for (int j = threadIdx.x; j < width; j += blockDim.x)
    y[blockIdx.x * width + j] = table[rows[blockIdx.x] * width + j];
}

// The other way, with plain stores. `rows` is a permutation.
__global__ void scatter(const float* x, const int* rows, float* y, int width) {
  for (int j = threadIdx.x; j < width; j += blockDim.x)
    y[rows[blockIdx.x] * width + j] = x[blockIdx.x * width + j];
}

// A CSR matrix times a vector, a thread for each row.
__global__ void csr(const float* values, const int* columns, const int* starts, const float* x, float* y,
                    int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= n) return;
  float sum = 0;
  for (int k = starts[i]; k < starts[i + 1]; k++) sum += values[k] * x[columns[k]];
  y[i] = sum;
}
