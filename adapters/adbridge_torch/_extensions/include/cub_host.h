// What host code uses of cub. Its sorts and sums of whole arrays are ATen's, and so are differentiated.
#pragma once
namespace adbridge {
// An unsigned integer counts as the signed one with its bits.
template <class T> at::Tensor elements(const T* first, int64_t count) {
  constexpr bool is_wide_integer = std::is_integral_v<T> && sizeof(T) > 1;
  at::ScalarType type = sizeof(T) == 2 ? at::kShort : sizeof(T) == 4 ? at::kInt : at::kLong;
  if constexpr (!is_wide_integer) type = c10::CppTypeToScalarType<T>::value;
  return at::from_blob((void*)first, {count}, at::dtype(type).device(device()));
}
inline void put(void* to, const at::Tensor& x) { copy(to, address_of(x), x.nbytes()); }

// A radix sort is stable, and looks only at some bits, after it has flipped that of the sign.
template <class K> at::Tensor order(const K* first, int64_t count, int low, int high, bool descending) {
  constexpr int BITS = 8 * sizeof(K);
  at::Tensor keys = elements(first, count);
  if constexpr (std::is_integral_v<K>) {
    const int64_t sign = int64_t(uint64_t(std::is_signed_v<K>) << (BITS - 1));
    keys = keys.to(at::kLong).bitwise_xor(sign).bitwise_right_shift(low);
    keys = high - low < 64 ? keys.bitwise_and(int64_t((1ull << (high - low)) - 1)) : keys.bitwise_xor(INT64_MIN);
  } else if (high - low < BITS) {
    refuse("cub::DeviceRadixSort on some bits of floats");
  }
  return keys.argsort(/*stable=*/true, 0, descending);
}
template <class... T> constexpr bool are_numbers = (std::is_arithmetic_v<T> && ...);
}  // namespace adbridge

namespace cub {
#define ADBRIDGE_MOVES(Scope, SCOPE, Move, MOVE) \
  enum Scope##Move##Algorithm { \
    SCOPE##_##MOVE##_DIRECT, SCOPE##_##MOVE##_STRIPED, SCOPE##_##MOVE##_VECTORIZE, SCOPE##_##MOVE##_TRANSPOSE, \
    SCOPE##_##MOVE##_WARP_TRANSPOSE, SCOPE##_##MOVE##_WARP_TRANSPOSE_TIMESLICED };
ADBRIDGE_MOVES(Block, BLOCK, Load, LOAD) ADBRIDGE_MOVES(Block, BLOCK, Store, STORE)
ADBRIDGE_MOVES(Warp, WARP, Load, LOAD) ADBRIDGE_MOVES(Warp, WARP, Store, STORE)
enum BlockReduceAlgorithm { BLOCK_REDUCE_RAKING_COMMUTATIVE_ONLY, BLOCK_REDUCE_RAKING, BLOCK_REDUCE_WARP_REDUCTIONS };
enum BlockScanAlgorithm { BLOCK_SCAN_RAKING, BLOCK_SCAN_RAKING_MEMOIZE, BLOCK_SCAN_WARP_SCANS };
template <class K, class V> struct KeyValuePair { K key; V value; };
// Host code sizes dynamic shared memory by these, so none is smaller than cub's own.
template <class T, int COUNT> struct Collective {
  struct TempStorage { alignas(16) char bytes[sizeof(T) * COUNT + 16]; };
};
template <class T, int COUNT, int HOW> using Moving = Collective<T, HOW >= BLOCK_LOAD_TRANSPOSE ? COUNT + COUNT / 32 : 0>;
template <class T, int X, int N, int HOW = 0, int Y = 1, int Z = 1> struct BlockLoad : Moving<T, X * Y * Z * N, HOW> {};
template <class T, int X, int N, int HOW = 0, int Y = 1, int Z = 1> struct BlockStore : Moving<T, X * Y * Z * N, HOW> {};
template <class T, int N, int HOW = 0, int LANES = 32> struct WarpLoad : Moving<T, LANES * N, HOW> {};
template <class T, int N, int HOW = 0, int LANES = 32> struct WarpStore : Moving<T, LANES * N, HOW> {};
template <class T, int X, int = 0, int Y = 1, int Z = 1> struct BlockReduce : Collective<T, 3 * X * Y * Z + 64> {};
template <class T, int X, int = 0, int Y = 1, int Z = 1> struct BlockScan : Collective<T, 3 * X * Y * Z + 64> {};
template <class T, int LANES = 32> struct WarpReduce : Collective<T, LANES & (LANES - 1) ? 2 * LANES : 0> {};
template <class T, int LANES = 32> struct WarpScan : WarpReduce<T, LANES> {};

template <class T> struct DoubleBuffer {
  T* d_buffers[2];
  int selector = 0;
  DoubleBuffer(T* current = nullptr, T* alternate = nullptr) : d_buffers{current, alternate} {}
  T* Current() { return d_buffers[selector]; }
  T* Alternate() { return d_buffers[selector ^ 1]; }
};

// A call with no storage only asks how much it needs.
#define ADBRIDGE_WITH_STORAGE(...) \
  if (!storage) bytes = 1; \
  else if (count > 0) { __VA_ARGS__; } \
  return cudaSuccess
#define ADBRIDGE_REFUSED(Owner, name) \
  template <class... A> static cudaError_t name(void*, size_t&, A...) { adbridge::refuse("cub::" #Owner "::" #name); }
#define ADBRIDGE_BITS int64_t count, int low = 0, int high = 8 * sizeof(K), cudaStream_t = nullptr
#define ADBRIDGE_SORTS(Pairs, Keys, descending) \
  template <class K, class V> requires adbridge::are_numbers<K, V> \
  static cudaError_t Pairs(void* storage, size_t& bytes, const K* keys, K* keys_out, const V* values, V* values_out, ADBRIDGE_BITS) { \
    ADBRIDGE_WITH_STORAGE( \
        const at::Tensor order = adbridge::order(keys, count, low, high, descending); \
        if (values) adbridge::put(values_out, adbridge::elements(values, count).index_select(0, order)); \
        adbridge::put(keys_out, adbridge::elements(keys, count).index_select(0, order))); \
  } \
  template <class K, class V> \
  static cudaError_t Pairs(void* storage, size_t& bytes, DoubleBuffer<K>& keys, DoubleBuffer<V>& values, ADBRIDGE_BITS) { \
    Pairs(storage, bytes, keys.Current(), keys.Alternate(), values.Current(), values.Alternate(), count, low, high); \
    ADBRIDGE_WITH_STORAGE(keys.selector ^= 1, values.selector ^= 1); \
  } \
  template <class K> static cudaError_t Keys(void* storage, size_t& bytes, const K* keys, K* keys_out, ADBRIDGE_BITS) { \
    return Pairs(storage, bytes, keys, keys_out, (K*)nullptr, (K*)nullptr, count, low, high); \
  } \
  template <class K> static cudaError_t Keys(void* storage, size_t& bytes, DoubleBuffer<K>& keys, ADBRIDGE_BITS) { \
    DoubleBuffer<K> none; \
    return Pairs(storage, bytes, keys, none, count, low, high); \
  } \
  static cudaError_t Pairs(...) { adbridge::refuse("cub::DeviceRadixSort::" #Pairs " on anything but numbers"); }
struct DeviceRadixSort {
  ADBRIDGE_SORTS(SortPairs, SortKeys, false)
  ADBRIDGE_SORTS(SortPairsDescending, SortKeysDescending, true)
};

#define ADBRIDGE_SUMS(name, skipped) \
  template <class In, class Out> \
  static cudaError_t name(void* storage, size_t& bytes, In in, Out out, int64_t count, cudaStream_t = nullptr) { \
    if constexpr (std::is_pointer_v<In> && std::is_pointer_v<Out> && \
                  adbridge::are_numbers<std::remove_pointer_t<In>, std::remove_pointer_t<Out>>) { \
      ADBRIDGE_WITH_STORAGE( \
          const at::Tensor terms = at::constant_pad_nd(adbridge::elements(in, count), {skipped, -skipped}); \
          adbridge::put(out, terms.cumsum(0).to(adbridge::elements(out, count).scalar_type()))); \
    } else adbridge::refuse("cub::DeviceScan::" #name " on anything but arrays of numbers"); \
  }
struct DeviceScan {
  ADBRIDGE_SUMS(InclusiveSum, 0) ADBRIDGE_SUMS(ExclusiveSum, 1)
  ADBRIDGE_REFUSED(DeviceScan, InclusiveScan) ADBRIDGE_REFUSED(DeviceScan, ExclusiveScan)
  ADBRIDGE_REFUSED(DeviceScan, InclusiveSumByKey) ADBRIDGE_REFUSED(DeviceScan, ExclusiveSumByKey)
  ADBRIDGE_REFUSED(DeviceScan, InclusiveScanByKey) ADBRIDGE_REFUSED(DeviceScan, ExclusiveScanByKey)
};
}  // namespace cub
