// What kernels written in Python use: their arrays, and the parts of CuPy's headers that its code names.
namespace adbridge::python {
// A kernel's parameter. It is set as an accessor is, and its strides count elements.
template <class T, int N, class Index> struct Array {
  T* adbridge_data;
  Index adbridge_sizes[N ? N : 1], adbridge_strides[N ? N : 1];

  // None is negative, which spares the tests for an index that counts from the end.
  __device__ static long long widened(Index n) { return sizeof n == 4 ? (long long)(unsigned)n : n; }
  __device__ long long size(int axis) const { return widened(adbridge_sizes[axis]); }
  __device__ long long stride(int axis) const { return widened(adbridge_strides[axis]); }
  template <int AXIS = 0> __device__ long long size() const {
    if constexpr (AXIS == N) return 1;
    else return size(AXIS) * size<AXIS + 1>();
  }
};

#ifndef __CUDACC_RTC__
// Numba's atomic maximum or minimum of floats. Unless it `SKIPS_NAN`, a NaN in memory stays.
template <bool IS_MAX, bool SKIPS_NAN, class T> T offer(T* address, T value) {
  using Bits = typename Nth<sizeof(T) == 8, unsigned, unsigned long long>::type;
  for (Bits old = *(Bits*)address;;) {
    const T now = __builtin_bit_cast(T, old);
    T best = value;
    if constexpr (SKIPS_NAN) best = IS_MAX ? ::fmax(now, value) : ::fmin(now, value);
    else if (!(IS_MAX ? value > now : value < now)) return now;
    const Bits expected = old;
    if ((old = atomicCAS((Bits*)address, old, __builtin_bit_cast(Bits, best))) == expected) return now;
  }
}
#endif

namespace cupy {
namespace STD {
template <class... T> struct tuple {};
template <class T, class... Rest> struct tuple<T, Rest...> {
  T head;
  tuple<Rest...> rest;
  template <class U, class... Others> __device__ operator tuple<U, Others...>() const { return {U(head), rest}; }
};
template <class A, class B> using pair = tuple<A, B>;
__device__ inline tuple<> make_tuple() { return {}; }
template <class T, class... Rest> __device__ tuple<T, Rest...> make_tuple(T head, Rest... rest) {
  return {head, STD::make_tuple(rest...)};
}
template <class A, class B> __device__ pair<A, B> make_pair(A a, B b) { return STD::make_tuple(a, b); }
template <int I, class... T> __device__ auto get(const tuple<T...>& it) {
  if constexpr (I < 0) return STD::get<I + int(sizeof...(T))>(it);
  else if constexpr (I == 0) return it.head;
  else return STD::get<I - 1>(it.rest);
}
}  // namespace STD

// An array's 16-bit float. All arithmetic is in float32.
template <class T> struct Narrow {
  T value;
  Narrow() = default;
  __device__ Narrow(float x) : value(x) {}
  __device__ operator float() const { return value; }
  friend __device__ float atomicAdd(Narrow* to, float term) { return atomicAdd(&to->value, T(term)); }
};

template <int> struct Dim {};

template <class T, int N, bool IS_CONTIGUOUS, bool HAS_SHORT_INDICES> struct CArray {
  using Index = typename Nth<HAS_SHORT_INDICES, long, int>::type;
  using iterator = T*;
  Array<T, N, Index> own;

  CArray() = default;
  template <class U> __device__ CArray(const Array<U, N, Index>& given) : own{(T*)given.adbridge_data} {
    copy<0>(given);
  }
  template <int SKIPPED, int AXIS = 0, class Other> __device__ void copy(const Other& from) {
    if constexpr (AXIS < N) {
      own.adbridge_sizes[AXIS] = from.adbridge_sizes[SKIPPED + AXIS];
      own.adbridge_strides[AXIS] = from.adbridge_strides[SKIPPED + AXIS];
      copy<SKIPPED, AXIS + 1>(from);
    }
  }

  __device__ long long size() const { return own.size(); }
  __device__ const Index* shape() const { return own.adbridge_sizes; }
  template <int AXIS = 0, class... A> __device__ auto get_shape(A... found) const {
    if constexpr (AXIS == N) return STD::make_tuple(found...);
    else return get_shape<AXIS + 1>(found..., ptrdiff_t(own.size(AXIS)));
  }
  template <int AXIS = 0, class... A> __device__ auto get_strides(A... found) const {
    if constexpr (AXIS == N) return STD::make_tuple(found...);
    else return get_strides<AXIS + 1>(found..., ptrdiff_t(own.stride(AXIS) * sizeof(T)));
  }
  __device__ T* begin_ptr() const { return own.adbridge_data; }
  __device__ T* end_ptr() const { return own.adbridge_data + size(); }

  template <int AXIS = 0, class... I> __device__ Index offset(const STD::tuple<I...>& at) const {
    if constexpr (AXIS == sizeof...(I)) return 0;
    else return Index(STD::get<AXIS>(at)) * own.adbridge_strides[AXIS] + offset<AXIS + 1>(at);
  }
  __device__ T& operator[](ptrdiff_t i) const { return own.adbridge_data[N ? i * own.stride(0) : 0]; }
  template <class Tuple> __device__ T& _indexing(const Tuple& at) const { return own.adbridge_data[offset(at)]; }
  template <class Tuple, int COUNT> __device__ auto _slicing(const Tuple& at, Dim<COUNT>) const {
    CArray<T, N - COUNT, IS_CONTIGUOUS, HAS_SHORT_INDICES> part;
    part.own.adbridge_data = own.adbridge_data + offset(at), part.template copy<COUNT>(own);
    return part;
  }
  __device__ auto _slicing(Index i) const { return _slicing(STD::make_tuple(i), Dim<1>()); }
};

// Python's rounding. CuPy gives 0 for an integer divided by 0.
template <class T> __device__ T _floor_divide(T a, T b) {
  if constexpr (T(0.5) != 0) return floor(a / b);
  else return b ? a / b - ((a < 0) != (b < 0) && a % b) : 0;
}
}  // namespace cupy
}  // namespace adbridge::python
