// What CuPy's kernel strings can use: raw arrays, indexers and complex numbers.
namespace adbridge::strings {
template <class T> struct complex {
  using value_type = T;
  T re, im;
  complex() = default;
  constexpr complex(T real, T imag = 0) : re(real), im(imag) {}
  template <class U> constexpr complex(complex<U> z) : re(z.re), im(z.im) {}
  constexpr T real() const { return re; }
  constexpr T imag() const { return im; }
  void real(T x) { re = x; }
  void imag(T y) { im = y; }

  friend complex operator+(complex a) { return a; }
  friend complex operator-(complex a) { return {-a.re, -a.im}; }
  friend complex operator+(complex a, complex b) { return {a.re + b.re, a.im + b.im}; }
  friend complex operator-(complex a, complex b) { return {a.re - b.re, a.im - b.im}; }
  friend complex operator*(complex a, complex b) { return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re}; }
  friend complex operator/(complex a, complex b) { return a * conj(b / abs(b)) / abs(b); }
  friend complex operator+(complex a, T b) { return {a.re + b, a.im}; }
  friend complex operator-(complex a, T b) { return {a.re - b, a.im}; }
  friend complex operator*(complex a, T b) { return {a.re * b, a.im * b}; }
  friend complex operator/(complex a, T b) { return {a.re / b, a.im / b}; }
  friend complex operator+(T a, complex b) { return b + a; }
  friend complex operator-(T a, complex b) { return -b + a; }
  friend complex operator*(T a, complex b) { return b * a; }
  friend complex operator/(T a, complex b) { return complex(a) / b; }
  friend bool operator==(complex a, complex b) { return a.re == b.re && a.im == b.im; }
  friend bool operator!=(complex a, complex b) { return !(a == b); }
  template <class U> complex& operator+=(U b) { return *this = *this + b; }
  template <class U> complex& operator-=(U b) { return *this = *this - b; }
  template <class U> complex& operator*=(U b) { return *this = *this * b; }
  template <class U> complex& operator/=(U b) { return *this = *this / b; }

  friend complex conj(complex z) { return {z.re, -z.im}; }
  friend T abs(complex z) { return ::hypot(z.re, z.im); }
  friend T arg(complex z) { return ::atan2(z.im, z.re); }
  friend T norm(complex z) { return z.re * z.re + z.im * z.im; }
  friend bool isnan(complex z) { return z.re != z.re || z.im != z.im; }
  friend bool isinf(complex z) { return ::isinf(z.re) || ::isinf(z.im); }
  friend bool isfinite(complex z) { return !isnan(z) && !isinf(z); }
  friend complex exp(complex z) {  // the size alone may overflow, and a zero part must stay zero
    if (z.re == -INFINITY) return {0, 0};
    if (z.re < 80) return complex(::cos(z.im), ::sin(z.im)) * ::exp(z.re);
    const T root = ::exp(z.re / 2), sine = ::sin(z.im) * root * root;
    return {::cos(z.im) * root * root, z.im == 0 && sine != sine ? z.im : sine};
  }
  friend complex log(complex z) { return {::log(abs(z)), arg(z)}; }
  friend complex log10(complex z) { return log(z) * T(M_LOG10E); }
  friend complex sinh(complex z) {
    if (::fabs(z.re) > 80) return z.re > 0 ? halved_exp(z) : -halved_exp(-z);
    return {::sinh(z.re) * ::cos(z.im), ::cosh(z.re) * ::sin(z.im)};
  }
  friend complex cosh(complex z) {
    if (::fabs(z.re) > 80) return halved_exp(z.re > 0 ? z : -z);
    return {::cosh(z.re) * ::cos(z.im), ::sinh(z.re) * ::sin(z.im)};
  }
  friend complex tanh(complex z) {  // by the addition formula, as sinh and cosh overflow
    const T a = ::tanh(z.re), b = ::tan(z.im);
    return complex(a, b) / complex(1, a * b);
  }
  friend complex sin(complex z) { return sinh(z.turned(1)).turned(-1); }
  friend complex cos(complex z) { return cosh(z.turned(1)); }
  friend complex tan(complex z) { return tanh(z.turned(1)).turned(-1); }
  // The inverses, by Kahan's formulas: they do not cancel near 0, and a zero's sign picks the side of a cut.
  friend complex asin(complex z) {
    const complex a = sqrt(T(1) - z), b = sqrt(T(1) + z);
    return {::atan2(z.re, (a * b).re), ::asinh((conj(a) * b).im)};
  }
  friend complex acos(complex z) {
    const complex a = sqrt(T(1) - z), b = sqrt(T(1) + z);
    return {2 * ::atan2(a.re, b.re), ::asinh((a * conj(b)).im)};
  }
  friend complex acosh(complex z) {
    const complex a = sqrt(z - T(1)), b = sqrt(z + T(1));
    return {::asinh((conj(a) * b).re), 2 * ::atan2(a.im, b.re)};
  }
  friend complex atanh(complex z) {  // it is odd, and precise to the right of 0
    const T sign = z.re < 0 ? -1 : 1, x = sign * z.re, gap = ::hypot(1 - x, z.im), rest = ::hypot(1 + x, z.im);
    const T angle = ::atan2(2 * z.im / rest, (1 - x) * ((1 + x) / rest) - z.im * (z.im / rest));
    return {sign * ::log1p(4 * (x / gap) / gap) / 4, angle / 2};
  }
  friend complex asinh(complex z) { return asin(z.turned(1)).turned(-1); }
  friend complex atan(complex z) { return atanh(z.turned(1)).turned(-1); }
  friend complex sqrt(complex z) {
    if (z == complex(0)) return {::sqrt(z.re), ::sqrt(z.im)};
    const T large = ::sqrt((abs(z) + (z.re < 0 ? -z.re : z.re)) / 2), sign = ::copysign(T(1), z.im);
    const T small = z.im / (2 * large);
    return z.re < 0 ? complex(sign * small, sign * large) : complex(large, small);
  }
  friend complex pow(complex z, complex by) {
    // At 0 the logarithm has no value. Up to the second derivative, only these powers are not flat.
    if (z == complex(0) && by.re >= 0)
      return by == complex(0) ? complex(1) : by == complex(1) ? z : by == complex(2) ? z * z : complex(0);
    return exp(by * log(z));
  }

 private:
  static complex halved_exp(complex z) { return exp(z - T(1)) * T(M_E / 2); }
  complex turned(T sign) const { return {-sign * im, sign * re}; }  // times i, or -i
};
template <class T> T real(complex<T> z) { return z.re; }
template <class T> T imag(complex<T> z) { return z.im; }
template <class T> complex<T> polar(T size, T angle = 0) { return {size * ::cos(angle), size * ::sin(angle)}; }

// An array holds numbers of the type `Stored`, two for each complex one. The strings see a `T`.
template <class T> struct Element {
  template <class Stored> static T load(const Stored* array, long at) { return T(array[at]); }
  template <class Stored> static void store(Stored* array, long at, T value) { array[at] = Stored(value); }
  // A strided input. Its derivatives are contiguous, as if it were the `ghost`, which is never read.
  template <class Stored> static T load(const Stored* memory, long at, const Stored* ghost, long place) {
#ifdef ADBRIDGE_DERIVATIVE
    if constexpr (__is_floating_point(T)) return carry(load(memory, at), load(ghost, place));
#endif
    return load(memory, at);
  }
};
template <class T> struct Element<complex<T>> {
  static complex<T> load(const T* array, long at) { return {array[2 * at], array[2 * at + 1]}; }
  static void store(T* array, long at, complex<T> z) { array[2 * at] = z.re, array[2 * at + 1] = z.im; }
  static complex<T> load(const T* memory, long at, const T* ghost, long place) {
    return {Element<T>::load(memory, 2 * at, ghost, 2 * place),
            Element<T>::load(memory, 2 * at + 1, ghost, 2 * place + 1)};
  }
};

template <int N> struct Shape {
  static constexpr int ndim = N;
  ptrdiff_t sizes[N ? N : 1];
  const ptrdiff_t* shape() const { return sizes; }
  ptrdiff_t size() const {
    ptrdiff_t all = 1;
    for (int axis = 0; axis < N; axis++) all *= sizes[axis];
    return all;
  }
};

template <int N> struct Indexer : Shape<N> {
  ptrdiff_t index[N ? N : 1];
  void set(ptrdiff_t flat) {
    for (int axis = N - 1; axis > 0; axis--) index[axis] = flat % this->sizes[axis], flat /= this->sizes[axis];
    index[0] = flat;
  }
  const auto& get() const { return index; }
};

// What a derivative of a maximum sums up: the elements that equal it.
template <class T> struct Ties {
  T sum, count;
};

// `Item` is a reference to an element; or a float, for an input of 16-bit floats.
template <class Item, class Stored, int N> struct Raw : Shape<N> {
  Stored* elements;
  Raw(Shape<N> shape, const void* array) : Shape<N>(shape), elements((Stored*)array) {}
  Item operator[](ptrdiff_t at) const { return elements[at]; }
  template <class Index> Item operator[](const Index (&index)[N ? N : 1]) const {
    ptrdiff_t at = 0;
    for (int axis = 0; axis < N; axis++) at = at * this->sizes[axis] + index[axis];
    return elements[at];
  }
};
}  // namespace adbridge::strings
