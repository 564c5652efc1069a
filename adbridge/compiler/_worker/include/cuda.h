// CUDA's device language as plain C++, for the parser, for the CPU and for Enzyme.
// The functions named adbridge_* have no body: later stages replace their calls.
#define __CUDACC__ 1
#define __NVCC__ 1
#define __CUDA_ARCH__ 700
#define __CUDA_ARCH_LIST__ 700
#define __CUDACC_VER_MAJOR__ 12
#define __CUDACC_VER_MINOR__ 9
#define __CUDACC_VER_BUILD__ 86
#define __CUDA_API_VER_MAJOR__ 12
#define __CUDA_API_VER_MINOR__ 9
#define __CUDART_API_VERSION 12090
#define CUDA_VERSION 12090
#define CUDART_VERSION 12090
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
// Threads of a block do share arrays, and the stages add what is known about aliasing.
#define __restrict__
#define __restrict
#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")
#define NULL nullptr
#define assert(...) ((void)0)

#ifdef ADBRIDGE_PARSING
#define __global__ __attribute__((annotate("global")))
#define __device__ __attribute__((annotate("device")))
#define __constant__ __attribute__((annotate("constant"))) const
#define __shared__ thread_local
#define ADBRIDGE_ALIGNED(bytes) alignas(bytes)
#else
#define __global__
#define __device__
#define __constant__ const
// Each use of a thread_local goes through an instruction, which can be pointed at the block's
// memory. `used` stops the optimiser from reasoning as if one thread were alone with it.
#define __shared__ __attribute__((used, require_constant_initialization)) thread_local
#define ADBRIDGE_ALIGNED(bytes)  // host arrays promise no more than their elements' alignment
#endif

#ifdef ADBRIDGE_PRINTS
extern "C" int printf(const char*, ...);
#else
#define printf(...) ((void)0)
#endif

typedef unsigned long size_t;
typedef long ptrdiff_t;
typedef _Float16 __half, half;

#define ADBRIDGE_VECTORS(name, T) \
  struct ADBRIDGE_ALIGNED(2 * sizeof(T)) name##2 { T x, y; }; \
  struct name##3 { T x, y, z; }; \
  struct ADBRIDGE_ALIGNED(sizeof(T) > 4 ? 16 : 4 * sizeof(T)) name##4 { T x, y, z, w; }; \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; } \
  inline name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; } \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
ADBRIDGE_VECTORS(float, float)
ADBRIDGE_VECTORS(double, double)
ADBRIDGE_VECTORS(char, signed char)
ADBRIDGE_VECTORS(uchar, unsigned char)
ADBRIDGE_VECTORS(short, short)
ADBRIDGE_VECTORS(ushort, unsigned short)
ADBRIDGE_VECTORS(int, int)
ADBRIDGE_VECTORS(uint, unsigned)
ADBRIDGE_VECTORS(long, long)
struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  constexpr dim3(uint3 v) : x(v.x), y(v.y), z(v.z) {}
};

extern "C" {
__attribute__((const, nothrow)) unsigned adbridge_id(int which);
// Enzyme mirrors OpenMP's barrier in the reverse pass. `working` is 0 for a thread that has ended.
__attribute__((nothrow)) void __kmpc_barrier(void*, int working);
}
#define threadIdx (uint3{adbridge_id(0), adbridge_id(1), adbridge_id(2)})
#define blockIdx (uint3{adbridge_id(3), adbridge_id(4), adbridge_id(5)})
#define blockDim (dim3(adbridge_id(6), adbridge_id(7), adbridge_id(8)))
#define gridDim (dim3(adbridge_id(9), adbridge_id(10), adbridge_id(11)))
constexpr int warpSize = 32;
inline void __syncthreads() { __kmpc_barrier(nullptr, 1); }
inline void __threadfence_block() {}

// These parse, so that a kernel that has them can still run on a GPU. They link nowhere else.
extern "C" __attribute__((nothrow)) int adbridge_gpu_only(const char* name);
#define ADBRIDGE_GPU_ONLY(name) \
  template <class... A> int name(A...) { return adbridge_gpu_only(#name); }
#define ADBRIDGE_SHUFFLE(name) \
  template <class T, class... A> T name(unsigned, T value, A...) { \
    return adbridge_gpu_only(#name), value; \
  }
ADBRIDGE_SHUFFLE(__shfl_sync) ADBRIDGE_SHUFFLE(__shfl_up_sync) ADBRIDGE_SHUFFLE(__shfl_down_sync)
ADBRIDGE_SHUFFLE(__shfl_xor_sync) ADBRIDGE_SHUFFLE(__reduce_add_sync)
ADBRIDGE_GPU_ONLY(__syncwarp) ADBRIDGE_GPU_ONLY(__ballot_sync) ADBRIDGE_GPU_ONLY(__activemask)
ADBRIDGE_GPU_ONLY(__any_sync) ADBRIDGE_GPU_ONLY(__all_sync) ADBRIDGE_GPU_ONLY(__match_any_sync)
ADBRIDGE_GPU_ONLY(__syncthreads_count) ADBRIDGE_GPU_ONLY(__syncthreads_and)
ADBRIDGE_GPU_ONLY(__syncthreads_or) ADBRIDGE_GPU_ONLY(__threadfence) ADBRIDGE_GPU_ONLY(__trap)

namespace adbridge {
template <class T> struct Same { using type = T; };
template <class T> struct Real { using type = double; };
template <> struct Real<float> { using type = float; };
template <> struct Real<__half> { using type = float; };
template <class A, class B = A> using real = typename Real<decltype(A() + B())>::type;
}  // namespace adbridge

// An operation that C++ has no name for. intrinsics/table.py has its value and its derivative.
#define ADBRIDGE_PRIMITIVE(name, ...) \
  namespace adbridge { \
  namespace f32 { using T = float; extern "C" T adbridge_##name##_f32(__VA_ARGS__); } \
  namespace f64 { using T = double; extern "C" T adbridge_##name##_f64(__VA_ARGS__); } \
  template <class T, class... A> T name(T x, A... rest) { \
    if constexpr (sizeof(T) == 4) return f32::adbridge_##name##_f32(x, rest...); \
    else return f64::adbridge_##name##_f64(x, rest...); \
  } \
  }
ADBRIDGE_PRIMITIVE(rsqrt, T) ADBRIDGE_PRIMITIVE(mul_rn, T, T) ADBRIDGE_PRIMITIVE(add_rn, T, T)

#define ADBRIDGE_MATH_1(name) \
  inline float name##f(float x) { return __builtin_##name##f(x); } \
  template <class T, class R = adbridge::real<T>> R name(T x) { \
    if constexpr (sizeof(R) == 4) return __builtin_##name##f(x); else return __builtin_##name(x); \
  }
#define ADBRIDGE_MATH_2(name) \
  inline float name##f(float x, float y) { return __builtin_##name##f(x, y); } \
  template <class A, class B, class R = adbridge::real<A, B>> R name(A x, B y) { \
    if constexpr (sizeof(R) == 4) return __builtin_##name##f(x, y); \
    else return __builtin_##name(x, y); \
  }
#define ADBRIDGE_FORMULA(name, formula) \
  template <class T, class R = adbridge::real<T>> R name(T given) { R x = given; return formula; } \
  inline float name##f(float x) { return name(x); }
ADBRIDGE_MATH_1(fabs) ADBRIDGE_MATH_1(floor) ADBRIDGE_MATH_1(ceil) ADBRIDGE_MATH_1(trunc)
ADBRIDGE_MATH_1(round) ADBRIDGE_MATH_1(rint) ADBRIDGE_MATH_1(nearbyint) ADBRIDGE_MATH_1(sqrt)
ADBRIDGE_MATH_1(cbrt) ADBRIDGE_MATH_1(exp) ADBRIDGE_MATH_1(exp2) ADBRIDGE_MATH_1(expm1)
ADBRIDGE_MATH_1(log) ADBRIDGE_MATH_1(log2) ADBRIDGE_MATH_1(log10) ADBRIDGE_MATH_1(log1p)
ADBRIDGE_MATH_1(sin) ADBRIDGE_MATH_1(cos) ADBRIDGE_MATH_1(tan) ADBRIDGE_MATH_1(asin)
ADBRIDGE_MATH_1(acos) ADBRIDGE_MATH_1(atan) ADBRIDGE_MATH_1(sinh) ADBRIDGE_MATH_1(cosh)
ADBRIDGE_MATH_1(tanh) ADBRIDGE_MATH_1(asinh) ADBRIDGE_MATH_1(acosh) ADBRIDGE_MATH_1(atanh)
ADBRIDGE_MATH_1(erf) ADBRIDGE_MATH_1(erfc) ADBRIDGE_MATH_1(lgamma) ADBRIDGE_MATH_1(tgamma)
ADBRIDGE_MATH_2(pow) ADBRIDGE_MATH_2(atan2) ADBRIDGE_MATH_2(hypot) ADBRIDGE_MATH_2(fmod)
ADBRIDGE_MATH_2(fmin) ADBRIDGE_MATH_2(fmax) ADBRIDGE_MATH_2(copysign)
ADBRIDGE_FORMULA(rsqrt, adbridge::rsqrt(x))
ADBRIDGE_FORMULA(rcbrt, 1 / cbrt(x))
ADBRIDGE_FORMULA(exp10, pow(R(10), x))
ADBRIDGE_FORMULA(sinpi, R(sin(3.141592653589793 * x)))
ADBRIDGE_FORMULA(cospi, R(cos(3.141592653589793 * x)))
ADBRIDGE_FORMULA(normcdf, erfc(x * R(-0.7071067811865476)) / 2)
template <class T> void sincos(T x, T* sine, T* cosine) { *sine = sin(x), *cosine = cos(x); }
template <class A, class B, class C, class R = adbridge::real<decltype(A() + B()), C>>
R fma(A a, B b, C c) {
  if constexpr (sizeof(R) == 4) return __builtin_fmaf(a, b, c); else return __builtin_fma(a, b, c);
}
template <class T> auto abs(T x) -> decltype(+x) {
  if constexpr (T(0.5) == 0) return x < 0 ? -x : x; else return fabs(x);
}
template <class A, class B, class R = decltype(true ? A() : B())> R min(A a, B b) {
  if constexpr (R(0.5) == 0) return R(a) < R(b) ? a : b; else return fmin(a, b);
}
template <class A, class B, class R = decltype(true ? A() : B())> R max(A a, B b) {
  if constexpr (R(0.5) == 0) return R(a) < R(b) ? b : a; else return fmax(a, b);
}
template <class T> bool isfinite(T x) { return __builtin_isfinite(x); }
template <class T> bool isinf(T x) { return __builtin_isinf(x); }
template <class T> bool isnan(T x) { return __builtin_isnan(x); }
template <class T> bool signbit(T x) { return __builtin_signbit(x); }
extern "C" void *memcpy(void*, const void*, size_t), *memmove(void*, const void*, size_t);
extern "C" void* memset(void*, int, size_t);
template <class T> T __ldg(const T* address) { return *address; }

// The fast intrinsics are the exact operations here. An `_rn` operation is never fused.
#define __expf expf
#define __exp10f exp10f
#define __logf logf
#define __log2f log2f
#define __log10f log10f
#define __sinf sinf
#define __cosf cosf
#define __tanf tanf
#define __powf powf
#define __fsqrt_rn sqrtf
#define __frsqrt_rn rsqrtf
#define __fmaf_rn fmaf
#define __sincosf sincosf
#define __fdividef fdividef
#define __fdiv_rn fdividef
inline void sincosf(float x, float* sine, float* cosine) { sincos(x, sine, cosine); }
inline float fmaf(float a, float b, float c) { return fma(a, b, c); }
inline float fdividef(float a, float b) { return a / b; }
inline float __fadd_rn(float a, float b) { return adbridge::add_rn(a, b); }
inline float __fsub_rn(float a, float b) { return adbridge::add_rn(a, -b); }
inline float __fmul_rn(float a, float b) { return adbridge::mul_rn(a, b); }
inline float __frcp_rn(float x) { return 1 / x; }
inline double __dadd_rn(double a, double b) { return adbridge::add_rn(a, b); }
inline double __dsub_rn(double a, double b) { return adbridge::add_rn(a, -b); }
inline double __dmul_rn(double a, double b) { return adbridge::mul_rn(a, b); }
inline double __ddiv_rn(double a, double b) { return a / b; }
inline double __drcp_rn(double x) { return 1 / x; }
inline double __dsqrt_rn(double x) { return sqrt(x); }
inline double __fma_rn(double a, double b, double c) { return fma(a, b, c); }
inline float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }
inline float norm3df(float a, float b, float c) { return sqrtf(a * a + b * b + c * c); }
inline float __half2float(__half x) { return x; }
inline __half __float2half(float x) { return x; }
inline __half __float2half_rn(float x) { return x; }
inline float __int2float_rn(int x) { return x; }
inline float __uint2float_rn(unsigned x) { return x; }
inline double __int2double_rn(int x) { return x; }
inline float __double2float_rn(double x) { return x; }
// Like every conversion to an integer, these saturate, and give 0 for NaN.
#define ADBRIDGE_ROUNDINGS(From, name, To) \
  inline To __##From##2##name##_rd(From x) { return floor(x); } \
  inline To __##From##2##name##_ru(From x) { return ceil(x); } \
  inline To __##From##2##name##_rn(From x) { return rint(x); } \
  inline To __##From##2##name##_rz(From x) { return x; }
ADBRIDGE_ROUNDINGS(float, int, int) ADBRIDGE_ROUNDINGS(float, uint, unsigned)
ADBRIDGE_ROUNDINGS(float, ll, long long) ADBRIDGE_ROUNDINGS(float, ull, unsigned long long)
ADBRIDGE_ROUNDINGS(double, int, int) ADBRIDGE_ROUNDINGS(double, uint, unsigned)
ADBRIDGE_ROUNDINGS(double, ll, long long) ADBRIDGE_ROUNDINGS(double, ull, unsigned long long)
inline long lrint(double x) { return rint(x); }
inline long lrintf(float x) { return rintf(x); }
inline long lround(double x) { return round(x); }
inline long lroundf(float x) { return roundf(x); }
inline int __mul24(int a, int b) { return a * b; }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }
inline double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }

#define ADBRIDGE_ATOMIC(name, builtin) \
  template <class T> T name(T* address, typename adbridge::Same<T>::type value) { \
    return builtin(address, value, __ATOMIC_RELAXED); \
  }
ADBRIDGE_ATOMIC(atomicAdd, __atomic_fetch_add) ADBRIDGE_ATOMIC(atomicSub, __atomic_fetch_sub)
ADBRIDGE_ATOMIC(atomicMin, __atomic_fetch_min) ADBRIDGE_ATOMIC(atomicMax, __atomic_fetch_max)
ADBRIDGE_ATOMIC(atomicAnd, __atomic_fetch_and) ADBRIDGE_ATOMIC(atomicOr, __atomic_fetch_or)
ADBRIDGE_ATOMIC(atomicXor, __atomic_fetch_xor) ADBRIDGE_ATOMIC(atomicExch, __atomic_exchange_n)
template <class T, class V = T> T atomicCAS(T* address, typename adbridge::Same<T>::type old, V value) {
  __atomic_compare_exchange_n(address, &old, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
  return old;
}
