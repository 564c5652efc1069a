// What nvcc gives the host code of a .cu file, with no #include.
#include "cuda_host.h"

#define __CUDACC__ 1
#define __NVCC__ 1
#define __CUDACC_VER_MAJOR__ 12
#define __CUDACC_VER_MINOR__ 9
#undef C10_HOST_DEVICE
#undef C10_DEVICE
#define C10_HOST_DEVICE __host__ __device__
#define C10_DEVICE __device__
#define C10_LAUNCH_BOUNDS_0
#define C10_LAUNCH_BOUNDS_1(...)
#define C10_LAUNCH_BOUNDS_2(...)

// Templates, so that a source's own functions of these names take precedence.
#define ADBRIDGE_EXTREMES(A, B) \
  template <class = void> auto min(A a, B b) { using R = decltype(a + b); return R(b) < R(a) ? R(b) : R(a); } \
  template <class = void> auto max(A a, B b) { using R = decltype(a + b); return R(b) > R(a) ? R(b) : R(a); }
#define ADBRIDGE_BOTH(A, B) ADBRIDGE_EXTREMES(A, A) ADBRIDGE_EXTREMES(A, B) ADBRIDGE_EXTREMES(B, A) ADBRIDGE_EXTREMES(B, B)
ADBRIDGE_BOTH(int, unsigned) ADBRIDGE_BOTH(long, unsigned long)
ADBRIDGE_BOTH(long long, unsigned long long) ADBRIDGE_BOTH(float, double)
template <class = void> float rsqrtf(float x) { return 1 / std::sqrt(x); }
template <class T> auto rsqrt(T x) { return 1 / std::sqrt(x); }
using std::abs, std::isfinite, std::isinf, std::isnan, std::signbit;
using std::ceil, std::cos, std::exp, std::fabs, std::floor, std::log, std::log2, std::pow, std::round, std::sin, std::sqrt;
