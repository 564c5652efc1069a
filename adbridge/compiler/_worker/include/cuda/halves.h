// cuda_fp16.h and cuda_bf16.h. Each operation is done in float, and rounded once.
#define ADBRIDGE_PAIR(H, H2, name) \
  struct H##_raw { unsigned short x; operator H() const { return __builtin_bit_cast(H, x); } }; \
  struct alignas(4) H2 { \
    H x, y; \
    H2() = default; \
    constexpr H2(H x, H y) : x(x), y(y) {} \
  }; \
  ADBRIDGE_INLINE H2 make_##name##2(H x, H y) { return {x, y}; } \
  ADBRIDGE_INLINE H2 __halves2##name##2(H x, H y) { return {x, y}; } \
  ADBRIDGE_INLINE H2 __##name##2##name##2(H x) { return {x, x}; } \
  ADBRIDGE_INLINE H2 __float2##name##2_rn(float x) { return {H(x), H(x)}; } \
  ADBRIDGE_INLINE H2 __floats2##name##2_rn(float x, float y) { return {H(x), H(y)}; } \
  ADBRIDGE_INLINE H2 __float22##name##2_rn(float2 v) { return {H(v.x), H(v.y)}; } \
  ADBRIDGE_INLINE float2 __##name##22float2(H2 v) { return {float(v.x), float(v.y)}; } \
  ADBRIDGE_INLINE H __low2##name(H2 v) { return v.x; } \
  ADBRIDGE_INLINE H __high2##name(H2 v) { return v.y; } \
  ADBRIDGE_INLINE float __low2float(H2 v) { return v.x; } \
  ADBRIDGE_INLINE float __high2float(H2 v) { return v.y; } \
  ADBRIDGE_INLINE H2 __low2##name##2(H2 v) { return {v.x, v.x}; } \
  ADBRIDGE_INLINE H2 __high2##name##2(H2 v) { return {v.y, v.y}; } \
  ADBRIDGE_INLINE H2 __lows2##name##2(H2 a, H2 b) { return {a.x, b.x}; } \
  ADBRIDGE_INLINE H2 __highs2##name##2(H2 a, H2 b) { return {a.y, b.y}; } \
  ADBRIDGE_INLINE H2 __lowhigh2highlow(H2 v) { return {v.y, v.x}; } \
  ADBRIDGE_INLINE H2 atomicAdd(H2* to, H2 v) { return {atomicAdd(&to->x, v.x), atomicAdd(&to->y, v.y)}; }

// Rounds up or down, by a whole number of the spacings that H has near x. Like any rounding to a
// narrower float it has the slope 1.
template <class H> H adbridge_directed(float x, bool up) {
  if (!isfinite(x)) return x;
  constexpr bool is_half = __is_same(H, __half);
  const int exponent = max((__float_as_int(x) >> 23 & 255) - 127, is_half ? -14 : -126);
  const double spacing = exp2(double(exponent - (is_half ? 10 : 7)));
  double rounded = (up ? ceil(x / spacing) : floor(x / spacing)) * spacing;
  if (is_half && fabs(rounded) > 65504 && up == (x < 0)) rounded = x < 0 ? -65504 : 65504;
  return adbridge::carry(rounded, double(x));
}

// Rounded to 24 bits of which the last is set if any were lost, so that it can be rounded again.
template <class T> float adbridge_odd_float(T x) {
  const unsigned long size = x < 0 ? 0ul - x : x, lost = (1ul << max(40 - __clzll(size), 0)) - 1;
  const float rounded = size & lost ? (size & ~lost) | (lost + 1) : size;
  return x < 0 ? -rounded : rounded;
}
#define ADBRIDGE_FROM_INTEGER(H, name, from, From) \
  ADBRIDGE_INLINE H __##from##2##name##_rn(From x) { return adbridge_odd_float(x); } \
  ADBRIDGE_INLINE H __##from##2##name##_ru(From x) { return adbridge_directed<H>(adbridge_odd_float(x), true); } \
  ADBRIDGE_INLINE H __##from##2##name##_rd(From x) { return adbridge_directed<H>(adbridge_odd_float(x), false); } \
  ADBRIDGE_INLINE H __##from##2##name##_rz(From x) { return adbridge_directed<H>(adbridge_odd_float(x), x < 0); }
#define ADBRIDGE_TO_SHORT(H, name, to, To) \
  ADBRIDGE_INLINE To __##name##2##to##_rd(H x) { return H(floor(x)); } \
  ADBRIDGE_INLINE To __##name##2##to##_ru(H x) { return H(ceil(x)); } \
  ADBRIDGE_INLINE To __##name##2##to##_rn(H x) { return H(rint(x)); } \
  ADBRIDGE_INLINE To __##name##2##to##_rz(H x) { return x; }
#define ADBRIDGE_CONVERSIONS(H, name) \
  ADBRIDGE_INLINE float __##name##2float(H x) { return x; } \
  ADBRIDGE_INLINE H __float2##name(float x) { return x; } \
  ADBRIDGE_INLINE H __float2##name##_rn(float x) { return x; } \
  ADBRIDGE_INLINE H __float2##name##_ru(float x) { return adbridge_directed<H>(x, true); } \
  ADBRIDGE_INLINE H __float2##name##_rd(float x) { return adbridge_directed<H>(x, false); } \
  ADBRIDGE_INLINE H __float2##name##_rz(float x) { return adbridge_directed<H>(x, x < 0); } \
  ADBRIDGE_INLINE H __double2##name(double x) { return x; } \
  ADBRIDGE_FROM_INTEGER(H, name, short, short) ADBRIDGE_FROM_INTEGER(H, name, ushort, unsigned short) \
  ADBRIDGE_FROM_INTEGER(H, name, int, int) ADBRIDGE_FROM_INTEGER(H, name, uint, unsigned) \
  ADBRIDGE_FROM_INTEGER(H, name, ll, long long) ADBRIDGE_FROM_INTEGER(H, name, ull, unsigned long long) \
  ADBRIDGE_TO_INTEGERS(name, H) \
  ADBRIDGE_TO_SHORT(H, name, short, short) ADBRIDGE_TO_SHORT(H, name, ushort, unsigned short) \
  ADBRIDGE_INLINE signed char __##name##2char_rz(H x) { return x; } \
  ADBRIDGE_INLINE unsigned char __##name##2uchar_rz(H x) { return x; } \
  ADBRIDGE_BITS(short, __##name##_as_short, H) ADBRIDGE_BITS(unsigned short, __##name##_as_ushort, H) \
  ADBRIDGE_BITS(H, __short_as_##name, short) ADBRIDGE_BITS(H, __ushort_as_##name, unsigned short)

// Each defines `one` for a number, and `two` for a pair, from a formula in the floats a, b and c.
#define ADBRIDGE_UNARY(H, H2, one, two, formula) \
  ADBRIDGE_INLINE H one(H x) { const float a = x; return formula; } \
  ADBRIDGE_INLINE H2 two(H2 a) { return {one(a.x), one(a.y)}; }
#define ADBRIDGE_BINARY(H, H2, one, two, formula) \
  ADBRIDGE_INLINE H one(H x, H y) { const float a = x, b = y; return formula; } \
  ADBRIDGE_INLINE H2 two(H2 a, H2 b) { return {one(a.x, b.x), one(a.y, b.y)}; }
#define ADBRIDGE_TERNARY(H, H2, one, two, formula) \
  ADBRIDGE_INLINE H one(H x, H y, H z) { const float a = x, b = y, c = z; return formula; } \
  ADBRIDGE_INLINE H2 two(H2 a, H2 b, H2 c) { return {one(a.x, b.x, c.x), one(a.y, b.y, c.y)}; }
#define ADBRIDGE_OPERATOR(H2, op) \
  ADBRIDGE_INLINE H2 operator op(const H2& a, const H2& b) { return H2(a.x op b.x, a.y op b.y); } \
  ADBRIDGE_INLINE H2& operator op##=(H2& a, const H2& b) { return a = a op b; }
#define ADBRIDGE_ARITHMETIC(H, H2, name, op) \
  ADBRIDGE_BINARY(H, H2, __h##name, __h##name##2, a op b) \
  ADBRIDGE_BINARY(H, H2, __h##name##_rn, __h##name##2_rn, a op b) \
  ADBRIDGE_BINARY(H, H2, __h##name##_sat, __h##name##2_sat, __saturatef(a op b)) \
  ADBRIDGE_OPERATOR(H2, op)
#define ADBRIDGE_COMPARISON(H, H2, name, formula) \
  ADBRIDGE_INLINE bool __h##name(H a, H b) { return formula; } \
  ADBRIDGE_INLINE bool __hb##name##2(H2 a, H2 b) { return __h##name(a.x, b.x) && __h##name(a.y, b.y); } \
  ADBRIDGE_INLINE H2 __h##name##2(H2 a, H2 b) { \
    return H2(float(__h##name(a.x, b.x)), float(__h##name(a.y, b.y))); \
  } \
  ADBRIDGE_INLINE unsigned __h##name##2_mask(H2 a, H2 b) { \
    return 0xffffu * __h##name(a.x, b.x) | 0xffff0000u * __h##name(a.y, b.y); \
  }
// The name with a `u` is also true if an operand is NaN.
#define ADBRIDGE_ORDER(H, H2, name, op, for_pairs) \
  ADBRIDGE_COMPARISON(H, H2, name, a op b && a == a && b == b) \
  ADBRIDGE_COMPARISON(H, H2, name##u, a op b || a != a || b != b) \
  ADBRIDGE_INLINE bool operator op(const H2& a, const H2& b) { return __hb##for_pairs##2(a, b); }
#define ADBRIDGE_FUNCTION(H, H2, name) ADBRIDGE_UNARY(H, H2, h##name, h2##name, name(a))

#define ADBRIDGE_HALVES(H, H2, name) \
  ADBRIDGE_PAIR(H, H2, name) ADBRIDGE_CONVERSIONS(H, name) \
  ADBRIDGE_ARITHMETIC(H, H2, add, +) ADBRIDGE_ARITHMETIC(H, H2, sub, -) ADBRIDGE_ARITHMETIC(H, H2, mul, *) \
  ADBRIDGE_BINARY(H, H2, __hdiv, __h2div, a / b) ADBRIDGE_OPERATOR(H2, /) \
  ADBRIDGE_BINARY(H, H2, __hmax, __hmax2, fmaxf(a, b)) ADBRIDGE_BINARY(H, H2, __hmin, __hmin2, fminf(a, b)) \
  ADBRIDGE_BINARY(H, H2, __hmax_nan, __hmax2_nan, a != a || b != b ? NAN : fmaxf(a, b)) \
  ADBRIDGE_BINARY(H, H2, __hmin_nan, __hmin2_nan, a != a || b != b ? NAN : fminf(a, b)) \
  ADBRIDGE_TERNARY(H, H2, __hfma, __hfma2, fmaf(a, b, c)) \
  ADBRIDGE_TERNARY(H, H2, __hfma_sat, __hfma2_sat, __saturatef(fmaf(a, b, c))) \
  ADBRIDGE_TERNARY(H, H2, __hfma_relu, __hfma2_relu, fmaf(a, b, c) <= 0 ? 0 : fmaf(a, b, c)) \
  ADBRIDGE_INLINE H2 __hcmadd(H2 a, H2 b, H2 c) { \
    return {__hfma(-a.y, b.y, __hfma(a.x, b.x, c.x)), __hfma(a.y, b.x, __hfma(a.x, b.y, c.y))}; \
  } \
  ADBRIDGE_UNARY(H, H2, __hneg, __hneg2, -a) ADBRIDGE_UNARY(H, H2, __habs, __habs2, fabsf(a)) \
  ADBRIDGE_INLINE H2 operator-(const H2& a) { return __hneg2(a); } \
  ADBRIDGE_INLINE H2 operator+(const H2& a) { return a; } \
  ADBRIDGE_ORDER(H, H2, eq, ==, eq) ADBRIDGE_ORDER(H, H2, ne, !=, neu) ADBRIDGE_ORDER(H, H2, lt, <, lt) \
  ADBRIDGE_ORDER(H, H2, le, <=, le) ADBRIDGE_ORDER(H, H2, gt, >, gt) ADBRIDGE_ORDER(H, H2, ge, >=, ge) \
  ADBRIDGE_INLINE bool __hisnan(H a) { return a != a; } \
  ADBRIDGE_INLINE H2 __hisnan2(H2 a) { return __hneu2(a, a); } \
  ADBRIDGE_INLINE int __hisinf(H a) { return isinf(a) ? (a > 0 ? 1 : -1) : 0; } \
  ADBRIDGE_FUNCTION(H, H2, ceil) ADBRIDGE_FUNCTION(H, H2, floor) ADBRIDGE_FUNCTION(H, H2, trunc) \
  ADBRIDGE_FUNCTION(H, H2, rint) ADBRIDGE_FUNCTION(H, H2, sqrt) ADBRIDGE_FUNCTION(H, H2, rsqrt) \
  ADBRIDGE_FUNCTION(H, H2, exp) ADBRIDGE_FUNCTION(H, H2, exp2) ADBRIDGE_FUNCTION(H, H2, exp10) \
  ADBRIDGE_FUNCTION(H, H2, log) ADBRIDGE_FUNCTION(H, H2, log2) ADBRIDGE_FUNCTION(H, H2, log10) \
  ADBRIDGE_FUNCTION(H, H2, sin) ADBRIDGE_FUNCTION(H, H2, cos) ADBRIDGE_FUNCTION(H, H2, tanh) \
  ADBRIDGE_UNARY(H, H2, htanh_approx, h2tanh_approx, tanh(a)) ADBRIDGE_UNARY(H, H2, hrcp, h2rcp, 1 / a)

ADBRIDGE_HALVES(__half, __half2, half)
ADBRIDGE_HALVES(__nv_bfloat16, __nv_bfloat162, bfloat16)
typedef __half __nv_half, nv_half;
typedef __half2 half2, __nv_half2, nv_half2;
typedef __nv_bfloat162 nv_bfloat162;
#define CUDART_ZERO_FP16 __ushort_as_half(0)
#define CUDART_ONE_FP16 __ushort_as_half(0x3c00)
#define CUDART_MAX_NORMAL_FP16 __ushort_as_half(0x7bff)
#define CUDART_INF_FP16 __ushort_as_half(0x7c00)
#define CUDART_NAN_FP16 __ushort_as_half(0x7fff)
#define CUDART_ZERO_BF16 __ushort_as_bfloat16(0)
#define CUDART_ONE_BF16 __ushort_as_bfloat16(0x3f80)
#define CUDART_MAX_NORMAL_BF16 __ushort_as_bfloat16(0x7f7f)
#define CUDART_INF_BF16 __ushort_as_bfloat16(0x7f80)
#define CUDART_NAN_BF16 __ushort_as_bfloat16(0x7fff)
