// What device code uses of PyTorch's headers: its 16-bit floats, accumulation types, accessors,
// atomics and macros.
#define TORCH_VERSION_MAJOR 2
#define TORCH_VERSION_MINOR 11
#define C10_HOST_DEVICE __device__
#define C10_DEVICE __device__
#define C10_HOST
#define C10_ALWAYS_INLINE inline
#define C10_RESTRICT __restrict__
#define C10_UNUSED [[maybe_unused]]
#define C10_LIKELY(x) (x)
#define C10_UNLIKELY(x) (x)
#define C10_WARP_SIZE 32
#define C10_LAUNCH_BOUNDS_0
#define C10_LAUNCH_BOUNDS_1(threads) __launch_bounds__(threads)
#define C10_LAUNCH_BOUNDS_2(threads, blocks) __launch_bounds__(threads, blocks)
// PyTorch's macros are whole statements, with or without a semicolon, whatever NDEBUG says.
#define CUDA_KERNEL_ASSERT(...) if (!(__VA_ARGS__)) { ADBRIDGE_ASSERT(#__VA_ARGS__, false); }
#define CUDA_KERNEL_ASSERT_MSG(test, text) if (!(test)) { ADBRIDGE_ASSERT(#test ": " text, false); }
#define CUDA_KERNEL_LOOP_TYPE(i, n, Index) \
  int64_t adbridge_##i = int64_t(blockIdx.x) * blockDim.x + threadIdx.x; \
  for (Index i = adbridge_##i; adbridge_##i < (n); i = adbridge_##i += blockDim.x * gridDim.x)
#define CUDA_KERNEL_LOOP(i, n) CUDA_KERNEL_LOOP_TYPE(i, n, int)

namespace c10 {
// As in PyTorch: two of them give one of them, as does an integer; a float or a double wins.
#define ADBRIDGE_TORCH_OPERATOR(T, op) \
  __device__ inline T operator op(const T& a, const T& b) { return float(a) op float(b); } \
  __device__ inline T& operator op##=(T& a, const T& b) { return a = a op b; } \
  __device__ inline float& operator op##=(float& a, const T& b) { return a op##= float(b); } \
  ADBRIDGE_TORCH_MIXED(T, op, float, float) ADBRIDGE_TORCH_MIXED(T, op, double, double) \
  ADBRIDGE_TORCH_MIXED(T, op, int, T) ADBRIDGE_TORCH_MIXED(T, op, int64_t, T)
#define ADBRIDGE_TORCH_MIXED(T, op, Other, R) \
  __device__ inline R operator op(T a, Other b) { return R(a) op R(b); } \
  __device__ inline R operator op(Other a, T b) { return R(a) op R(b); }
// Without these, two of them could be compared as floats or as CUDA's halves.
#define ADBRIDGE_TORCH_ORDER(T, op) \
  template <class X, std::enable_if_t<std::is_same_v<X, T>, int> = 0> \
  __device__ bool operator op(X a, X b) { return float(a) op float(b); }
#define ADBRIDGE_TORCH_HALF(T, H, name) \
  struct T { \
    H number; \
    struct from_bits_t {}; \
    __device__ static constexpr from_bits_t from_bits() { return {}; } \
    T() = default; \
    __device__ ADBRIDGE_HALF_CONSTANT T(float x) : number(x) {} \
    __device__ T(unsigned short bits, from_bits_t) : number(__ushort_as_##name(bits)) {} \
    __device__ ADBRIDGE_HALF_CONSTANT operator float() const { return number; } \
    /* Templates, since H may be an arithmetic type, and would make other conversions ambiguous. */ \
    template <class X, std::enable_if_t<std::is_same_v<X, H>, int> = 0> __device__ T(X x) : number(x) {} \
    template <class X, std::enable_if_t<std::is_same_v<X, H>, int> = 0> \
    __device__ operator X() const { return number; } \
  }; \
  __device__ inline T operator-(const T& a) { return -float(a); } \
  ADBRIDGE_TORCH_ORDER(T, ==) ADBRIDGE_TORCH_ORDER(T, !=) ADBRIDGE_TORCH_ORDER(T, <) \
  ADBRIDGE_TORCH_ORDER(T, <=) ADBRIDGE_TORCH_ORDER(T, >) ADBRIDGE_TORCH_ORDER(T, >=) \
  ADBRIDGE_TORCH_OPERATOR(T, +) ADBRIDGE_TORCH_OPERATOR(T, -) \
  ADBRIDGE_TORCH_OPERATOR(T, *) ADBRIDGE_TORCH_OPERATOR(T, /)
ADBRIDGE_TORCH_HALF(Half, __half, half)
ADBRIDGE_TORCH_HALF(BFloat16, __nv_bfloat16, bfloat16)

// To adbridge it is a struct of two numbers. A real operand converts to it.
template <class T> struct complex {
  using value_type = T;
  T real_, imag_;
  complex() = default;
  __device__ constexpr complex(T real, T imag = T()) : real_(real), imag_(imag) {}
  __device__ constexpr T real() const { return real_; }
  __device__ constexpr T imag() const { return imag_; }
  __device__ friend complex operator-(complex a) { return {-a.real_, -a.imag_}; }
  __device__ friend complex operator+(complex a, complex b) { return {a.real_ + b.real_, a.imag_ + b.imag_}; }
  __device__ friend complex operator-(complex a, complex b) { return a + -b; }
  __device__ friend complex operator*(complex a, complex b) {
    return {a.real_ * b.real_ - a.imag_ * b.imag_, a.real_ * b.imag_ + a.imag_ * b.real_};
  }
  __device__ friend complex operator/(complex a, complex b) {
    const T size = hypot(b.real_, b.imag_);
    const complex turned = a * complex(b.real_ / size, -b.imag_ / size);
    return {turned.real_ / size, turned.imag_ / size};
  }
  __device__ complex& operator+=(complex b) { return *this = *this + b; }
  __device__ complex& operator-=(complex b) { return *this = *this - b; }
  __device__ complex& operator*=(complex b) { return *this = *this * b; }
  __device__ complex& operator/=(complex b) { return *this = *this / b; }
};

namespace cuda::compat {
using ::abs; using ::ceil; using ::copysign; using ::exp; using ::floor; using ::log; using ::log1p;
using ::max; using ::min; using ::normcdf; using ::pow; using ::rsqrt; using ::sincos; using ::sqrt;
using ::tan; using ::tanh;
}  // namespace cuda::compat
}  // namespace c10
ADBRIDGE_LIMITS_OF(c10::Half, c10::BFloat16)

namespace adbridge {
template <class T> constexpr bool is_torch_half = std::is_same_v<T, c10::Half> || std::is_same_v<T, c10::BFloat16>;
template <class T> constexpr bool is_narrow =
    is_torch_half<T> || std::is_same_v<T, __half> || std::is_same_v<T, __nv_bfloat16>;
#ifdef ADBRIDGE_OWN_HALVES
template <> struct Real<c10::Half> { using type = float; };
template <> struct Real<c10::BFloat16> { using type = float; };
#endif
}  // namespace adbridge

namespace at {
using c10::BFloat16;
using c10::Half;
template <class T> struct OpMathType { using type = std::conditional_t<adbridge::is_narrow<T>, float, T>; };
template <class T> using opmath_type = typename OpMathType<T>::type;
template <class T, bool IS_CUDA> struct AccumulateType {
  using type = std::conditional_t<std::is_integral_v<T> && !std::is_same_v<T, bool>, int64_t,
                                  std::conditional_t<!IS_CUDA && std::is_same_v<T, float>, double, opmath_type<T>>>;
};
template <class T, bool IS_CUDA> using acc_type = typename AccumulateType<T, IS_CUDA>::type;
template <class T> __device__ constexpr T ceil_div(T a, T b) { return (a + b - 1) / b; }
template <class T> __device__ constexpr T round_up(T a, T b) { return ceil_div(a, b) * b; }
template <class T> __device__ bool _isnan(T x) { return x != x; }
template <class T> struct numeric_limits : std::numeric_limits<T> {
  using Limits = std::numeric_limits<T>;
  __device__ static T upper_bound() { return Limits::has_infinity ? Limits::infinity() : Limits::max(); }
  __device__ static T lower_bound() { return Limits::has_infinity ? T(-Limits::infinity()) : Limits::lowest(); }
};

template <class T> struct DefaultPtrTraits { using PtrType = T*; };
template <class T> struct RestrictPtrTraits { using PtrType = T*; };

// frontends/cuda/arguments.py knows these by their fields. Both hold their sizes by value.
template <class T, size_t N, template <class> class Traits = DefaultPtrTraits, class Index = int64_t>
struct TensorAccessor {
  T* adbridge_data;
  Index adbridge_sizes[N], adbridge_strides[N];

  TensorAccessor() = default;
  template <class I> __device__ TensorAccessor(T* data, const I* sizes, const I* strides) : adbridge_data(data) {
    copy(sizes, strides, std::make_index_sequence<N>());
  }
  __device__ T* data() const { return adbridge_data; }
  __device__ Index size(Index axis) const { return adbridge_sizes[axis]; }
  __device__ Index stride(Index axis) const { return adbridge_strides[axis]; }
  __device__ decltype(auto) operator[](Index i) const {
    T* const start = adbridge_data + i * adbridge_strides[0];
    if constexpr (N == 1) return *start;
    else return TensorAccessor<T, N - 1, Traits, Index>(start, adbridge_sizes + 1, adbridge_strides + 1);
  }
  template <class I, size_t... AXIS> __device__ void copy(const I* sizes, const I* strides, std::index_sequence<AXIS...>) {
    ((adbridge_sizes[AXIS] = sizes[AXIS], adbridge_strides[AXIS] = strides[AXIS]), ...);
  }
};
template <class T, size_t N, template <class> class Traits = DefaultPtrTraits, class Index = int64_t>
struct GenericPackedTensorAccessor : TensorAccessor<T, N, Traits, Index> {
  using TensorAccessor<T, N, Traits, Index>::TensorAccessor;
  __device__ GenericPackedTensorAccessor transpose(Index a, Index b) const {
    GenericPackedTensorAccessor other = *this;
    std::swap(other.adbridge_sizes[a], other.adbridge_sizes[b]);
    std::swap(other.adbridge_strides[a], other.adbridge_strides[b]);
    return other;
  }
};
template <class T, size_t N, template <class> class Traits = DefaultPtrTraits>
using PackedTensorAccessor32 = GenericPackedTensorAccessor<T, N, Traits, int32_t>;
template <class T, size_t N, template <class> class Traits = DefaultPtrTraits>
using PackedTensorAccessor64 = GenericPackedTensorAccessor<T, N, Traits, int64_t>;
template <class T, size_t N, template <class> class Traits = DefaultPtrTraits, class Index = int64_t>
using PackedTensorAccessor = GenericPackedTensorAccessor<T, N, Traits, Index>;
namespace cuda {}
namespace native {}
}  // namespace at
namespace torch { using namespace at; }

// The trailing packs let a source's own functions of these names take precedence.
template <class T, class V, class... None> __device__ T gpuAtomicAdd(T* address, V value, None...) {
  if constexpr (adbridge::is_torch_half<T>) return atomicAdd(&address->number, T(value).number);
  else if constexpr (std::is_integral_v<T> && sizeof(T) == 8)
    return atomicAdd((unsigned long long*)address, (unsigned long long)T(value));
  else return atomicAdd(address, T(value));
}
template <class T, class V, class... None> __device__ void gpuAtomicAddNoReturn(T* address, V value, None...) {
  gpuAtomicAdd(address, value);
}
template <class = void> __device__ at::Half atomicAdd(at::Half* to, at::Half x) { return gpuAtomicAdd(to, x); }
template <class = void> __device__ at::BFloat16 atomicAdd(at::BFloat16* to, at::BFloat16 x) { return gpuAtomicAdd(to, x); }
namespace at::native {
template <class T, class Index> __device__ void fastAtomicAdd(T* array, Index at, Index, T value, bool) {
  gpuAtomicAdd(array + at, value);
}
}  // namespace at::native

#define ADBRIDGE_TORCH_SHUFFLE(name, intrinsic) \
  template <class T, class... None> \
  __device__ T name(T value, int by, int width = 32, unsigned mask = ~0u, None...) { \
    return intrinsic(mask, at::opmath_type<T>(value), by, width); \
  }
ADBRIDGE_TORCH_SHUFFLE(WARP_SHFL, __shfl_sync) ADBRIDGE_TORCH_SHUFFLE(WARP_SHFL_UP, __shfl_up_sync)
ADBRIDGE_TORCH_SHUFFLE(WARP_SHFL_DOWN, __shfl_down_sync) ADBRIDGE_TORCH_SHUFFLE(WARP_SHFL_XOR, __shfl_xor_sync)
template <class = void> __device__ unsigned WARP_BALLOT(int vote, unsigned mask = ~0u) { return __ballot_sync(mask, vote); }
template <class = void> __device__ void WARP_SYNC(unsigned mask = ~0u) { __syncwarp(mask); }
template <class = void> __device__ unsigned ACTIVE_MASK() { return __activemask(); }
#ifndef ADBRIDGE_OWN_HALVES  // a class does not deduce as one of CUDA's overloads
template <class T, std::enable_if_t<adbridge::is_torch_half<T>, int> = 0> __device__ T __ldg(const T* address) { return *address; }
#endif
