// One step of the acoustic wave equation, for several shots at once. It has no backward.
// The fields are (shots, height, width). Each shot has one source, in row `depth`.
__global__ void wave_step(const float* now, const float* before, const float* speed,
                          const float* damping, const float* pulse, const int* sources,
                          float* next, int height, int width, int depth) {
  const int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
  if (x >= width || y >= height) return;
  const int cell = y * width + x, at = blockIdx.z * height * width + cell;
  float laplacian = -4 * now[at];
  if (x > 0) laplacian += now[at - 1];
  if (x + 1 < width) laplacian += now[at + 1];
  if (y > 0) laplacian += now[at - width];
  if (y + 1 < height) laplacian += now[at + width];
  if (y == depth && x == sources[blockIdx.z]) laplacian += pulse[0];
  const float c = speed[cell], d = damping[cell];  // c is in cells for each step
  next[at] = (2 * now[at] - (1 - d) * before[at] + c * c * laplacian) / (1 + d);
}
