// Barriers and warp intrinsics, in terms of the few operations in intrinsics/threads.py.
#define ADBRIDGE_COLLECTIVE extern "C" __attribute__((nothrow, convergent, nomerge))
// The block's barrier. A thread that has ended votes 0.
extern "C" __attribute__((nothrow)) void adbridge_barrier(int vote);
extern "C" __attribute__((nothrow)) int adbridge_votes();
ADBRIDGE_COLLECTIVE void adbridge_syncwarp(unsigned mask);
ADBRIDGE_COLLECTIVE unsigned adbridge_ballot(unsigned mask, int vote);
ADBRIDGE_COLLECTIVE unsigned adbridge_activemask(int site);
// `reader` is a guess at the lane that reads from this one, which speeds up a GPU's reverse sweep.
ADBRIDGE_COLLECTIVE int adbridge_shuffle_i32(unsigned mask, int value, int source, int reader);
ADBRIDGE_COLLECTIVE long adbridge_shuffle_i64(unsigned mask, long value, int source, int reader);
ADBRIDGE_COLLECTIVE float adbridge_shuffle_f32(unsigned mask, float value, int source, int reader);
ADBRIDGE_COLLECTIVE double adbridge_shuffle_f64(unsigned mask, double value, int source, int reader);

namespace adbridge {
inline unsigned block_rank() { return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x; }
inline unsigned block_size() { return blockDim.x * blockDim.y * blockDim.z; }
inline int lane() { return block_rank() % 32; }

// Unrolled, so that legalise/pieces.py can tell which words are floats.
template <size_t START, class T> void shuffle_words(unsigned mask, T& value, int source, int reader) {
  constexpr size_t left = sizeof(T) - START, bytes = alignof(T) >= 8 ? 8 : left < 4 ? left : 4;
  long word = 0;
  memcpy(&word, (char*)&value + START, bytes);
  if constexpr (bytes == 8) word = adbridge_shuffle_i64(mask, word, source, reader);
  else word = unsigned(adbridge_shuffle_i32(mask, word, source, reader));
  memcpy((char*)&value + START, &word, bytes);
  if constexpr (left > bytes) shuffle_words<START + bytes>(mask, value, source, reader);
}

template <class T> T shuffle(unsigned mask, T value, int source, int reader) {
  if constexpr (__is_floating_point(T)) {
    if constexpr (sizeof(T) <= 4) return adbridge_shuffle_f32(mask, value, source, reader);
    else return adbridge_shuffle_f64(mask, value, source, reader);
  } else if constexpr (__is_integral(T) || __is_enum(T)) {
    if constexpr (sizeof(T) <= 4) return T(adbridge_shuffle_i32(mask, int(value), source, reader));
    else return T(adbridge_shuffle_i64(mask, long(value), source, reader));
  } else {
    shuffle_words<0>(mask, value, source, reader);
    return value;
  }
}

// A negative source tells checked mode that the width is not one that CUDA allows.
template <class T> T shuffle_within(int width, unsigned mask, T value, int source, int reader) {
  const bool is_allowed = width > 0 && width <= 32 && !(width & (width - 1));
  return shuffle(mask, value, is_allowed ? source : -1, reader & 31);
}

// Calls `f(lane, its value)` for each lane that takes part.
template <class T, class F> void each_lane(unsigned mask, T value, F f) {
  for (unsigned left = adbridge_ballot(mask, 1); left; left &= left - 1)
    f(__ffs(left) - 1, shuffle(mask, value, __ffs(left) - 1, 0));
}

// CUDA has no overloads for integers narrower than int, so those are promoted.
template <class T, class = void> struct Shuffled { using type = T; };
template <class T> struct Shuffled<T, enable<__is_integral(T) || __is_enum(T)>> { using type = decltype(+T()); };
}  // namespace adbridge

inline void __syncthreads() { adbridge_barrier(1); }
ADBRIDGE_INLINE void __barrier_sync(unsigned id) {
  if (id) adbridge_gpu_only("other", "__barrier_sync with a barrier other than 0");
  __syncthreads();
}
// The first barrier shows the threads that have ended that the block is still at work.
inline int __syncthreads_count(int vote) {
  __syncthreads(), adbridge_barrier(vote != 0);
  return adbridge_votes();
}
inline int __syncthreads_or(int vote) { return __syncthreads_count(vote) != 0; }
inline int __syncthreads_and(int vote) { return __syncthreads_count(!vote) == 0; }

inline void __syncwarp(unsigned mask = ~0u) { adbridge_syncwarp(mask); }
inline unsigned __activemask() { return adbridge_activemask(0); }
inline unsigned __ballot_sync(unsigned mask, int vote) { return adbridge_ballot(mask, vote != 0); }
inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, !vote) == 0; }
inline int __uni_sync(unsigned mask, int vote) { return __all_sync(mask, vote) | !__any_sync(mask, vote); }

// The hardware looks at the lowest five bits of the operand. `at` is the lane within its segment.
#define ADBRIDGE_SHUFFLE(name, source, reader) \
  template <class T, class R = typename adbridge::Shuffled<T>::type, class... None> \
  R name(unsigned mask, T value, int operand, int width = 32, None...) { \
    const int lane = adbridge::lane(), at = lane & (width - 1), by = operand & 31; \
    return adbridge::shuffle_within<R>(width, mask, value, source, reader); \
  }
ADBRIDGE_SHUFFLE(__shfl_sync, lane - at + (by & (width - 1)), lane - at + ((2 * at - by) & (width - 1)))
ADBRIDGE_SHUFFLE(__shfl_up_sync, at >= by ? lane - by : lane, lane + by)
ADBRIDGE_SHUFFLE(__shfl_down_sync, at + by < width ? lane + by : lane, lane - by)
ADBRIDGE_SHUFFLE(__shfl_xor_sync, (lane ^ by) < lane - at + width ? lane ^ by : lane, lane ^ by)

template <class T> unsigned __match_any_sync(unsigned mask, T value) {
  unsigned alike = 0;
  if constexpr (__is_same(T, float)) return __match_any_sync(mask, __float_as_int(value));
  else if constexpr (__is_same(T, double)) return __match_any_sync(mask, __double_as_longlong(value));
  else adbridge::each_lane(mask, value, [&](int lane, T other) { alike |= unsigned(other == value) << lane; });
  return alike;
}
template <class T> unsigned __match_all_sync(unsigned mask, T value, int* all_alike) {
  *all_alike = __match_any_sync(mask, value) == adbridge_ballot(mask, 1);
  return *all_alike ? mask : 0;
}

#define ADBRIDGE_REDUCE(name, combined) \
  template <class T, class R = decltype(+T()), class = adbridge::enable<__is_integral(R) && sizeof(R) == 4>> \
  R __reduce_##name##_sync(unsigned mask, T value) { \
    R a = value; \
    adbridge::each_lane(mask, a, [&](int lane, R b) { a = lane == adbridge::lane() ? a : R(combined); }); \
    return a; \
  }
ADBRIDGE_REDUCE(add, unsigned(a) + b) ADBRIDGE_REDUCE(min, min(a, b)) ADBRIDGE_REDUCE(max, max(a, b))
ADBRIDGE_REDUCE(and, a & b) ADBRIDGE_REDUCE(or, a | b) ADBRIDGE_REDUCE(xor, a ^ b)
