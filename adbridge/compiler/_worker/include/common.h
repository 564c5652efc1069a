// The small part of the C++ standard library that kernels use. No compiler here has the real one.
typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long int64_t;
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef unsigned uint32_t;
typedef unsigned long uint64_t;
typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned uint;

#define M_E 2.718281828459045
#define M_LN2 0.6931471805599453
#define M_PI 3.141592653589793
#define M_PI_2 1.5707963267948966
#define M_1_PI 0.3183098861837907
#define M_2_SQRTPI 1.1283791670955126
#define M_SQRT2 1.4142135623730951
#define M_SQRT1_2 0.7071067811865476
#define CUDART_PI M_PI
#define CUDART_PI_F 3.14159265f
#define CUDART_INF_F INFINITY
#define FLT_MAX 3.40282347e+38f
#define FLT_MIN 1.17549435e-38f
#define FLT_EPSILON 1.19209290e-7f
#define DBL_MAX 1.7976931348623157e+308
#define DBL_MIN 2.2250738585072014e-308
#define DBL_EPSILON 2.2204460492503131e-16
#define INT_MAX 2147483647
#define INT_MIN (-INT_MAX - 1)
#define UINT_MAX 4294967295u

namespace std {
using ::int8_t, ::int16_t, ::int32_t, ::int64_t, ::uint8_t, ::uint16_t, ::uint32_t, ::uint64_t;
using ::size_t, ::ptrdiff_t, ::min, ::max, ::abs, ::fabs, ::fmin, ::fmax, ::fmod, ::fma, ::copysign;
using ::floor, ::ceil, ::trunc, ::round, ::rint, ::sqrt, ::cbrt, ::hypot, ::pow, ::exp, ::exp2;
using ::expm1, ::log, ::log2, ::log10, ::log1p, ::sin, ::cos, ::tan, ::asin, ::acos, ::atan;
using ::atan2, ::sinh, ::cosh, ::tanh, ::asinh, ::acosh, ::atanh, ::erf, ::erfc;
using ::isfinite, ::isinf, ::isnan;

template <class T> __device__ T clamp(T x, T low, T high) {
  return x < low ? low : high < x ? high : x;
}
template <class T> __device__ void swap(T& a, T& b) { T was = a; a = b; b = was; }
template <class A, class B> struct is_same { static constexpr bool value = false; };
template <class A> struct is_same<A, A> { static constexpr bool value = true; };
template <class A, class B> constexpr bool is_same_v = is_same<A, B>::value;
template <bool, class A, class B> struct conditional { using type = A; };
template <class A, class B> struct conditional<false, A, B> { using type = B; };
template <bool If, class A, class B> using conditional_t = typename conditional<If, A, B>::type;

template <class T> struct numeric_limits;
#define ADBRIDGE_LIMITS(T, LOWEST, MIN, MAX, EPSILON, INF) \
  template <> struct numeric_limits<T> { \
    __device__ static constexpr T lowest() { return LOWEST; } \
    __device__ static constexpr T min() { return MIN; } \
    __device__ static constexpr T max() { return MAX; } \
    __device__ static constexpr T epsilon() { return EPSILON; } \
    __device__ static T infinity() { return INF; } \
  };
ADBRIDGE_LIMITS(float, -FLT_MAX, FLT_MIN, FLT_MAX, FLT_EPSILON, INFINITY)
ADBRIDGE_LIMITS(double, -DBL_MAX, DBL_MIN, DBL_MAX, DBL_EPSILON, INFINITY)
ADBRIDGE_LIMITS(int, INT_MIN, INT_MIN, INT_MAX, 0, 0)
}  // namespace std

namespace adbridge {
// Room for a kernel's argument, filled field by field, so that it needs no default constructor.
template <class T> union Argument {
  T value;
  __device__ Argument() {}
  __device__ ~Argument() {}
};
template <int N, class First, class... Rest> struct Nth : Nth<N - 1, Rest...> {};
template <class First, class... Rest> struct Nth<0, First, Rest...> { using type = First; };
template <int N, class F> struct Parameter;
template <int N, class... A> struct Parameter<N, void(A...)> : Nth<N, A...> {};
template <class T, class V> __device__ void set(const T& field, V value) {
  const_cast<T&>(field) = (T)value;
}
}  // namespace adbridge
