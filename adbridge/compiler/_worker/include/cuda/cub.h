// cub's warp and block collectives: reduce, scan, load and store. The choice of algorithm changes
// only the order of a sum, but for the striped loads and stores. No TempStorage is larger than cub's.
#define CUB_VERSION 200800
#define CUB_PTX_WARP_THREADS 32
#define CUB_MAX(a, b) ((b) > (a) ? (b) : (a))
#define CUB_MIN(a, b) ((b) < (a) ? (b) : (a))

namespace cub {
struct NullType {};
template <class T> struct Uninitialized {
  alignas(T) char bytes[sizeof(T)];
  T& Alias() { return reinterpret_cast<T&>(bytes); }
};
template <class K, class V> struct KeyValuePair {
  using Key = K;
  using Value = V;
  K key;
  V value;
  KeyValuePair() = default;
  KeyValuePair(const K& key, const V& value) : key(key), value(value) {}
};
struct ArgMax {
  template <class P> P operator()(const P& a, const P& b) const {
    return b.value > a.value || (a.value == b.value && b.key < a.key) ? b : a;
  }
};
struct ArgMin {
  template <class P> P operator()(const P& a, const P& b) const {
    return b.value < a.value || (a.value == b.value && b.key < a.key) ? b : a;
  }
};
ADBRIDGE_CUB_FUNCTORS

inline unsigned LaneId() { return adbridge::lane(); }
template <int WIDTH, class T> T ShuffleIndex(T x, int source, unsigned mask) {
  return __shfl_sync<T, T>(mask, x, source, WIDTH);
}
template <int WIDTH, class T> T ShuffleUp(T x, int by, int first, unsigned mask) {
  return __shfl_up_sync<T, T>(mask, x, adbridge::lane() % WIDTH - by < first ? 0 : by, WIDTH);
}
template <int WIDTH, class T> T ShuffleDown(T x, int by, int last, unsigned mask) {
  return __shfl_down_sync<T, T>(mask, x, adbridge::lane() % WIDTH + by > last ? 0 : by, WIDTH);
}

namespace detail {
// Neighbouring lanes that work together. Where N is not a power of two, a warp has one such group.
struct Lanes {
  explicit Lanes(int count, bool repeats = false)
      : count(count), rank(repeats ? adbridge::lane() % count : adbridge::lane()),
        first(adbridge::lane() - rank), mask(~0u >> (32 - count) << first) {}
  template <int N> static Lanes of() { return Lanes(N, !(N & (N - 1))); }
  template <class T> T from(T x, int source, int reader = 0) const {
    const bool exists = source >= 0 && source < count;
    return adbridge::shuffle(mask, x, first + (exists ? source : rank), (first + reader) & 31);
  }
  template <class T> T before(T x, int by = 1) const { return from(x, rank - by, rank + by); }
  // Each lane gets the result for itself and those after it, up to `end`.
  template <class T, class F> T reduce(T x, F f, int end) const {
    for (int by = 1; by < count; by *= 2) {
      const T after = from(x, rank + by, rank - by);
      if (rank + by < min(end, count)) x = f(x, after);
    }
    return x;
  }
  template <class T, class F> T scan(T x, F f) const {
    for (int by = 1; by < count; by *= 2) {
      const T earlier = before(x, by);
      if (rank >= by) x = f(earlier, x);
    }
    return x;
  }
  const int count, rank, first;
  const unsigned mask;
};

// What a block's collective needs: its warps' totals, in the caller's storage or in its own.
template <class T, int THREADS, int MORE> struct Collective {
  static constexpr int WARPS = (THREADS + 31) / 32;
  struct TempStorage { Uninitialized<T> totals[WARPS + MORE]; };
  static TempStorage& own() { __shared__ TempStorage storage; return storage; }
  Collective() : storage(own()) {}
  Collective(TempStorage& storage) : storage(storage) {}
  T& total(int at) const { return storage.totals[at].Alias(); }
  TempStorage& storage;
  const int rank = adbridge::block_rank(), warp = rank / 32;
  const Lanes lanes{THREADS % 32 ? min(32, THREADS - 32 * warp) : 32};
};

template <class T, int N, class F> T fold(T (&items)[N], F f) {
  T result = items[0];
  for (int i = 1; i < N; i++) result = f(result, items[i]);
  return result;
}
}  // namespace detail

template <class T, int N = 32, int = 0> struct WarpReduce {
  struct TempStorage { char unused; };
  WarpReduce(TempStorage&) {}
  template <class F> T Reduce(T x, F f, int valid = N) { return lanes.reduce(x, f, valid); }
  template <int K, class F> T Reduce(T (&items)[K], F f) { return Reduce(detail::fold(items, f), f); }
  template <class X, class... A> T Sum(X&& x, A... valid) { return Reduce(x, cub::Sum(), valid...); }
  template <class X, class... A> T Max(X&& x, A... valid) { return Reduce(x, cub::Max(), valid...); }
  template <class X, class... A> T Min(X&& x, A... valid) { return Reduce(x, cub::Min(), valid...); }
  template <class Flag, class F> T HeadSegmentedReduce(T x, Flag head, F f) { return until(votes(head) >> 1, x, f); }
  template <class Flag, class F> T TailSegmentedReduce(T x, Flag tail, F f) { return until(votes(tail), x, f); }
  template <class Flag> T HeadSegmentedSum(T x, Flag head) { return HeadSegmentedReduce(x, head, cub::Sum()); }
  template <class Flag> T TailSegmentedSum(T x, Flag tail) { return TailSegmentedReduce(x, tail, cub::Sum()); }

 private:
  unsigned votes(bool flag) const { return __ballot_sync(lanes.mask, flag) >> lanes.first; }
  template <class F> T until(unsigned tails, T x, F f) {
    const unsigned ahead = tails >> lanes.rank;
    return Reduce(x, f, ahead ? lanes.rank + __ffs(ahead) : N);
  }
  const detail::Lanes lanes = detail::Lanes::of<N>();
};

template <class T, int N = 32, int = 0> struct WarpScan {
  struct TempStorage { char unused; };
  WarpScan(TempStorage&) {}
  T Broadcast(T x, unsigned source) { return lanes.from(x, source); }
  // `total` is optional, and does not include `initial`.
  template <class F, class... Total, class = decltype(adbridge::value<F>()(T(), T()))>
  void InclusiveScan(T x, T& out, F f, Total&... total) {
    out = lanes.scan(x, f);
    ((total = Broadcast(out, N - 1)), ...);
  }
  template <class F, class... Total, class = decltype(adbridge::value<F>()(T(), T()))>
  void InclusiveScan(T x, T& out, T initial, F f, Total&... total) {
    InclusiveScan(x, out, f, total...), out = f(initial, out);
  }
  template <class F, class... Total, class = decltype(adbridge::value<F>()(T(), T()))>
  void ExclusiveScan(T x, T& out, F f, Total&... total) {
    InclusiveScan(x, out, f, total...), out = lanes.before(out);
  }
  template <class F, class... Total, class = decltype(adbridge::value<F>()(T(), T()))>
  void ExclusiveScan(T x, T& out, T initial, F f, Total&... total) {
    ExclusiveScan(x, out, f, total...), out = lanes.rank ? T(f(initial, out)) : initial;
  }
  template <class F> void Scan(T x, T& inclusive, T& exclusive, F f) {
    InclusiveScan(x, inclusive, f), exclusive = lanes.before(inclusive);
  }
  template <class F> void Scan(T x, T& inclusive, T& exclusive, T initial, F f) {
    InclusiveScan(x, inclusive, initial, f), exclusive = lanes.before(inclusive);
    if (!lanes.rank) exclusive = initial;
  }
  template <class... Total> void InclusiveSum(T x, T& out, Total&... total) { InclusiveScan(x, out, Sum(), total...); }
  template <class... Total> void ExclusiveSum(T x, T& out, Total&... total) { ExclusiveScan(x, out, T(), Sum(), total...); }

 private:
  const detail::Lanes lanes = detail::Lanes::of<N>();
};

enum BlockReduceAlgorithm {
  BLOCK_REDUCE_RAKING_COMMUTATIVE_ONLY, BLOCK_REDUCE_RAKING, BLOCK_REDUCE_WARP_REDUCTIONS
};
template <class T, int X, BlockReduceAlgorithm = BLOCK_REDUCE_WARP_REDUCTIONS, int Y = 1, int Z = 1, int = 0>
struct BlockReduce : detail::Collective<T, X * Y * Z, 0> {
  using BlockReduce::Collective::Collective;
  // As in cub, only thread 0 gets the result.
  template <class F> T Reduce(T x, F f, int valid = X * Y * Z) {
    x = this->lanes.reduce(x, f, valid - 32 * this->warp);
    if (!this->lanes.rank) this->total(this->warp) = x;
    __syncthreads();
    if (!this->rank)
      for (int warp = 1; warp < this->WARPS && 32 * warp < valid; warp++) x = f(x, this->total(warp));
    return x;
  }
  template <int N, class F> T Reduce(T (&items)[N], F f) { return Reduce(detail::fold(items, f), f); }
  T Sum(T x, int valid = X * Y * Z) { return Reduce(x, cub::Sum(), valid); }
  template <int N> T Sum(T (&items)[N]) { return Reduce(items, cub::Sum()); }
};

enum BlockScanAlgorithm { BLOCK_SCAN_RAKING, BLOCK_SCAN_RAKING_MEMOIZE, BLOCK_SCAN_WARP_SCANS };
template <class T, int X, BlockScanAlgorithm = BLOCK_SCAN_RAKING, int Y = 1, int Z = 1, int = 0>
struct BlockScan : detail::Collective<T, X * Y * Z, 1> {
  using BlockScan::Collective::Collective;
  // An input is one T or an array of them. `last` is nothing, a T for the block's total, or a
  // callback that turns that total into the block's prefix.
  template <class In, class Out, class F, class... Last, class = decltype(adbridge::value<F>()(T(), T()))>
  void InclusiveScan(In&& in, Out& out, F f, Last&... last) { scan<true>(in, out, nullptr, f, last...); }
  template <class In, class Out, class F, class... Last, class = decltype(adbridge::value<F>()(T(), T()))>
  void InclusiveScan(In&& in, Out& out, T initial, F f, Last&... last) { scan<true>(in, out, &initial, f, last...); }
  template <class In, class Out, class F, class... Last, class = decltype(adbridge::value<F>()(T(), T()))>
  void ExclusiveScan(In&& in, Out& out, F f, Last&... last) { scan<false>(in, out, nullptr, f, last...); }
  template <class In, class Out, class F, class... Last, class = decltype(adbridge::value<F>()(T(), T()))>
  void ExclusiveScan(In&& in, Out& out, T initial, F f, Last&... last) { scan<false>(in, out, &initial, f, last...); }
  template <class In, class Out, class... Last> void InclusiveSum(In&& in, Out& out, Last&... last) {
    InclusiveScan(in, out, Sum(), last...);
  }
  template <class In, class Out, class... Last> void ExclusiveSum(In&& in, Out& out, Last&... last) {
    ExclusiveScan(in, out, T(), Sum(), last...);
  }

 private:
  template <bool INCLUSIVE, class F, class... Last> void scan(T x, T& out, const T* initial, F f, Last&... last) {
    T items[1] = {x};
    scan<INCLUSIVE>(items, items, initial, f, last...), out = items[0];
  }
  template <bool INCLUSIVE, int N, class F, class... Last>
  void scan(T (&in)[N], T (&out)[N], const T* initial, F f, Last&... last) {
    const T in_warp = this->lanes.scan(detail::fold(in, f), f);
    if (this->lanes.rank == this->lanes.count - 1) this->total(this->warp) = in_warp;
    T prefix = this->lanes.before(in_warp);
    bool has_prefix = this->lanes.rank;
    auto prepend = [&](T x) { prefix = has_prefix ? T(f(x, prefix)) : x, has_prefix = true; };
    __syncthreads();
    T total = this->total(0);
    for (int warp = 1; warp < this->WARPS; warp++) {
      if (warp == this->warp) prepend(total);
      total = f(total, this->total(warp));
    }
    if (initial) prepend(*initial);
    [[maybe_unused]] auto finish = [&](auto& given) {
      if constexpr (__is_same(decltype(given), T&)) given = total;
      else {
        if (!this->warp) {
          const T found = given(total);
          if (!this->rank) this->total(this->WARPS) = found;
        }
        __syncthreads();
        prepend(this->total(this->WARPS));
      }
    };
    (finish(last), ...);
    for (int i = 0; i < N; i++) {
      const T next = i || has_prefix ? T(f(prefix, in[i])) : in[i];
      out[i] = INCLUSIVE ? next : prefix, prefix = next;
    }
  }
};

namespace detail {
// A thread's items are `STEP` apart from `first` on. `limit` is nothing, or the count of valid
// elements and then, for a load, a default.
template <int STEP, class From, class T, int N, class... Default>
void load(int first, From from, T (&items)[N], int valid = INT_MAX, Default... otherwise) {
  for (int i = 0; i < N; i++)
    if (first + i * STEP < valid) items[i] = from[first + i * STEP];
    else ((items[i] = otherwise), ...);
}
template <int STEP, class To, class T, int N> void store(int first, To to, T (&items)[N], int valid = INT_MAX) {
  for (int i = 0; i < N; i++)
    if (first + i * STEP < valid) to[first + i * STEP] = items[i];
}
// Unused, but sources place other shared memory after it. cub needs it only to transpose.
template <class T, int ELEMENTS, bool TRANSPOSES> struct Staging { char unused; };
template <class T, int ELEMENTS> struct alignas(16) Staging<T, ELEMENTS, true> { Uninitialized<T> unused[ELEMENTS]; };
}  // namespace detail

#define ADBRIDGE_MOVES(Move, MOVE, move) \
  template <class P, class T, int N, class... A> void Move##DirectBlocked(int rank, P p, T (&items)[N], A... limit) { \
    detail::move<1>(rank * N, p, items, limit...); \
  } \
  template <class P, class T, int N> void Move##DirectBlockedVectorized(int rank, P p, T (&items)[N]) { \
    Move##DirectBlocked(rank, p, items); \
  } \
  template <int THREADS, class P, class T, int N, class... A> \
  void Move##DirectStriped(int rank, P p, T (&items)[N], A... limit) { \
    detail::move<THREADS>(rank, p, items, limit...); \
  } \
  template <class P, class T, int N, class... A> void Move##DirectWarpStriped(int rank, P p, T (&items)[N], A... limit) { \
    detail::move<32>(rank / 32 * 32 * N + rank % 32, p, items, limit...); \
  } \
  enum Block##Move##Algorithm { \
    BLOCK_##MOVE##_DIRECT, BLOCK_##MOVE##_STRIPED, BLOCK_##MOVE##_VECTORIZE, BLOCK_##MOVE##_TRANSPOSE, \
    BLOCK_##MOVE##_WARP_TRANSPOSE, BLOCK_##MOVE##_WARP_TRANSPOSE_TIMESLICED \
  }; \
  template <class T, int X, int N, Block##Move##Algorithm HOW = BLOCK_##MOVE##_DIRECT, int Y = 1, int Z = 1, int = 0> \
  struct Block##Move { \
    static constexpr int THREADS = X * Y * Z; \
    static constexpr int STAGED = HOW == BLOCK_##MOVE##_WARP_TRANSPOSE_TIMESLICED && THREADS > 32 ? 32 : THREADS; \
    using TempStorage = detail::Staging<T, STAGED * N, HOW >= BLOCK_##MOVE##_TRANSPOSE>; \
    Block##Move() {} \
    Block##Move(TempStorage&) {} \
    template <class P, class... A> void Move(P p, T (&items)[N], A... limit) { \
      if (HOW == BLOCK_##MOVE##_STRIPED) Move##DirectStriped<THREADS>(adbridge::block_rank(), p, items, limit...); \
      else Move##DirectBlocked(adbridge::block_rank(), p, items, limit...); \
    } \
  }; \
  enum Warp##Move##Algorithm { \
    WARP_##MOVE##_DIRECT, WARP_##MOVE##_STRIPED, WARP_##MOVE##_VECTORIZE, WARP_##MOVE##_TRANSPOSE \
  }; \
  template <class T, int N, Warp##Move##Algorithm HOW = WARP_##MOVE##_DIRECT, int THREADS = 32, int = 0> \
  struct Warp##Move { \
    using TempStorage = detail::Staging<T, THREADS * N, HOW == WARP_##MOVE##_TRANSPOSE>; \
    Warp##Move() {} \
    Warp##Move(TempStorage&) {} \
    template <class P, class... A> void Move(P p, T (&items)[N], A... limit) { \
      if (HOW == WARP_##MOVE##_STRIPED) Move##DirectStriped<THREADS>(LaneId() % THREADS, p, items, limit...); \
      else Move##DirectBlocked(LaneId() % THREADS, p, items, limit...); \
    } \
  };
ADBRIDGE_MOVES(Load, LOAD, load)
ADBRIDGE_MOVES(Store, STORE, store)
}  // namespace cub
