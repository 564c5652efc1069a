__global__ void k(const float* x, float* y) {
  float a = x[threadIdx.x];
  while (a < 100) a = a * a + 1;
  y[threadIdx.x] = a;
}
