// CUDA's mathematical functions, conversions and integer intrinsics.
namespace adbridge {
// The type that a function of a T is computed in. There is none for a vector or a user's class.
template <class T, class = void> struct Real {};
template <class T> struct Real<T, enable<__is_integral(T) || __is_enum(T)>> { using type = double; };
template <> struct Real<long double> { using type = double; };
template <> struct Real<double> { using type = double; };
template <> struct Real<float> { using type = float; };
template <> struct Real<__half> { using type = float; };
template <> struct Real<__nv_bfloat16> { using type = float; };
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
ADBRIDGE_PRIMITIVE(detach, T)
ADBRIDGE_PRIMITIVE(carry, T, T)  // the value of the first, with the derivative of the second

// The overloads for float and double are exact, as in CUDA, and so beat a source's own template.
#define ADBRIDGE_FORMULA(name, formula) \
  template <class R> R adbridge_##name(R x) { return formula; } \
  ADBRIDGE_INLINE float name##f(float x) { return adbridge_##name(x); } \
  ADBRIDGE_INLINE float name(float x) { return adbridge_##name(x); } \
  ADBRIDGE_INLINE double name(double x) { return adbridge_##name(x); } \
  template <class T, class R = adbridge::real<T>> R name(T x) { return adbridge_##name<R>(x); }
#define ADBRIDGE_FORMULA_2(name, formula) \
  template <class R> R adbridge_##name(R x, R y) { return formula; } \
  ADBRIDGE_INLINE float name##f(float x, float y) { return adbridge_##name(x, y); } \
  ADBRIDGE_INLINE float name(float x, float y) { return adbridge_##name(x, y); } \
  ADBRIDGE_INLINE double name(double x, double y) { return adbridge_##name(x, y); } \
  template <class A, class B, class R = adbridge::real<A, B>> R name(A x, B y) { \
    return adbridge_##name<R>(x, y); \
  }
#define ADBRIDGE_BUILTIN(name, ...) \
  sizeof(R) == 4 ? R(__builtin_##name##f(__VA_ARGS__)) : R(__builtin_##name(__VA_ARGS__))
#define ADBRIDGE_MATH_1(name) ADBRIDGE_FORMULA(name, ADBRIDGE_BUILTIN(name, x))
#define ADBRIDGE_MATH_2(name) ADBRIDGE_FORMULA_2(name, ADBRIDGE_BUILTIN(name, x, y))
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
// Whole turns are taken off exactly, so these are exact at their zeros.
ADBRIDGE_INLINE double adbridge_half_turns(double x, bool is_cosine) {
  const double whole = rint(x), rest = x - whole, pi = 3.141592653589793;
  const double y = !is_cosine ? sin(pi * rest) : fabs(rest) > 0.25 ? sin(pi * (0.5 - fabs(rest))) : cos(pi * rest);
  const double turned = whole == 2 * rint(whole / 2) ? y : -y;
  return adbridge::carry(y != 0 ? turned : is_cosine ? 0.0 : copysign(0.0, x), turned);
}
ADBRIDGE_FORMULA(sinpi, R(adbridge_half_turns(x, false)))
ADBRIDGE_FORMULA(cospi, R(adbridge_half_turns(x, true)))
ADBRIDGE_FORMULA(normcdf, erfc(x * R(-0.7071067811865476)) / 2)
// The y with erf(y) = p and erfc(y) = q, from whichever is the more exact. Halley's method refines
// Abramowitz and Stegun's 26.2.22; its steps have the true function's derivatives too.
ADBRIDGE_INLINE double adbridge_invert_erf(double p, double q) {
  if (q == 0) return INFINITY;
  const double t = adbridge::detach(sqrt(-2 * log(q / 2)));
  double y = (t - (2.30753 + 0.27061 * t) / (1 + t * (0.99229 + 0.04481 * t))) * 0.7071067811865476;
  if (p < 0.01) y = adbridge::detach(p) * 0.886226925452758;
  for (int step = 0; step < 3; step++) {
    const double excess = p < 0.5 ? erf(y) - p : q - erfc(y);
    y -= excess / (1.1283791670955126 * exp(-y * y) + y * excess);
  }
  return y;
}
ADBRIDGE_FORMULA(erfinv, R(x < 0 ? -adbridge_invert_erf(-x, 1.0 + x) : adbridge_invert_erf(x, 1.0 - x)))
ADBRIDGE_FORMULA(erfcinv, R(x > 1 ? -adbridge_invert_erf(x - 1.0, 2.0 - x) : adbridge_invert_erf(1.0 - x, x)))
ADBRIDGE_FORMULA(normcdfinv, R(1.4142135623730951) * (0 - erfcinv(2 * x)))
ADBRIDGE_FORMULA_2(rhypot, 1 / hypot(x, y))
ADBRIDGE_FORMULA_2(fdim, x <= y ? R(0) : x - y)
// In three factors, as 2^n alone may not fit. Only the last one rounds.
ADBRIDGE_INLINE double adbridge_scaled(double x, int n) {
  const int last = n < -1022 ? -1022 : n > 1023 ? 1023 : n;
  const int rest = n < -3000 ? -2000 : n > 3000 ? 2000 : n - last;
  return x * exp2(double(rest / 2)) * exp2(double(rest - rest / 2)) * exp2(double(last));
}
#define ADBRIDGE_BOTH_WIDTHS(F) F(float, f) F(double, )
#define ADBRIDGE_MORE_MATH(R, f) \
  ADBRIDGE_INLINE R norm3d##f(R a, R b, R c) { return hypot(hypot(a, b), c); } \
  ADBRIDGE_INLINE R norm4d##f(R a, R b, R c, R d) { return hypot(hypot(a, b), hypot(c, d)); } \
  ADBRIDGE_INLINE R rnorm3d##f(R a, R b, R c) { return 1 / norm3d##f(a, b, c); } \
  ADBRIDGE_INLINE R rnorm4d##f(R a, R b, R c, R d) { return 1 / norm4d##f(a, b, c, d); } \
  ADBRIDGE_INLINE R fma##f(R a, R b, R c) { return __builtin_fma##f(a, b, c); } \
  ADBRIDGE_INLINE void sincos##f(R x, R* sine, R* cosine) { *sine = sin(x), *cosine = cos(x); } \
  ADBRIDGE_INLINE void sincospi##f(R x, R* sine, R* cosine) { *sine = sinpi(x), *cosine = cospi(x); } \
  ADBRIDGE_INLINE R modf##f(R x, R* whole) { \
    return *whole = trunc(x), adbridge::carry(copysign(__builtin_isinf(x) ? R(0) : x - *whole, x), x); \
  } \
  ADBRIDGE_INLINE R ldexp##f(R x, int n) { return adbridge_scaled(x, n); } \
  ADBRIDGE_INLINE R scalbn##f(R x, int n) { return ldexp##f(x, n); } \
  ADBRIDGE_INLINE R nan##f(const char*) { return __builtin_nan##f(""); } \
  ADBRIDGE_INLINE long lrint##f(R x) { return rint(x); } \
  ADBRIDGE_INLINE long lround##f(R x) { return round(x); } \
  ADBRIDGE_INLINE long long llrint##f(R x) { return rint(x); } \
  ADBRIDGE_INLINE long long llround##f(R x) { return round(x); }
ADBRIDGE_BOTH_WIDTHS(ADBRIDGE_MORE_MATH)
ADBRIDGE_INLINE void sincos(float x, float* sine, float* cosine) { sincosf(x, sine, cosine); }
ADBRIDGE_INLINE void sincospi(float x, float* sine, float* cosine) { sincospif(x, sine, cosine); }
ADBRIDGE_INLINE float modf(float x, float* whole) { return modff(x, whole); }
template <class T, class R = adbridge::real<T>> R ldexp(T x, int n) { return ldexp(double(x), n); }
template <class T, class R = adbridge::real<T>> R scalbn(T x, int n) { return ldexp(x, n); }
template <class A, class B, class C, class R = adbridge::real<decltype(A() + B()), C>>
R fma(A a, B b, C c) {
  return ADBRIDGE_BUILTIN(fma, a, b, c);
}

template <class T, class = adbridge::real<T>> constexpr auto abs(T x) -> decltype(+x) {
  if constexpr (__is_integral(decltype(+x))) return x < 0 ? -x : x; else return fabs(x);
}
ADBRIDGE_INLINE long labs(long x) { return abs(x); }
ADBRIDGE_INLINE long long llabs(long long x) { return abs(x); }
#define ADBRIDGE_EXTREME(name, order) \
  template <class A, class B, class = adbridge::real<A, B>, class R = decltype(A() + B())> \
  constexpr R name(A a, B b) { \
    if constexpr (__is_integral(R)) return R(a) order R(b) ? a : b; else return f##name(a, b); \
  } \
  ADBRIDGE_INLINE float name(float a, float b) { return f##name(a, b); } \
  ADBRIDGE_INLINE double name(double a, double b) { return f##name(a, b); } \
  ADBRIDGE_INLINE unsigned u##name(unsigned a, unsigned b) { return name(a, b); } \
  ADBRIDGE_INLINE long long ll##name(long long a, long long b) { return name(a, b); } \
  ADBRIDGE_INLINE unsigned long long ull##name(unsigned long long a, unsigned long long b) { return name(a, b); }
ADBRIDGE_EXTREME(min, <) ADBRIDGE_EXTREME(max, >)
#define ADBRIDGE_CLASS(name) \
  template <class T, class R = adbridge::real<T>> bool name(T x) { return __builtin_##name(R(x)); }
ADBRIDGE_CLASS(isfinite) ADBRIDGE_CLASS(isinf) ADBRIDGE_CLASS(isnan) ADBRIDGE_CLASS(signbit)

// The fast intrinsics are the exact operations on the CPU. An `_rn` operation is never fused.
#define ADBRIDGE_FAST(name) \
  ADBRIDGE_PRIMITIVE(fast_##name, T) \
  ADBRIDGE_INLINE float __##name##f(float x) { return adbridge::fast_##name(x); }
ADBRIDGE_FAST(exp) ADBRIDGE_FAST(exp10) ADBRIDGE_FAST(log) ADBRIDGE_FAST(log2) ADBRIDGE_FAST(log10)
ADBRIDGE_FAST(sin) ADBRIDGE_FAST(cos) ADBRIDGE_FAST(tan)
ADBRIDGE_PRIMITIVE(fast_pow, T, T) ADBRIDGE_PRIMITIVE(fast_fdivide, T, T)
ADBRIDGE_INLINE float __powf(float a, float b) { return adbridge::fast_pow(a, b); }
ADBRIDGE_INLINE float __fdividef(float a, float b) { return adbridge::fast_fdivide(a, b); }
ADBRIDGE_INLINE void __sincosf(float x, float* sine, float* cosine) { *sine = __sinf(x), *cosine = __cosf(x); }
#define __tanhf tanhf
#define __exp2f exp2f
#define __fsqrt_rn sqrtf
#define __frsqrt_rn rsqrtf
#define __fmaf_rn fmaf
#define __fmaf_ieee_rn fmaf
#define __fdiv_rn fdividef
inline float fdividef(float a, float b) { return a / b; }
ADBRIDGE_INLINE double fdivide(double a, double b) { return a / b; }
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

#define ADBRIDGE_TO_FLOAT(name, From) \
  inline float __##name##2float_rn(From x) { return x; } \
  inline double __##name##2double_rn(From x) { return x; }
ADBRIDGE_TO_FLOAT(int, int) ADBRIDGE_TO_FLOAT(uint, unsigned)
ADBRIDGE_TO_FLOAT(ll, long long) ADBRIDGE_TO_FLOAT(ull, unsigned long long)
inline float __double2float_rn(double x) { return x; }
// Like every conversion to an integer, these saturate.
#define ADBRIDGE_ROUNDINGS(from, From, to, To) \
  inline To __##from##2##to##_rd(From x) { return floor(x); } \
  inline To __##from##2##to##_ru(From x) { return ceil(x); } \
  inline To __##from##2##to##_rn(From x) { return rint(x); } \
  inline To __##from##2##to##_rz(From x) { return x; }
#define ADBRIDGE_TO_INTEGERS(from, From) \
  ADBRIDGE_ROUNDINGS(from, From, int, int) ADBRIDGE_ROUNDINGS(from, From, uint, unsigned) \
  ADBRIDGE_ROUNDINGS(from, From, ll, long long) \
  ADBRIDGE_ROUNDINGS(from, From, ull, unsigned long long)
ADBRIDGE_TO_INTEGERS(float, float) ADBRIDGE_TO_INTEGERS(double, double)
#define ADBRIDGE_BITS(To, name, From) inline To name(From x) { return __builtin_bit_cast(To, x); }
ADBRIDGE_BITS(int, __float_as_int, float) ADBRIDGE_BITS(unsigned, __float_as_uint, float)
ADBRIDGE_BITS(float, __int_as_float, int) ADBRIDGE_BITS(float, __uint_as_float, unsigned)
ADBRIDGE_BITS(long long, __double_as_longlong, double)
ADBRIDGE_BITS(double, __longlong_as_double, long long)
inline int __double2loint(double x) { return __double_as_longlong(x); }
inline int __double2hiint(double x) { return __double_as_longlong(x) >> 32; }
inline double __hiloint2double(int high, int low) {
  return __longlong_as_double((unsigned long long)high << 32 | unsigned(low));
}

namespace adbridge {
// The next float above or below, with no derivative.
template <class R> R neighbour(R x, bool is_up) {
  const int step = x == 0 || is_up == (x > 0) ? 1 : -1;
  const R from = detach(x == 0 ? (is_up ? R(0) : -R(0)) : x);
  if constexpr (sizeof(R) == 4) return __int_as_float(__float_as_int(from) + step);
  else return __longlong_as_double(__double_as_longlong(from) + step);
}
}  // namespace adbridge

inline int __mul24(int a, int b) { return unsigned(a << 8 >> 8) * unsigned(b << 8 >> 8); }
inline long long __mul64hi(long long a, long long b) { return (__int128)a * b >> 64; }
template <class A, class B, class = adbridge::enable<__is_integral(A) && __is_integral(B)>>
int __hadd(A a, B b) { return (long(int(a)) + int(b)) >> 1; }
inline int __rhadd(int a, int b) { return (long(a) + b + 1) >> 1; }
inline unsigned __uhadd(unsigned a, unsigned b) { return (long(a) + b) >> 1; }
inline unsigned __urhadd(unsigned a, unsigned b) { return (long(a) + b + 1) >> 1; }
inline unsigned __sad(int a, int b, unsigned sum) { return abs(long(a) - b) + sum; }
inline unsigned __usad(unsigned a, unsigned b, unsigned sum) { return abs(long(a) - b) + sum; }
// The position of the `offset`th set bit from `base` on: upwards, or downwards if it is negative.
inline unsigned __fns(unsigned mask, unsigned base, int offset) {
  if (!offset) return mask >> base & 1 ? base : ~0u;
  for (int left = abs(offset); base < 32; base += offset > 0 ? 1 : -1)
    if (mask >> base & 1 && !--left) return base;
  return ~0u;
}
inline unsigned __umul24(unsigned a, unsigned b) { return (a & 0xffffff) * (b & 0xffffff); }
inline int __mulhi(int a, int b) { return (long)a * b >> 32; }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long)a * b >> 32; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return (unsigned __int128)a * b >> 64;
}
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }
inline unsigned __brev(unsigned x) { return __builtin_bitreverse32(x); }
inline unsigned long long __brevll(unsigned long long x) { return __builtin_bitreverse64(x); }
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned by) {
  return ((unsigned long)high << 32 | low) << (by & 31) >> 32;
}
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned by) {
  return ((unsigned long)high << 32 | low) >> (by & 31);
}
inline unsigned __funnelshift_lc(unsigned low, unsigned high, unsigned by) {
  return by < 32 ? __funnelshift_l(low, high, by) : low;
}
inline unsigned __funnelshift_rc(unsigned low, unsigned high, unsigned by) {
  return by < 32 ? __funnelshift_r(low, high, by) : high;
}
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  auto byte = [=](int i) {
    return unsigned(((unsigned long)high << 32 | low) >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
  };
  return byte(0) | byte(1) | byte(2) | byte(3);
}
