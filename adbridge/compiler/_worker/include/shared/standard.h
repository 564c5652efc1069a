// The standard library is NVIDIA's libcu++, under both of its names. libraries.py includes it.
namespace cuda::std { using ::int64_t; using ::uint64_t; using ::intptr_t; using ::uintptr_t; }

// <cmath> is CUDA's own mathematics, which has derivatives here.
#define ADBRIDGE_BOTH(name) using ::name; using ::name##f;
#define ADBRIDGE_CMATH \
  ADBRIDGE_BOTH(fabs) ADBRIDGE_BOTH(fmin) ADBRIDGE_BOTH(fmax) ADBRIDGE_BOTH(fmod) ADBRIDGE_BOTH(fma) \
  ADBRIDGE_BOTH(fdim) ADBRIDGE_BOTH(modf) ADBRIDGE_BOTH(copysign) ADBRIDGE_BOTH(ldexp) ADBRIDGE_BOTH(scalbn) \
  ADBRIDGE_BOTH(floor) ADBRIDGE_BOTH(ceil) ADBRIDGE_BOTH(trunc) ADBRIDGE_BOTH(round) ADBRIDGE_BOTH(rint) \
  ADBRIDGE_BOTH(nearbyint) ADBRIDGE_BOTH(lrint) ADBRIDGE_BOTH(lround) ADBRIDGE_BOTH(llrint) \
  ADBRIDGE_BOTH(llround) ADBRIDGE_BOTH(sqrt) ADBRIDGE_BOTH(cbrt) ADBRIDGE_BOTH(hypot) ADBRIDGE_BOTH(pow) \
  ADBRIDGE_BOTH(exp) ADBRIDGE_BOTH(exp2) ADBRIDGE_BOTH(expm1) ADBRIDGE_BOTH(log) ADBRIDGE_BOTH(log2) \
  ADBRIDGE_BOTH(log10) ADBRIDGE_BOTH(log1p) ADBRIDGE_BOTH(sin) ADBRIDGE_BOTH(cos) ADBRIDGE_BOTH(tan) \
  ADBRIDGE_BOTH(asin) ADBRIDGE_BOTH(acos) ADBRIDGE_BOTH(atan) ADBRIDGE_BOTH(atan2) ADBRIDGE_BOTH(sinh) \
  ADBRIDGE_BOTH(cosh) ADBRIDGE_BOTH(tanh) ADBRIDGE_BOTH(asinh) ADBRIDGE_BOTH(acosh) ADBRIDGE_BOTH(atanh) \
  ADBRIDGE_BOTH(erf) ADBRIDGE_BOTH(erfc) ADBRIDGE_BOTH(lgamma) ADBRIDGE_BOTH(tgamma) ADBRIDGE_BOTH(nan) \
  ADBRIDGE_BOTH(frexp) ADBRIDGE_BOTH(remainder) ADBRIDGE_BOTH(remquo) ADBRIDGE_BOTH(nextafter) \
  ADBRIDGE_BOTH(logb) ADBRIDGE_BOTH(ilogb) ADBRIDGE_BOTH(scalbln) \
  using ::abs; using ::labs; using ::llabs; using ::isfinite; using ::isinf; using ::isnan; \
  using ::signbit; using ::memcpy; using ::memset;

#ifdef ADBRIDGE_OWN_HALVES
namespace cuda::std { ADBRIDGE_CMATH using ::memmove; }
#endif

namespace std {
using namespace ::cuda::std;
ADBRIDGE_CMATH
using ::cuda::std::min;
using ::cuda::std::max;
// C++ refuses operands of two types. The pack makes these the last choice.
#define ADBRIDGE_MIXED(name) \
  template <class A, class B, class... None, class = enable_if_t<!is_same_v<A, B> && !sizeof...(None)>> \
  __device__ auto name(A a, B b, None...) { return ::name(decltype(a + b)(a), decltype(a + b)(b)); }
ADBRIDGE_MIXED(min) ADBRIDGE_MIXED(max)
}  // namespace std

// What `using namespace std` brings in. All of libcu++ would make CUDA's mathematics ambiguous.
namespace adbridge::standard {
using std::min, std::max, std::clamp, std::swap, std::move, std::forward, std::exchange, std::get;
using std::array, std::pair, std::tuple, std::make_pair, std::make_tuple, std::tie, std::numeric_limits;
using std::is_same, std::is_same_v, std::conditional, std::conditional_t, std::enable_if, std::enable_if_t;
using std::is_integral, std::is_integral_v, std::is_floating_point, std::is_floating_point_v;
using std::initializer_list, std::min_element, std::max_element, std::accumulate, std::fill, std::copy;
using std::reverse, std::lower_bound, std::upper_bound, std::plus, std::multiplies;
}  // namespace adbridge::standard

#define ADBRIDGE_HALF_LIMITS(T, DIGITS, MIN, MAX) \
  namespace cuda::std { \
  template <> class numeric_limits<T> { \
   public: \
    static constexpr bool is_specialized = true, is_signed = true, is_integer = false; \
    static constexpr bool has_infinity = true, has_quiet_NaN = true; \
    static constexpr int digits = DIGITS, radix = 2; \
    __device__ static ADBRIDGE_HALF_CONSTANT T min() { return MIN; } \
    __device__ static ADBRIDGE_HALF_CONSTANT T max() { return MAX; } \
    __device__ static ADBRIDGE_HALF_CONSTANT T lowest() { return -MAX; } \
    __device__ static ADBRIDGE_HALF_CONSTANT T epsilon() { return 2.f / (1 << DIGITS); } \
    __device__ static ADBRIDGE_HALF_CONSTANT T infinity() { return INFINITY; } \
    __device__ static ADBRIDGE_HALF_CONSTANT T quiet_NaN() { return NAN; } \
  }; \
  }
#define ADBRIDGE_LIMITS_OF(Half, BFloat) \
  ADBRIDGE_HALF_LIMITS(Half, 11, 0x1p-14f, 65504.f) ADBRIDGE_HALF_LIMITS(BFloat, 8, 0x1p-126f, 0x1.fep127f)
#ifdef ADBRIDGE_OWN_HALVES
#define ADBRIDGE_HALF_CONSTANT constexpr
ADBRIDGE_LIMITS_OF(__half, __nv_bfloat16)
#else
#define ADBRIDGE_HALF_CONSTANT
#endif
