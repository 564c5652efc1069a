// The bilinear warp of bilinear_warp.py. It has no pullback: adbridge derives one.
template <class T>
__device__ T pixel(const T* plane, int row, int column, int height, int width) {
  const bool inside = row >= 0 && row < height && column >= 0 && column < width;
  return inside ? plane[row * width + column] : T(0);
}

template <class T>
__global__ void warp(const T* image, const T* coords, T* out,
                     int channels, int height, int width, int points) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= points) return;
  const T top = floor(coords[i]), left = floor(coords[points + i]);
  const T down = coords[i] - top, right = coords[points + i] - left;
  // Clamped, as a float that an int cannot hold has no defined conversion.
  const int row = min(max(top, T(-2)), T(height)), column = min(max(left, T(-2)), T(width));
  for (int c = 0; c < channels; c++) {
    const T* plane = image + c * height * width;
    const T above = (1 - right) * pixel(plane, row, column, height, width) +
                    right * pixel(plane, row, column + 1, height, width);
    const T below = (1 - right) * pixel(plane, row + 1, column, height, width) +
                    right * pixel(plane, row + 1, column + 1, height, width);
    out[c * points + i] = (1 - down) * above + down * below;
  }
}
