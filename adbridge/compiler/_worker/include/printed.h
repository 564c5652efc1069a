// The helpers that printed code may call. It gets just the paragraphs whose names it mentions, so
// each defines one name. They are plain CUDA C++, which both NVRTC and our own front end compile.

#ifndef INFINITY
#define INFINITY __int_as_float(0x7f800000)
#endif

// As a * b, but a zero gives 0 even times an infinity or a NaN.
template <class T> __device__ T product(T a, T b) { return a == 0 || b == 0 ? 0 : a * b; }

// The slope of fmax(a, b) in a. A tie shares evenly, and a NaN is ignored.
template <class T> __device__ T larger(T a, T b) { return a == b ? 0.5f : a == a && !(a < b); }

// The slope of fmin(a, b) in a. A tie shares evenly, and a NaN is ignored.
template <class T> __device__ T smaller(T a, T b) { return a == b ? 0.5f : a == a && !(a > b); }

template <class T> __device__ T sign(T x) { return x > 0 ? 1 : x < 0 ? -1 : x; }

template <class T> __device__ T is_zero(T x) { return x == 0; }

template <class T> __device__ T maximum(T a, T b) { return a != a || b != b ? a + b : fmax(a, b); }

template <class T> __device__ T minimum(T a, T b) { return a != a || b != b ? a + b : fmin(a, b); }

// `classes` has a bit for each of: two kinds of NaN, -inf, negative normal and subnormal numbers, -0,
// and then the same from +0 to +inf.
template <class T> __device__ bool is_in_class(T x, int classes) {
  const T size = fabs(x), least = sizeof(T) == 4 ? 0x1p-126 : 0x1p-1022;
  const int rank = (size > 0) + (size >= least) + (size - size != 0);
  return classes & (x != x ? 3 : copysign(T(1), x) < 0 ? 32 >> rank : 64 << rank);
}

// Whether a product is so far inside the range of floats that it has lost no digit.
template <class T> __device__ bool is_moderate(T x) { return fabs(x) > T(1e-30) && fabs(x) < T(1e30); }

// A running product that `divided` can undo. It is `digits` times 2 to the `exponent`, and so never
// underflows. From the first factor that is 0 or not finite it is `fixed`, and only counts the factors.
template <class State, class T> __device__ State multiplied(State state, T factor) {
  auto& [digits, fixed, exponent, count] = state;
  if (!count && is_moderate(digits * factor)) {
    digits *= factor;
  } else if (count || factor == 0 || factor - factor != 0) {
    if (!count++) fixed = digits * factor;
  } else {
    int own, more;
    digits = frexp(digits, &own) * frexp(factor, &more), exponent += own + more;
  }
  return state;
}

template <class State, class T> __device__ State divided(State state, T factor) {
  auto& [digits, fixed, exponent, count] = state;
  if (count) return --count, state;
  if (const T quotient = digits / factor; is_moderate(quotient)) return digits = quotient, state;
  int own, less;
  return digits = frexp(digits, &own) / frexp(factor, &less), exponent += own - less, state;
}

template <class State> __device__ auto product_value(State state) {
  const auto& [digits, fixed, exponent, count] = state;
  return count ? fixed : exponent ? ldexp(digits, (int)max(min(exponent, 4096ll), -4096ll)) : digits;
}

// The optimiser cannot see that this is x.
template <class T> __device__ T opaque(T x) {
  if constexpr (sizeof(T) == 4) asm volatile("mov.f32 %0, %0;" : "+f"(x));
  else asm volatile("mov.f64 %0, %0;" : "+d"(x));
  return x;
}

template <class To, class From> __device__ To reinterpret(From x) {
  To y{};
  memcpy(&y, &x, sizeof x < sizeof y ? sizeof x : sizeof y);
  return y;
}

template <class T, int N> struct Vector { T at[N]; };

template <class T, int N> __device__ Vector<T, N> with_element(Vector<T, N> v, T x, int index) {
  return v.at[index] = x, v;
}

struct Half {
  unsigned short bits;
  Half() = default;
  __device__ explicit Half(float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
  __device__ explicit Half(double x) { asm("cvt.rn.f16.f64 %0, %1;" : "=h"(bits) : "d"(x)); }
  __device__ operator float() const {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
  }
};

// By integer arithmetic, as GPUs before sm_80 have no instruction for it.
struct Bfloat {
  unsigned short bits;
  Bfloat() = default;
  __device__ explicit Bfloat(float x) {
    const unsigned word = __float_as_uint(x);
    bits = x != x ? 0x7fff : (word + 0x7fff + (word >> 16 & 1)) >> 16;
  }
  __device__ explicit Bfloat(double x) {  // the last bit says that more followed, so it rounds once
    const float cut = __double2float_rz(x);
    *this = Bfloat(__uint_as_float(__float_as_uint(cut) | (cut != x)));
  }
  __device__ operator float() const { return __uint_as_float((unsigned)bits << 16); }
};

template <class T, int BITS> __device__ T low_bits(T x) {
  constexpr int spare = 8 * sizeof(T) - BITS;
  if constexpr (sizeof(T) > 8) return T((unsigned __int128)x << spare) >> spare;
  else return T((size_t)x << spare) >> spare;
}

template <class T, int BITS, class Wide> __device__ T saturate(Wide x) {
  constexpr bool is_signed = T(-1) < 0;
  constexpr T most = ~0ull >> (64 - BITS + is_signed), least = is_signed ? -most - 1 : 0;
  return x > (Wide)most ? most : x < (Wide)least ? least : (T)x;
}

// It saturates, and a NaN gives 0.
template <class T, int BITS, class Real> __device__ T to_integer(Real x) {
  constexpr bool is_signed = T(-1) < 0;
  if constexpr (BITS == 32 && sizeof(Real) == 4) return is_signed ? __float2int_rz(x) : __float2uint_rz(x);
  else if constexpr (is_signed) return x != x ? 0 : saturate<T, BITS>(__double2ll_rz(x));
  else return x != x ? 0 : saturate<T, BITS>(__double2ull_rz(x));
}

template <class Pair, class T, int BITS, class Wide> __device__ Pair with_overflow(Wide x) {
  return {(decltype(Pair::at0))x, (Wide)saturate<T, BITS>(x) != x};
}

template <class T> __device__ T min_of(T a, T b) { return a < b ? a : b; }

template <class T> __device__ T max_of(T a, T b) { return a > b ? a : b; }

template <class T> __device__ int compare(T a, T b) { return (a > b) - (a < b); }

template <class T> __device__ T subtract_or_zero(T a, T b) { return a > b ? a - b : 0; }

template <class T> __device__ size_t magnitude(T x) { return x < 0 ? -(size_t)x : x; }

static __device__ int trailing_zeros(size_t x, int bits) { return x ? __ffsll(x) - 1 : bits; }

static __device__ size_t swap_bytes(size_t x, int bits) {
  size_t y = 0;
  for (int at = 0; at < bits; at += 8) y = y << 8 | (x >> at & 255);
  return y;
}

// Two numbers of so many `bits`, joined and shifted to the right.
static __device__ size_t rotate(size_t high, size_t low, int by, int bits) {
  return by == 0 ? low : by == bits ? high : high << (bits - by) | low >> by;
}

static __device__ unsigned thread_id(int which, uint3 thread, uint3 block, uint3 size, uint3 grid) {
  const uint3 of = which < 3 ? thread : which < 6 ? block : which < 9 ? size : grid;
  return which % 3 == 0 ? of.x : which % 3 == 1 ? of.y : of.z;
}

// For memory that holds several types.
template <class T, int ALIGNMENT = sizeof(T), int BYTES = sizeof(T)> __device__ T load(const void* from) {
  T x{};
  memcpy(&x, __builtin_assume_aligned(from, ALIGNMENT), BYTES);
  return x;
}

template <class T, int ALIGNMENT = sizeof(T), int BYTES = sizeof(T)> __device__ void store(void* to, T x) {
  memcpy(__builtin_assume_aligned(to, ALIGNMENT), &x, BYTES);
}

static __device__ void move_bytes(void* to, const void* from, size_t bytes) {
  for (size_t done = 0; done < bytes; ++done) {
    const size_t at = to < from ? done : bytes - 1 - done;
    ((char*)to)[at] = ((const char*)from)[at];
  }
}

static __device__ double atomic_exchange(double* at, double x) {
  return __longlong_as_double(atomicExch((unsigned long long*)at, __double_as_longlong(x)));
}

// For what a GPU has no instruction for. It swaps the whole word that holds the element.
template <class T, class F> __device__ T atomic_update(T* at, T operand, F update) {
  const auto swap = [&](auto* word) {
    const int shift = 8 * ((char*)at - (char*)word);
    for (auto old = *word, seen = old;; old = seen) {
      const T found = reinterpret<T>(old >> shift);
      const auto change = reinterpret<decltype(old)>(found) ^ reinterpret<decltype(old)>(update(found, operand));
      if ((seen = atomicCAS(word, old, old ^ change << shift)) == old) return found;
    }
  };
  if constexpr (sizeof(T) == 8) return swap((unsigned long long*)at);
  else return swap((unsigned*)((char*)at - (size_t)at % 4));
}

template <class Pair, class T> __device__ Pair compare_and_swap(T* at, T expected, T desired) {
  T found;
  if constexpr (sizeof(T) >= 4) found = atomicCAS(at, expected, desired);
  else found = atomic_update(at, desired, [=](T a, T b) { return a == expected ? b : a; });
  return {(decltype(Pair::at0))found, found == expected};
}

static __device__ unsigned thread_rank() {
  return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
}

static __device__ unsigned block_size() { return blockDim.x * blockDim.y * blockDim.z; }

// The block's threads share the work.
template <class T> __device__ void clear(T* array, int bytes) {
  for (int i = thread_rank(); i < bytes / (int)sizeof(T); i += block_size()) array[i] = T();
}

template <int WIDTH, class T> __device__ T warp_sum(T x) {
  for (int by = WIDTH / 2; by; by /= 2) x += __shfl_xor_sync(~0u, x, by);
  return x;
}

template <int WIDTH, class T> __device__ T warp_max(T x) {
  for (int by = WIDTH / 2; by; by /= 2) x = fmax(x, __shfl_xor_sync(~0u, x, by));
  return x;
}

template <int WIDTH, class T> __device__ T warp_min(T x) {
  for (int by = WIDTH / 2; by; by /= 2) x = fmin(x, __shfl_xor_sync(~0u, x, by));
  return x;
}

// Each thread of the block gets `combine` of all its warps' totals.
template <int THREADS, class T, class F> __device__ T join_warps(T total, F combine) {
  __shared__ T totals[THREADS / 32];
  __syncthreads();
  if (threadIdx.x % 32 == 0) totals[threadIdx.x / 32] = total;
  __syncthreads();
  total = totals[0];
  for (int warp = 1; warp < THREADS / 32; warp++) total = combine(total, totals[warp]);
  return total;
}

template <int THREADS, class T> __device__ T block_sum(T x) {
  return join_warps<THREADS>(warp_sum<32>(x), [](T a, T b) { return a + b; });
}

template <int THREADS, class T> __device__ T block_max(T x) {
  return join_warps<THREADS>(warp_max<32>(x), [](T a, T b) { return fmax(a, b); });
}

template <int THREADS, class T> __device__ T block_min(T x) {
  return join_warps<THREADS>(warp_min<32>(x), [](T a, T b) { return fmin(a, b); });
}

// The transpose of a shuffle: each lane gets the sum of the `seed`s of the lanes that read from it.
// If all lanes shift by one amount, `reader` is that lane, and the loop has nothing left to collect.
template <class T> __device__ T unshuffle(unsigned mask, T seed, int source, int reader) {
  mask = __ballot_sync(mask, 1), source &= 31;
  const int me = thread_rank() % 32, asked = mask >> reader & 1 ? reader : me;
  const T theirs = __shfl_sync(mask, seed, asked);
  const bool is_reader = __shfl_sync(mask, source, asked) == me && asked != me;
  T total = (source == me ? seed : 0) + (is_reader ? theirs : 0);
  const int target = mask >> source & 1 ? source : me;
  const bool is_left = __shfl_sync(mask, is_reader ? asked : -1, target) != me && target != me;
  for (unsigned left = __ballot_sync(mask, is_left && seed != 0); left; left &= left - 1) {
    const T term = __shfl_sync(mask, seed, __ffs(left) - 1);
    if (__shfl_sync(mask, source, __ffs(left) - 1) == me) total += term;
  }
  return total;
}

// Barriers that count votes, and to which threads may come from different places in the code. A
// thread that has returned waits at these, voting 0, until all have. Three counters take turns.
struct Barriers {
  int* counts;
  int turn = 0, votes = 0;
  __device__ Barriers() {
    __shared__ int own[3];
    counts = own, own[0] = 0, __barrier_sync(0);
  }
  __device__ void wait(int vote) {
    const int next = turn == 2 ? 0 : turn + 1;
    if (vote) atomicAdd(counts + turn, vote);
    counts[next] = 0, __barrier_sync(0);
    votes = counts[turn], turn = next;
  }
};

// After a block's barrier. Votes of 2048 or more ask for the whole grid's.
__device__ inline void wait_for_grid(int votes) {
  if (votes >= 2048) cooperative_groups::this_grid().sync();
}

// A warp operation waits for each lane in its mask that has not ended. Here a lane that has returned
// does not end, but waits at a barrier. So `join` first finds the lanes that really come.
struct JoiningBarriers : Barriers {
  unsigned *wanted, *parked;  // the mask that each lane waits for; a bit that each barrier flips
  unsigned lane = thread_rank() % 32;
  __device__ JoiningBarriers() {
    __shared__ unsigned masks[1024], bits[32];
    wanted = masks + thread_rank() - lane, parked = bits + thread_rank() / 32;
    wanted[lane] = 0, *parked = 0, __barrier_sync(0);
  }
  __device__ void wait(int vote) { atomicXor(parked, 1u << lane), Barriers::wait(vote); }
  __device__ unsigned join(unsigned mask, int* stop = nullptr) {
    mask = (mask | 1u << lane) & ~0u >> (32 - min(32u, block_size() - thread_rank() + lane));
    if (!(mask & ~__activemask())) return mask;
    atomicExch(wanted + lane, mask);
    unsigned present = 0;
    for (unsigned left = mask; left;) {
      const unsigned other = __ffs(left) - 1, flips = atomicOr(parked, 0);
      if (atomicOr(wanted + other, 0) == mask) present |= 1u << other;
      if ((present >> other | (flips >> other ^ flips >> lane)) & 1) left &= left - 1;
      else if (stop && atomicOr(stop, 0)) return 0;
      else __activemask();  // where lanes take turns, this lets the others run
    }
    __syncwarp(present), atomicExch(wanted + lane, 0), __syncwarp(present);
    return present;
  }
};

// Hands out a thread's part of the scratch array, for the values that the reverse sweep reads.
struct Scratch {
  char* next;
  size_t left;
  __device__ Scratch(char* all, size_t each) : left(each & -16) {
    const size_t block = ((size_t)blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    next = all + (block * block_size() + thread_rank()) * left;
  }
  __device__ char* allocate(size_t bytes) {
    if (bytes > left) __trap();
    bytes = (bytes + 15) & -16, left -= bytes, next += bytes;
    return next - bytes;
  }
};

// Adds up the terms of the lanes that come together with one address. The first of them gets the
// total, and the others 0.
template <class T> __device__ T sum_by_address(const void* address, T term) {
  const unsigned mask = __activemask(), peers = __match_any_sync(mask, (unsigned long long)address);
  const int me = thread_rank() % 32;
  if (peers == ~0u) {
    for (int by = 16; by; by /= 2) term += __shfl_xor_sync(~0u, term, by);
  } else {  // a linked list, whose links double in length
    int next = __ffs(peers & -2u << me) - 1;
    while (__ballot_sync(mask, next >= 0)) {
      const int source = next < 0 ? me : next;
      const T more = __shfl_sync(mask, term, source);
      term += next < 0 ? 0 : more;
      next = __shfl_sync(mask, next, source);
    }
  }
  return me == __ffs(peers) - 1 ? term : 0;
}

// One round of a warp's sums, for two elements at once. Of two lanes that differ in the bit `by`, the
// lower gets the sum of their `a`, and the upper that of their `b`.
template <class T> __device__ T pair_sums(bool is_wanted, int lane, int by, T a, T b) {
  if (!is_wanted) return 0;
  const bool is_upper = lane & by;
  return (is_upper ? b : a) + __shfl_xor_sync(~0u, is_upper ? a : b, by);
}

// Whether all lanes are here, with one address. Each launch defines `warps_meet`, for the sets of tests
// that might part them.
template <int TESTS, int SLOT, bool MAY_LOOK> __device__ bool sums_by_warps(const void* address) {
  if constexpr (form_of(SLOT) == ABSENT || !(MAY_LOOK || warps_meet(TESTS))) return false;
  else return warps_meet(TESTS) || __match_any_sync(__activemask(), (unsigned long long)address) == ~0u;
}

template <int NUMBER, class T> __device__ T* parked() {
  __shared__ T totals[THREADS];
  return totals;
}

// Each lane leaves its warp's total for one element.
template <int NUMBER, class T> __device__ void park(T total) { parked<NUMBER, T>()[thread_rank()] = total; }

// After a barrier, the sum of what this lane has left in all warps.
template <int NUMBER, class T> __device__ T collect() {
  T total = 0;
#pragma unroll 4
  for (int at = threadIdx.x % 32; at < THREADS; at += 32) total += parked<NUMBER, T>()[at];
  return total;
}

// The compiler is told that the thread ends here, so that it keeps no register across the call.
static __device__ __forceinline__ void fail_assertion(const char* text, const char* kernel) {
  __assertfail(text, "adbridge", 0, kernel, 1);
  asm volatile("exit;");
  __builtin_unreachable();
}

// Each launch defines `form_of` for the slots of its adjoints. _runtime/fit.py has the forms.
template <int SLOT, class T> __device__ void add_to_adjoint(T* at, T term) {
  if constexpr (form_of(SLOT) == ATOMIC) atomicAdd(at, term);
  else if constexpr (form_of(SLOT) == STORED) *at = term;
  else if constexpr (form_of(SLOT) != ABSENT) *at += term;
}

// Each launch defines `is_positive`, for the numbers that the kernel divides by.
template <int SLOT, class T> __device__ T divisor(T number) {
  if constexpr (is_positive(SLOT)) __builtin_assume(number > 0);
  return number;
}

// For a float32 gradient that a launch may sum in float64.
template <int SLOT> __device__ void add_to_long_sum(float* at, float term, const char* start) {
  if constexpr (is_wide(SLOT)) add_to_adjoint<SLOT>((double*)((char*)at + ((char*)at - start)), (double)term);
  else add_to_adjoint<SLOT>(at, term);
}

template <int SLOT, class T> __device__ T exchange_adjoint(T* at, T value) {
  if constexpr (form_of(SLOT) == ABSENT) return 0;
  else if constexpr (form_of(SLOT) == ATOMIC && sizeof(T) == 4) return atomicExch(at, value);
  else if constexpr (form_of(SLOT) == ATOMIC) return atomic_exchange(at, value);
  else {
    const T found = *at;
    if (form_of(SLOT) != READ_ONLY) *at = value;
    return found;
  }
}

// The code takes an adjoint of 16-bit floats as float32. If the launch `is_narrow`, it passes the
// caller's own array instead, which is only stored to or only read.
template <int SLOT, class Narrow> __device__ void add_to_halves(float* at, float term, char* start) {
  if constexpr (is_narrow(SLOT)) *(Narrow*)(start + ((char*)at - start >> 1)) = Narrow(term);
  else add_to_long_sum<SLOT>(at, term, start);
}

template <int SLOT, class Narrow> __device__ float exchange_halves(float* at, float value, char* start) {
  if constexpr (is_narrow(SLOT)) return *(Narrow*)(start + ((char*)at - start >> 1));
  else return exchange_adjoint<SLOT>(at, value);
}

static __device__ size_t rank_in_grid(uint3 thread, uint3 block, uint3 threads, uint3 blocks) {
  const size_t before = block.x + blocks.x * (block.y + size_t(blocks.y) * block.z);
  return thread.x + threads.x * (thread.y + threads.y * (thread.z + threads.z * before));
}

// The table that a launch fills for a gather has a row for each value, in each iteration of its loops.
// `layout_of` gives the value's first byte, the loops' counts, and how many threads share an entry.
template <int NUMBER, class T> __device__ T* handed_at(char* table, size_t thread, size_t i, size_t j, size_t k) {
  constexpr size_t start = layout_of(NUMBER, 0), js = layout_of(NUMBER, 2), ks = layout_of(NUMBER, 3);
  constexpr size_t sharers = layout_of(NUMBER, 4);
  return (T*)(table + start) + (((i * js + j) * ks + k) * HANDING_THREADS + thread) / sharers;
}

template <int NUMBER, class T> __device__ void hand_over(char* table, size_t thread, size_t i, size_t j, size_t k, T value) {
  constexpr size_t is = layout_of(NUMBER, 1), js = layout_of(NUMBER, 2), ks = layout_of(NUMBER, 3);
  if (i < is && j < js && k < ks) *handed_at<NUMBER, T>(table, thread, i, j, k) = value;  // later iterations have no terms
}

template <int NUMBER, class T> __device__ T take_over(char* table, size_t thread, size_t i, size_t j, size_t k) {
  return *handed_at<NUMBER, T>(table, thread, i, j, k);
}

static __device__ long long distance(const void* to, const void* from) { return (size_t)to - (size_t)from; }

static __device__ bool is_within(size_t base, long long index, size_t step, size_t limit) {
  return base + index * step < limit;
}

static __device__ void claim(long long table, long long index, unsigned long long ticket) {
  if (table) atomicMax((unsigned long long*)table + index, ticket);
}

static __device__ long long ticket_at(const char* table, size_t index, const char* extent, size_t offset) {
  return offset < (size_t)extent ? ((const long long*)table)[index] : 0;
}

struct Wave {  // _runtime/gpu.py passes one with each part of the grid
  char* memory;
  size_t capacity;                // of each thread
  unsigned long long* shortfall;  // gets what a thread needed, if that was more. Null if it cannot be.
  uint3 first, grid;
};

// A thread's share of the launch's storage. The thread sees its bytes as consecutive, at made-up
// addresses with a high bit set. In memory, a warp's lanes take turns word by word, so the accesses
// of lanes that are in step coalesce.
struct Storage {
  // Not the sign: a compiler may test that by comparing pointers, in another state space.
  static constexpr size_t MADE_UP = 1ull << 62, WORD = 4, LANES = 32;
  Wave wave;
  char* own;
  int* stop;  // the block's flag that one of its threads has run out
  size_t left, marked;
  __device__ Storage(const Wave& given) : wave(given), left(given.capacity & -16) {
    __shared__ int flag;
    const size_t block = ((size_t)blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    const size_t warp = block * ((block_size() + LANES - 1) / LANES) + thread_rank() / LANES;
    own = wave.memory + warp * wave.capacity * LANES + thread_rank() % LANES * WORD, stop = &flag;
  }
  // From the end, so that no address is a constant, which a compiler takes to be in any state space.
  __device__ char* allocate(size_t bytes) {
    if (bytes > left) {
      if (!MAY_RUN_OUT) __trap();  // a fault of ours must not go unseen
      atomicMax(wave.shortfall, bytes < MADE_UP ? wave.capacity - left + bytes : bytes);
      *(volatile int*)stop = 1, __threadfence_block();
      asm volatile("exit;");
    }
    return (char*)(MADE_UP + (left -= (bytes + 15) & -16));
  }
  // A thread that has run out ends at once. Those that synchronise with it would go on with junk,
  // and might take an address from that. So they look, and end too.
  template <class T> __device__ T unless_stopped(T result) {
    if (MAY_RUN_OUT && *(volatile int*)stop) asm volatile("exit;");
    return result;
  }
  // NVIDIA's barrier would wait for ever for a block that has run out. The word after the shortfall
  // counts the blocks that have come.
  __device__ void meet_grid(int votes) {
    if (votes < 2048) return;
    if (!thread_rank()) {
      size_t come, blocks = (size_t)gridDim.x * gridDim.y * gridDim.z;
      asm volatile("atom.add.release.gpu.u64 %0, [%1], 1;" : "=l"(come) : "l"(wave.shortfall + 1) : "memory");
      for (const size_t due = come - come % blocks + blocks; come < due;) {
        asm volatile("ld.acquire.gpu.u64 %0, [%1];" : "=l"(come) : "l"(wave.shortfall + 1) : "memory");
        if (*(volatile size_t*)wave.shortfall) come = due, *(volatile int*)stop = 1;
      }
    }
    __barrier_sync(0);
  }
  __device__ static char* locate(char* own, const void* pointer, bool is_stored, bool is_word) {
    const size_t at = (size_t)pointer, within = is_word ? 0 : at % WORD;
    return is_stored || at & MADE_UP ? own + (at - within) * LANES + within : (char*)pointer;
  }
  // In pieces of a `Unit`. Unless it `IS_STORED` for sure, the pointer may be to other memory.
  template <class T, class Unit, int BYTES, bool IS_STORED> __device__ T read(const void* from) {
    Unit units[(sizeof(T) + sizeof(Unit) - 1) / sizeof(Unit)] = {};
#pragma unroll
    for (int i = 0; i < BYTES / (int)sizeof(Unit); ++i)
      units[i] = *(Unit*)locate(own, (const Unit*)from + i, IS_STORED, sizeof(Unit) == WORD);
    return load<T, sizeof(Unit)>(units);
  }
  template <class T, class Unit, int BYTES, bool IS_STORED> __device__ void write(const void* to, T x) {
    Unit units[(sizeof(T) + sizeof(Unit) - 1) / sizeof(Unit)];
    store<T, sizeof(Unit)>(units, x);
#pragma unroll
    for (int i = 0; i < BYTES / (int)sizeof(Unit); ++i)
      *(Unit*)locate(own, (const Unit*)to + i, IS_STORED, sizeof(Unit) == WORD) = units[i];
  }
  // As memmove; or with no `from`, as memset. It runs seldom, so it is not inlined.
  __device__ __noinline__ static void copy(char* own, const void* to, const void* from, unsigned char byte, size_t bytes) {
    const bool is_word = !(((size_t)to | (size_t)from | bytes) % WORD);
    for (size_t step = is_word ? WORD : 1, done = 0; done < bytes; done += step) {
      const size_t at = to < from ? done : bytes - step - done;
      char* target = locate(own, (const char*)to + at, false, false);
      const char* source = locate(own, (const char*)from + at, false, false);
      if (is_word) *(unsigned*)target = from ? *(const unsigned*)source : byte * 0x01010101u;
      else *target = from ? *source : byte;
    }
  }
};
