__global__ void k(const float* x, float* y) {
  float first[2] = {x[0], x[1]}, second[2], *now = first, *next = second;
  for (int t = 0; t <= threadIdx.x; t++) {
    next[t % 2] = now[0] * now[1], next[1 - t % 2] = now[t % 2];
    float* was = now;
    now = next, next = was;
  }
  y[threadIdx.x] = now[0];
}
