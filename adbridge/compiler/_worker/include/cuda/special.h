// The rest of CUDA's math library: special functions, and those that take a float apart.
ADBRIDGE_PRIMITIVE(jn, T, T) ADBRIDGE_PRIMITIVE(yn, T, T)  // the order is held in a float
ADBRIDGE_FORMULA(j0, adbridge::jn(R(0), x)) ADBRIDGE_FORMULA(j1, adbridge::jn(R(1), x))
ADBRIDGE_FORMULA(y0, adbridge::yn(R(0), x)) ADBRIDGE_FORMULA(y1, adbridge::yn(R(1), x))

// By the power series, whose terms are all positive; or else by the asymptotic one (DLMF 10.40.1).
template <int ORDER> double adbridge_bessel_i(double x) {
  const double size = x < 0 ? -x : x;
  double sum = 1;
  if (size < 20) {
    for (int k = 40; k > 0; k--) sum = 1 + sum * (x * x) / (4 * k * (k + ORDER));
    return ORDER ? sum * x / 2 : sum;
  }
  if (isinf(size)) return ORDER ? x : size;
  for (int k = 30; k > 0; k--) sum = 1 + sum * ((2 * k - 1) * (2 * k - 1) - 4 * ORDER) / (8 * k * size);
  const double root = exp(size / 2);  // the whole would overflow too soon
  return (ORDER && x < 0 ? -root : root) * (sum / sqrt(6.283185307179586 * size)) * root;
}
ADBRIDGE_FORMULA(cyl_bessel_i0, R(adbridge_bessel_i<0>(x)))
ADBRIDGE_FORMULA(cyl_bessel_i1, R(adbridge_bessel_i<1>(x)))

// Far out, by the continued fraction of DLMF 7.9.1.
ADBRIDGE_INLINE double adbridge_scaled_erfc(double x) {
  if (!(x > 4)) return exp(x * x) * erfc(x);
  double tail = x;
  for (int k = 32; k > 0; k--) tail = x + 0.5 * k / tail;
  return 0.5641895835477563 / tail;
}
ADBRIDGE_FORMULA(erfcx, R(adbridge_scaled_erfc(x)))

template <class R> R adbridge_nearest_remainder(R x, R y) {
  const R rest = fmod(x, y), size = fabs(y);
  const bool is_odd = fabs(fmod(x, 2 * size)) >= size;
  const bool is_over = 2 * fabs(rest) > size || (2 * fabs(rest) == size && is_odd);
  return is_over ? (x < 0 ? rest + size : rest - size) : rest;
}
ADBRIDGE_FORMULA_2(remainder, adbridge_nearest_remainder(x, y))

// Of a finite number other than 0.
ADBRIDGE_INLINE int adbridge_exponent(double x) {
  const bool is_subnormal = fabs(x) < 0x1p-1022;
  const long long bits = __double_as_longlong(adbridge::detach(is_subnormal ? x * 0x1p64 : x));
  return int(bits >> 52 & 2047) - 1023 - 64 * is_subnormal;
}
ADBRIDGE_FORMULA(logb, x == 0 ? R(-INFINITY) : isfinite(x) ? R(adbridge_exponent(x)) : adbridge::detach(x * x))
ADBRIDGE_FORMULA_2(nextafter, x != x || y != y ? x + y : adbridge::carry(x == y ? y : adbridge::neighbour(x, y > x), x))

#define ADBRIDGE_SPECIAL(R, f) \
  ADBRIDGE_INLINE R jn##f(int n, R x) { return n < 0 ? R(NAN) : isinf(x) ? R(0) : adbridge::jn(R(n), x); } \
  ADBRIDGE_INLINE R yn##f(int n, R x) { return n < 0 ? R(NAN) : adbridge::yn(R(n), x); } \
  ADBRIDGE_INLINE int ilogb##f(R x) { \
    return x == 0 || x != x ? -2147483647 - 1 : isinf(x) ? 2147483647 : adbridge_exponent(x); \
  } \
  ADBRIDGE_INLINE R frexp##f(R x, int* exponent) { \
    *exponent = x != 0 && isfinite(x) ? adbridge_exponent(x) + 1 : 0; \
    return ldexp##f(x, -*exponent); \
  } \
  /* CUDA gives the quotient's sign and its lowest three bits. */ \
  ADBRIDGE_INLINE R remquo##f(R x, R y, int* quotient) { \
    const double size = fabs(y), part = fmod(fabs(double(x)), 8 * size); \
    const double times = rint(part / size - remainder(part, size) / size); \
    *quotient = times == times ? (int(times) & 7) * (signbit(x) == signbit(y) ? 1 : -1) : 0; \
    return remainder(x, y); \
  } \
  ADBRIDGE_INLINE R scalbln##f(R x, long n) { return ldexp##f(x, int(max(min(n, 9999L), -9999L))); } \
  ADBRIDGE_INLINE R norm##f(int count, const R* parts) { \
    R size = 0; \
    for (int i = 0; i < count; i++) size = hypot(size, parts[i]); \
    return size; \
  } \
  ADBRIDGE_INLINE R rnorm##f(int count, const R* parts) { return 1 / norm##f(count, parts); }
ADBRIDGE_BOTH_WIDTHS(ADBRIDGE_SPECIAL)
ADBRIDGE_INLINE float jn(int n, float x) { return jnf(n, x); }
ADBRIDGE_INLINE float yn(int n, float x) { return ynf(n, x); }
ADBRIDGE_INLINE float frexp(float x, int* exponent) { return frexpf(x, exponent); }
ADBRIDGE_INLINE float remquo(float x, float y, int* quotient) { return remquof(x, y, quotient); }
ADBRIDGE_INLINE float scalbln(float x, long n) { return scalblnf(x, n); }
