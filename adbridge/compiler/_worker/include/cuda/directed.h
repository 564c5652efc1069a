// Arithmetic and conversions that round down, up or towards zero. Each takes the nearest number,
// and steps to its neighbour if the error has the wrong sign. The slope is the exact operation's.
namespace adbridge {
enum Rounding { rd, ru, rz };
struct Exact {
  double nearest, rest;
};

// A result that overflows has a finite value.
inline Exact unless_overflow(double nearest, double rest, bool are_finite) {
  return {nearest, isfinite(nearest) ? rest : are_finite ? -nearest : 0};
}
inline Exact exact_sum(double a, double b) {  // Knuth's TwoSum
  const double sum = add_rn(a, b), part = add_rn(sum, -a);
  const double rest = add_rn(add_rn(a, -add_rn(sum, -part)), add_rn(b, -part));
  return unless_overflow(sum, rest, isfinite(a) && isfinite(b));
}
// Only the error's sign matters. Near underflow it is found for operands that are scaled up.
inline double scale_for(double x) { return fabs(x) < 0x1p-900 ? 0x1p200 : 1; }
inline Exact exact_product(double a, double b) {
  const double product = mul_rn(a, b), scale = scale_for(product);
  const double rest = fabs(a) < fabs(b) ? fma(a * scale, b, -product * scale) : fma(a, b * scale, -product * scale);
  const bool vanishes = product == 0 && a != 0 && b != 0;
  return unless_overflow(product, vanishes ? copysign(0x1p-1074, product) : rest, isfinite(a) && isfinite(b));
}
inline Exact exact_quotient(double a, double b) {
  const double quotient = a / b, scale = scale_for(a);
  const double rest = isfinite(b) ? fma(-quotient * scale, b, a * scale) : 0;
  return unless_overflow(quotient, rest == 0 ? 0 : (rest < 0) == (b < 0) ? 0x1p-1074 : -0x1p-1074, isfinite(a) && b != 0);
}
inline Exact exact_root(double x) {
  const double root = sqrt(x), scale = scale_for(x), rest = fma(-root * scale, root, x * scale);
  return unless_overflow(root, rest == 0 ? 0 : copysign(0x1p-1074, rest), false);
}
inline Exact exact_fma(double a, double b, double c) {  // Boldo and Muller's ErrFma
  const double nearest = fma(a, b, c), product = mul_rn(a, b);
  if (c == 0) return {nearest, exact_product(a, b).rest};
  const Exact low = exact_sum(c, fma(a, b, -product)), high = exact_sum(product, low.nearest);
  const double rest = add_rn(add_rn(add_rn(high.nearest, -nearest), high.rest), low.rest);
  return unless_overflow(nearest, rest, isfinite(a) && isfinite(b) && isfinite(c));
}
template <class T> Exact exact_value(T x) {
  if constexpr (!__is_integral(T) || sizeof(T) < 8) return {double(x), 0};
  else return exact_sum(double(x >> 32) * 0x1p32, double(unsigned(x)));
}

template <class R> R rounded(Exact exact, Rounding way) {
  const R nearest = R(exact.nearest);
  const double gap = exact.nearest == nearest ? 0 : exact.nearest - nearest;
  const double rest = gap == 0 ? exact.rest : gap;
  const bool is_negative = signbit(nearest), is_up = way == ru || (way == rz && is_negative);
  return carry((is_up ? rest > 0 : rest < 0) ? neighbour(nearest, is_up) : nearest, nearest);
}
// An exact zero from terms of either sign is -0 when rounding down.
template <class R> R rounded_sum(double a, double b, Rounding way) {
  return way == rd ? -rounded<R>(exact_sum(-a, -b), ru) : rounded<R>(exact_sum(a, b), way);
}
template <class R> R rounded_fma(double a, double b, double c, Rounding way) {
  return way == rd ? -rounded<R>(exact_fma(-a, b, -c), ru) : rounded<R>(exact_fma(a, b, c), way);
}
}  // namespace adbridge

#define ADBRIDGE_DIRECTED_ARITHMETIC(R, p, fma, way) \
  inline R __##p##add_##way(R a, R b) { return adbridge::rounded_sum<R>(a, b, adbridge::way); } \
  inline R __##p##sub_##way(R a, R b) { return __##p##add_##way(a, -b); } \
  inline R __##p##mul_##way(R a, R b) { return adbridge::rounded<R>(adbridge::exact_product(a, b), adbridge::way); } \
  inline R __##p##div_##way(R a, R b) { return adbridge::rounded<R>(adbridge::exact_quotient(a, b), adbridge::way); } \
  inline R __##p##rcp_##way(R x) { return __##p##div_##way(1, x); } \
  inline R __##p##sqrt_##way(R x) { return adbridge::rounded<R>(adbridge::exact_root(x), adbridge::way); } \
  inline R fma##_##way(R a, R b, R c) { return adbridge::rounded_fma<R>(a, b, c, adbridge::way); }
#define ADBRIDGE_DIRECTED_CONVERSION(from, From, R, way) \
  inline R __##from##2##R##_##way(From x) { return adbridge::rounded<R>(adbridge::exact_value(x), adbridge::way); }
#define ADBRIDGE_DIRECTED(way) \
  ADBRIDGE_DIRECTED_ARITHMETIC(float, f, __fmaf, way) ADBRIDGE_DIRECTED_ARITHMETIC(double, d, __fma, way) \
  inline float __fmaf_ieee_##way(float a, float b, float c) { return __fmaf_##way(a, b, c); } \
  ADBRIDGE_DIRECTED_CONVERSION(double, double, float, way) \
  ADBRIDGE_DIRECTED_CONVERSION(int, int, float, way) ADBRIDGE_DIRECTED_CONVERSION(uint, unsigned, float, way) \
  ADBRIDGE_DIRECTED_CONVERSION(ll, long long, float, way) ADBRIDGE_DIRECTED_CONVERSION(ll, long long, double, way) \
  ADBRIDGE_DIRECTED_CONVERSION(ull, unsigned long long, float, way) \
  ADBRIDGE_DIRECTED_CONVERSION(ull, unsigned long long, double, way)
ADBRIDGE_DIRECTED(rd) ADBRIDGE_DIRECTED(ru) ADBRIDGE_DIRECTED(rz)
