// The intrinsics that take a word as two 16-bit or four 8-bit integers.
namespace adbridge {
template <class Part> int part_of(unsigned word, int i) { return Part(word >> 8 * sizeof(Part) * i); }
template <class Part, class F> unsigned by_parts(unsigned a, unsigned b, F f) {
  constexpr int bits = 8 * sizeof(Part);
  unsigned word = 0;
  for (int i = 0; i < 32 / bits; i++)
    word |= (unsigned(f(part_of<Part>(a, i), part_of<Part>(b, i))) & ((1u << bits) - 1)) << bits * i;
  return word;
}
template <class Part> int saturated(int x) {
  constexpr int count = 1 << 8 * sizeof(Part), least = Part(-1) < 0 ? -count / 2 : 0;
  return max(least, min(x, least + count - 1));
}
template <class Part> unsigned distance(unsigned a, unsigned b) {
  unsigned sum = 0;
  for (int i = 0; i < int(4 / sizeof(Part)); i++) sum += abs(part_of<Part>(a, i) - part_of<Part>(b, i));
  return sum;
}
template <class A, class B> unsigned dot(unsigned a, unsigned b, unsigned sum) {
  for (int i = 0; i < int(4 / sizeof(A)); i++) sum += part_of<A>(a, i) * part_of<B>(b, i);
  return sum;
}
}  // namespace adbridge

#define ADBRIDGE_PACKED(name, Part, formula) \
  ADBRIDGE_INLINE unsigned __v##name(unsigned x, unsigned y) { \
    return adbridge::by_parts<Part>(x, y, [](int a, int b) { return formula; }); \
  }
#define ADBRIDGE_PACKED_ORDER(name, Part, op) \
  ADBRIDGE_PACKED(cmp##name, Part, -(a op b)) ADBRIDGE_PACKED(set##name, Part, a op b)
// `s` is the letter for the sign, and `n` the number of parts.
#define ADBRIDGE_PACKED_SIGN(s, n, Part) \
  ADBRIDGE_PACKED(absdiff##s##n, Part, abs(a - b)) ADBRIDGE_PACKED(avg##s##n, Part, (a + b + (a + b >= 0)) >> 1) \
  ADBRIDGE_PACKED(max##s##n, Part, max(a, b)) ADBRIDGE_PACKED(min##s##n, Part, min(a, b)) \
  ADBRIDGE_PACKED_ORDER(ge##s##n, Part, >=) ADBRIDGE_PACKED_ORDER(gt##s##n, Part, >) \
  ADBRIDGE_PACKED_ORDER(le##s##n, Part, <=) ADBRIDGE_PACKED_ORDER(lt##s##n, Part, <) \
  ADBRIDGE_INLINE unsigned __vsad##s##n(unsigned a, unsigned b) { return adbridge::distance<Part>(a, b); }
#define ADBRIDGE_PACKED_WIDTH(n, S, U) \
  ADBRIDGE_PACKED_SIGN(s, n, S) ADBRIDGE_PACKED_SIGN(u, n, U) \
  ADBRIDGE_PACKED(add##n, U, a + b) ADBRIDGE_PACKED(sub##n, U, a - b) ADBRIDGE_PACKED(haddu##n, U, (a + b) >> 1) \
  ADBRIDGE_PACKED(addss##n, S, adbridge::saturated<S>(a + b)) ADBRIDGE_PACKED(subss##n, S, adbridge::saturated<S>(a - b)) \
  ADBRIDGE_PACKED(addus##n, U, adbridge::saturated<U>(a + b)) ADBRIDGE_PACKED(subus##n, U, adbridge::saturated<U>(a - b)) \
  ADBRIDGE_PACKED_ORDER(eq##n, U, ==) ADBRIDGE_PACKED_ORDER(ne##n, U, !=) \
  ADBRIDGE_INLINE unsigned __vneg##n(unsigned a) { return __vsub##n(0, a); } \
  ADBRIDGE_INLINE unsigned __vnegss##n(unsigned a) { return __vsubss##n(0, a); } \
  ADBRIDGE_INLINE unsigned __vabs##n(unsigned a) { return __vabsdiffs##n(a, 0); } \
  ADBRIDGE_INLINE unsigned __vabsss##n(unsigned a) { return __vmaxs##n(a, __vnegss##n(a)); }
ADBRIDGE_PACKED_WIDTH(2, short, unsigned short) ADBRIDGE_PACKED_WIDTH(4, signed char, unsigned char)

#define ADBRIDGE_DOTS(T, Short, Byte, Shorts, Bytes) \
  ADBRIDGE_INLINE T __dp4a(T a, T b, T c) { return adbridge::dot<Byte, Byte>(a, b, c); } \
  ADBRIDGE_INLINE T __dp2a_lo(T a, T b, T c) { return adbridge::dot<Short, Byte>(a, b, c); } \
  ADBRIDGE_INLINE T __dp2a_hi(T a, T b, T c) { return adbridge::dot<Short, Byte>(a, unsigned(b) >> 16, c); } \
  ADBRIDGE_INLINE T __dp4a(Bytes a, Bytes b, T c) { return __dp4a(__builtin_bit_cast(T, a), __builtin_bit_cast(T, b), c); } \
  ADBRIDGE_INLINE T __dp2a_lo(Shorts a, Bytes b, T c) { return __dp2a_lo(__builtin_bit_cast(T, a), __builtin_bit_cast(T, b), c); } \
  ADBRIDGE_INLINE T __dp2a_hi(Shorts a, Bytes b, T c) { return __dp2a_hi(__builtin_bit_cast(T, a), __builtin_bit_cast(T, b), c); }
ADBRIDGE_DOTS(int, short, signed char, short2, char4)
ADBRIDGE_DOTS(unsigned, unsigned short, unsigned char, ushort2, uchar4)
