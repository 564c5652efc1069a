// For every compiler: what C's headers would declare, and what the entry point needs.
typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long int64_t, intptr_t, ssize_t;
typedef unsigned char uint8_t, uchar;
typedef unsigned short uint16_t, ushort;
typedef unsigned uint32_t, uint;
typedef unsigned long uint64_t, uintptr_t, ulong;

#undef assert
// NDEBUG is defined after this header, if at all. While it is not, it pastes to the name below.
#define ADBRIDGE_WITHOUT_NDEBUG , ADBRIDGE_ASSERT
#define ADBRIDGE_IGNORE(...) ((void)0)
#define ADBRIDGE_SECOND(first, second, ...) second
#define ADBRIDGE_CHOOSE(...) ADBRIDGE_SECOND(__VA_ARGS__)
#define ADBRIDGE_PASTE(a, b) a##b
#define ADBRIDGE_UNLESS(name) ADBRIDGE_CHOOSE(ADBRIDGE_PASTE(ADBRIDGE_WITHOUT_, name), ADBRIDGE_IGNORE, )
#define assert(...) ADBRIDGE_UNLESS(NDEBUG)(#__VA_ARGS__, __VA_ARGS__)
#define HUGE_VALF INFINITY
#define HUGE_VAL double(INFINITY)
#define M_E 2.718281828459045
#define M_LOG2E 1.4426950408889634
#define M_LOG10E 0.4342944819032518
#define M_LN2 0.6931471805599453
#define M_LN10 2.302585092994046
#define M_PI 3.141592653589793
#define M_PI_2 1.5707963267948966
#define M_PI_4 0.7853981633974483
#define M_1_PI 0.3183098861837907
#define M_2_PI 0.6366197723675814
#define M_2_SQRTPI 1.1283791670955126
#define M_SQRT2 1.4142135623730951
#define M_SQRT1_2 0.7071067811865476
#define CUDART_PI M_PI
#define CUDART_PI_F 3.14159265f
#define CUDART_PIO2_F 1.57079633f
#define CUDART_LN2_F 0.693147181f
#define CUDART_L2E_F 1.44269504f
#define CUDART_SQRT_TWO_F 1.41421356f
#define CUDART_SQRT_HALF_F 0.707106781f
#define CUDART_INF_F INFINITY
#define CUDART_INF HUGE_VAL
#define CUDART_NAN_F NAN
#define CUDART_NAN double(NAN)
#define CUDART_MAX_NORMAL_F FLT_MAX
#define FLT_MAX 3.40282347e+38f
#define FLT_MIN 1.17549435e-38f
#define FLT_EPSILON 1.19209290e-7f
#define DBL_MAX 1.7976931348623157e+308
#define DBL_MIN 2.2250738585072014e-308
#define DBL_EPSILON 2.2204460492503131e-16
#define CHAR_BIT 8
#define UCHAR_MAX 255
#define SHRT_MAX 32767
#define SHRT_MIN (-SHRT_MAX - 1)
#define USHRT_MAX 65535
#define INT_MAX 2147483647
#define INT_MIN (-INT_MAX - 1)
#define UINT_MAX 4294967295u
#define LONG_MAX 9223372036854775807L
#define LONG_MIN (-LONG_MAX - 1)
#define ULONG_MAX 18446744073709551615uL
#define LLONG_MAX 9223372036854775807LL
#define LLONG_MIN (-LLONG_MAX - 1)
#define ULLONG_MAX 18446744073709551615uLL
#define INT8_MAX 127
#define INT8_MIN (-128)
#define UINT8_MAX UCHAR_MAX
#define INT16_MAX SHRT_MAX
#define INT16_MIN SHRT_MIN
#define UINT16_MAX USHRT_MAX
#define INT32_MAX INT_MAX
#define INT32_MIN INT_MIN
#define UINT32_MAX UINT_MAX
#define INT64_MAX LONG_MAX
#define INT64_MIN LONG_MIN
#define UINT64_MAX ULONG_MAX
#define SIZE_MAX ULONG_MAX

// cub had these until its version 3, and most sources still use them.
#define ADBRIDGE_CUB_FUNCTOR(name, formula) \
  struct name { \
    template <class A, class B> __device__ auto operator()(const A& a, const B& b) const { return formula; } \
  };
#define ADBRIDGE_CUB_FUNCTORS \
  ADBRIDGE_CUB_FUNCTOR(Sum, a + b) ADBRIDGE_CUB_FUNCTOR(Max, b > a ? b : a) \
  ADBRIDGE_CUB_FUNCTOR(Min, b < a ? b : a)

namespace adbridge {
template <class T> __device__ T& value();  // for use in decltype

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
template <int N, class... A> struct Parameter<N, void(A...) noexcept> : Nth<N, A...> {};
template <class T, class V> __device__ void set(const T& field, V value) {
  const_cast<T&>(field) = (T)value;
}

// An accessor's array is contiguous, so the compiler can know that its last stride is 1.
template <class A, size_t N, size_t AXIS = N - 1> __device__ void set_strides(const A (&sizes)[N], const A (&strides)[N]) {
  if constexpr (AXIS == N - 1) set(strides[AXIS], 1);
  else set(strides[AXIS], strides[AXIS + 1] * sizes[AXIS + 1]);
  if constexpr (AXIS > 0) set_strides<A, N, AXIS - 1>(sizes, strides);
}

// The type of a __constant__ or __device__ variable that has become a parameter.
template <class T> struct Variable { using type = T; };
template <class T> struct Variable<const T> : Variable<T> {};
template <class T> struct Variable<T[]> { using type = const T*; };
template <class T> struct Variable<const T[]> : Variable<T[]> {};
template <class T, size_t N> struct Variable<T[N]> : Variable<T[]> {};
template <class T, size_t N> struct Variable<const T[N]> : Variable<T[]> {};
}  // namespace adbridge
