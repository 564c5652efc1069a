// Cooperative groups: cooperative_groups.h, with its reduce.h, scan.h and memcpy_async.h.
namespace cooperative_groups {
// Any group whose threads can wait for each other: a block, or some lanes of one warp.
class thread_group {
 public:
  explicit thread_group(unsigned mask) : lanes(mask) {}
  void sync() const { lanes ? __syncwarp(lanes) : __syncthreads(); }
  unsigned long long num_threads() const { return lanes ? __popc(lanes) : adbridge::block_size(); }
  unsigned long long size() const { return num_threads(); }
  unsigned long long thread_rank() const {
    return lanes ? __popc(lanes & ((1u << adbridge::lane()) - 1)) : adbridge::block_rank();
  }
  unsigned lanes;  // 0 for the whole block
};

struct thread_block : thread_group {
  thread_block() : thread_group(0) {}
  static void sync() { __syncthreads(); }
  static unsigned num_threads() { return adbridge::block_size(); }
  static unsigned size() { return num_threads(); }
  static unsigned thread_rank() { return adbridge::block_rank(); }
  static dim3 group_index() { return blockIdx; }
  static dim3 thread_index() { return threadIdx; }
  static dim3 dim_threads() { return blockDim; }
  static dim3 group_dim() { return blockDim; }
  struct arrival_token {};
  arrival_token barrier_arrive() const { return {}; }
  void barrier_wait(arrival_token&&) const { sync(); }
};
template <unsigned = 1024, unsigned = 1024> struct block_tile_memory {};
template <class... Memory> thread_block this_thread_block(Memory&...) { return {}; }

struct grid_group {
  using Count = unsigned long long;
  // The vote is FOR_THE_GRID of intrinsics/threads.py.
  void sync() const { [[clang::nomerge]] adbridge_barrier(1 << 11); }
  struct arrival_token {};
  arrival_token barrier_arrive() const { return {}; }
  void barrier_wait(arrival_token&&) const { sync(); }
  bool is_valid() const { return true; }  // a kernel that synchronises its grid is launched so
  static Count num_blocks() { return Count(gridDim.x) * gridDim.y * gridDim.z; }
  static Count block_rank() { return (Count(blockIdx.z) * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x; }
  static Count num_threads() { return num_blocks() * adbridge::block_size(); }
  static Count size() { return num_threads(); }
  static Count thread_rank() { return block_rank() * adbridge::block_size() + adbridge::block_rank(); }
  static dim3 block_index() { return blockIdx; }
  static dim3 dim_blocks() { return gridDim; }
  static dim3 group_dim() { return gridDim; }
  static dim3 dim_threads() { return {gridDim.x * blockDim.x, gridDim.y * blockDim.y, gridDim.z * blockDim.z}; }
  static dim3 thread_index() {
    return {blockIdx.x * blockDim.x + threadIdx.x, blockIdx.y * blockDim.y + threadIdx.y,
            blockIdx.z * blockDim.z + threadIdx.z};
  }
};
inline grid_group this_grid() { return {}; }

namespace details {
// What tiles and coalesced groups share. `Self` turns a mask of lanes into one of ranks.
template <class Self> struct lane_group : thread_group {
  lane_group(unsigned mask, unsigned rank, unsigned count) : thread_group(mask), place(rank), siblings(count) {}
  void sync() const { __syncwarp(lanes); }
  unsigned meta_group_rank() const { return place; }
  unsigned meta_group_size() const { return siblings; }
  int any(int vote) const { return __any_sync(lanes, vote); }
  int all(int vote) const { return __all_sync(lanes, vote); }
  unsigned ballot(int vote) const { return ranks(__ballot_sync(lanes, vote)); }
  template <class T> unsigned match_any(T value) const { return ranks(__match_any_sync(lanes, value)); }
  template <class T> unsigned match_all(T value, int& alike) const {
    return ranks(__match_all_sync(lanes, value, &alike));
  }
  unsigned ranks(unsigned mask) const { return static_cast<const Self*>(this)->as_ranks(mask); }
  unsigned place, siblings;
};
}  // namespace details

struct coalesced_group : details::lane_group<coalesced_group> {
  explicit coalesced_group(unsigned mask, unsigned rank = 0, unsigned count = 1) : lane_group(mask, rank, count) {}
  unsigned num_threads() const { return __popc(lanes); }
  unsigned size() const { return num_threads(); }
  unsigned thread_rank() const { return __popc(lanes & ((1u << adbridge::lane()) - 1)); }
  template <class T> T shfl(T value, unsigned rank) const {
    return adbridge::shuffle(lanes, value, rank < size() ? lane_of(rank) : adbridge::lane(), 0);
  }
  template <class T> T shfl_up(T value, unsigned by) const { return shfl(value, thread_rank() - by); }
  template <class T> T shfl_down(T value, unsigned by) const { return shfl(value, thread_rank() + by); }
  int lane_of(unsigned rank) const {
    unsigned left = lanes;
    while (rank--) left &= left - 1;
    return __ffs(left) - 1;
  }
  unsigned as_ranks(unsigned mask) const {
    unsigned packed = 0;
    for (unsigned left = lanes, rank = 0; left; left &= left - 1, rank++)
      packed |= unsigned((mask & left & -left) != 0) << rank;
    return packed;
  }
};
inline coalesced_group coalesced_threads() { return coalesced_group(__activemask()); }

template <unsigned N, class Parent = void> struct thread_block_tile : thread_block_tile<N> {
  using thread_block_tile<N>::thread_block_tile;
};
template <unsigned N> struct thread_block_tile<N, void> : details::lane_group<thread_block_tile<N>> {
  static_assert(N && !(N & (N - 1)), "a tile's size must be a power of two");
  static_assert(N <= 32, "adbridge has no tiles wider than a warp. Use the thread_block, or tiles of 32");
  thread_block_tile(unsigned rank, unsigned count)
      : details::lane_group<thread_block_tile>(~0u >> (32 - N) << (adbridge::lane() & -N), rank, count) {}
  static constexpr unsigned num_threads() { return N; }
  static constexpr unsigned size() { return N; }
  static unsigned thread_rank() { return adbridge::block_rank() % N; }
  template <class T> T shfl(T value, int rank) const { return __shfl_sync<T, T>(this->lanes, value, rank, N); }
  template <class T> T shfl_up(T value, unsigned by) const { return __shfl_up_sync<T, T>(this->lanes, value, by, N); }
  template <class T> T shfl_down(T value, unsigned by) const { return __shfl_down_sync<T, T>(this->lanes, value, by, N); }
  template <class T> T shfl_xor(T value, unsigned by) const { return __shfl_xor_sync<T, T>(this->lanes, value, by, N); }
  unsigned as_ranks(unsigned mask) const { return mask >> (adbridge::lane() & -N); }
};
inline thread_block_tile<1> this_thread() { return {0, 1}; }

template <unsigned N, class Parent> thread_block_tile<N, Parent> tiled_partition(const Parent& parent) {
  return {unsigned(parent.thread_rank() / N), unsigned((parent.size() + N - 1) / N)};
}
inline coalesced_group tiled_partition(const thread_group& parent, unsigned size) {
  const unsigned tile = parent.thread_rank() / size, count = (parent.size() + size - 1) / size;
  const unsigned in_warp = min(32u, adbridge::block_size() - (adbridge::block_rank() & -32));
  unsigned mask = 0, rank = parent.lanes ? 0 : adbridge::block_rank() & -32;
  for (unsigned left = parent.lanes ? parent.lanes : ~0u >> (32 - in_warp); left; left &= left - 1)
    mask |= rank++ / size == tile ? left & -left : 0;
  return coalesced_group(mask, tile, count);
}
template <class G> coalesced_group binary_partition(const G& group, bool vote) {
  const unsigned voted = __ballot_sync(group.lanes, vote);
  return coalesced_group(vote ? voted : group.lanes & ~voted, vote, 2);
}
template <class G, class Label> coalesced_group labeled_partition(const G& group, Label label) {
  const unsigned alike = __match_any_sync(group.lanes, (unsigned long)label), first = alike & -alike;
  const unsigned leaders = __ballot_sync(group.lanes, first >> adbridge::lane() & 1);
  return coalesced_group(alike, __popc(leaders & (first - 1)), __popc(leaders));
}

template <class G> void sync(const G& group) { group.sync(); }
template <class G> void synchronize(const G& group) { group.sync(); }
template <class G> auto thread_rank(const G& group) { return group.thread_rank(); }
template <class G> auto group_size(const G& group) { return group.size(); }
template <class G, class F, class... A> void invoke_one(const G& group, F&& f, A&&... a) {
  if (group.thread_rank() == 0) f(static_cast<A&&>(a)...);
}
template <class G, class F, class... A> auto invoke_one_broadcast(const G& group, F&& f, A&&... a) {
  decltype(f(static_cast<A&&>(a)...)) result{};
  if (group.thread_rank() == 0) result = f(static_cast<A&&>(a)...);
  return group.shfl(result, 0);
}

#define ADBRIDGE_FUNCTOR(name, formula) \
  template <class T> struct name { T operator()(T a, T b) const { return formula; } };
ADBRIDGE_FUNCTOR(plus, a + b) ADBRIDGE_FUNCTOR(less, b < a ? b : a) ADBRIDGE_FUNCTOR(greater, a < b ? b : a)
ADBRIDGE_FUNCTOR(bit_and, a & b) ADBRIDGE_FUNCTOR(bit_or, a | b) ADBRIDGE_FUNCTOR(bit_xor, a ^ b)

template <class G, class T, class F = plus<T>> T inclusive_scan(const G& group, T value, F f = F()) {
  for (unsigned by = 1; by < group.size(); by *= 2) {
    const T before = group.shfl_up(value, by);
    if (group.thread_rank() >= by) value = f(before, value);
  }
  return value;
}
template <class G, class T, class F = plus<T>> T exclusive_scan(const G& group, T value, F f = F()) {
  const T before = group.shfl_up(inclusive_scan(group, value, f), 1);
  return group.thread_rank() ? before : T();
}
template <class T, class F> T reduce(const coalesced_group& group, T value, F f) {
  return group.shfl(inclusive_scan(group, value, f), group.size() - 1);
}
// All lanes combine in the same order, so that they agree on which of two equal values won.
template <unsigned N, class T, class F> T reduce(const thread_block_tile<N>& group, T value, F f) {
  for (unsigned by = N / 2; by; by /= 2) {
    const T other = group.shfl_xor(value, by);
    value = group.thread_rank() & by ? T(f(other, value)) : T(f(value, other));
  }
  return value;
}

// The copy is done at once; `wait` shows it to the rest of the group.
template <class G, class T> void memcpy_async(const G& group, T* to, size_t room, const T* from, size_t count) {
  for (size_t i = group.thread_rank(); i < min(room, count); i += group.size()) to[i] = from[i];
}
template <class G, class T> void memcpy_async(const G& group, T* to, const T* from, size_t bytes) {
  memcpy_async(group, to, bytes / sizeof(T), from, bytes / sizeof(T));
}
template <class G> void wait(const G& group) { group.sync(); }
template <unsigned, class G> void wait_prior(const G& group) { group.sync(); }
}  // namespace cooperative_groups
