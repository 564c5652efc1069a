// What frontends/cuda/inline_ptx.py writes its C++ in.
namespace adbridge::ptx {
// A register's bits under the type that an instruction gives them.
template <class To, class From> To as(From x) {
  if constexpr (__is_same(To, From)) return x;
  else if constexpr (__is_pointer(To) || __is_pointer(From) || (__is_integral(To) && __is_integral(From))) return (To)x;
  else if constexpr (sizeof(To) == sizeof(From)) return __builtin_bit_cast(To, x);
  else if constexpr (sizeof(From) > 2) return __builtin_bit_cast(To, (unsigned short)x);
  else return To(__builtin_bit_cast(unsigned short, x));
}
template <class To, class From> void set(To& target, From x) { target = as<__remove_cv(To)>(x); }

template <class T> T flushed(T x) { return carry(fabs(x) < 0x1p-126f ? copysign(T(0), x) : x, x); }
template <class T> T clamped(T x) { return x > 0 ? fmin(x, T(1)) : T(0); }
// As `cvt` to an integer does, which saturates at any width.
template <class To, class From> To saturated(From x) {
  constexpr bool is_signed = To(-1) < 0;
  constexpr To most = To(~0ull >> (64 - 8 * sizeof(To) + is_signed)), least = is_signed ? -most - 1 : 0;
  if constexpr (__is_integral(From)) return x < 0 ? To(max(long(x), long(least))) : To(min((unsigned long)x, (unsigned long)most));
  else if constexpr (sizeof(To) >= 4) return To(x);
  else return x != x ? To(sizeof(From) == 8 ? 1 << (8 * sizeof(To) - 1) : 0) : saturated<To>(int(x));
}
template <class T> T high_half(T a, T b) {
  if constexpr (sizeof(T) < 8) return T(T(-1) < 0 ? long(a) * b >> 8 * sizeof(T) : (unsigned long)a * b >> 8 * sizeof(T));
  else return T(-1) < 0 ? __mul64hi(a, b) : __umul64hi(a, b);
}
template <class T> T field(T x, unsigned start, unsigned length) {
  constexpr unsigned bits = 8 * sizeof(T);
  start &= 255, length = min(length & 255, bits);
  return length ? T(T((unsigned long)(x >> start) << (bits - length)) >> (bits - length)) : T(0);
}
template <class T> T with_field(T x, T into, unsigned start, unsigned length) {
  const T place = T((T(1) << (length & 255)) - 1) << (start & 255);
  return (into & ~place) | (x << (start & 255) & place);
}
inline unsigned by_table(unsigned a, unsigned b, unsigned c, unsigned table) {
  unsigned found = 0;
  for (int i = 0; i < 8; i++) found |= table >> i & 1 ? (i & 4 ? a : ~a) & (i & 2 ? b : ~b) & (i & 1 ? c : ~c) : 0;
  return found;
}
// The high bit of each choice asks for that byte's sign.
inline unsigned permuted(unsigned a, unsigned b, unsigned choices) {
  unsigned found = __byte_perm(a, b, choices);
  for (int i = 0; i < 4; i++)
    if (choices >> 4 * i & 8) found = found >> 8 * i & 128 ? found | 255u << 8 * i : found & ~(255u << 8 * i);
  return found;
}
}  // namespace adbridge::ptx
