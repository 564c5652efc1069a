// What a GPU's reverse pass needs, in terms of the warp operations that the hardware has. The CPU's
// scheduler has both operations built in.
struct WarpTable {
  unsigned wanted[1024];       // the mask that a thread waits for in `join`, or 0
  unsigned char parked[1024];  // how many block barriers it has come to
};
extern "C" __attribute__((const)) volatile WarpTable* adbridge_warp_table();
#define ADBRIDGE_DEFINE extern "C" __attribute__((used))

ADBRIDGE_DEFINE void adbridge_clear_table() {
  volatile WarpTable& table = *adbridge_warp_table();
  table.wanted[adbridge::block_rank()] = 0, table.parked[adbridge::block_rank()] = 0;
  __syncthreads();
}

ADBRIDGE_DEFINE void adbridge_park() {
  volatile unsigned char& count = adbridge_warp_table()->parked[adbridge::block_rank()];
  count = count + 1;
}

// The hardware waits for every lane in a mask that has not ended. Here a lane that has returned
// does not end, but waits at a block barrier. So unless all are in step, they find out who comes.
ADBRIDGE_DEFINE unsigned adbridge_join(unsigned named, int site) {
  const unsigned me = adbridge::block_rank(), first = me & -32;
  const unsigned existing = ~0u >> (32 - min(32u, adbridge::block_size() - first));
  const unsigned mask = (named | 1u << me % 32) & existing;
  if (!(mask & ~adbridge_activemask(site))) return mask;
  volatile WarpTable& table = *adbridge_warp_table();
  table.wanted[me] = mask;
  unsigned present = 0;
  for (unsigned left = mask; left;) {
    const unsigned other = first + __ffs(left) - 1;
    const bool has_come = table.wanted[other] == mask;
    present |= has_come ? left & -left : 0;
    if (has_come || table.parked[other] != table.parked[me]) left &= left - 1;
    else adbridge_activemask(INT_MAX);  // after each warp operation, a thread can be told to stop
  }
  __syncwarp(present), table.wanted[me] = 0, __syncwarp(present);
  return present;
}

// If all lanes shift by one amount, `reader` is right, and the loop has nothing left to collect.
template <class T> T unshuffle(unsigned mask, T seed, int source, int reader) {
  const int me = adbridge::lane(), asked = mask >> reader & 1 ? reader : me;
  auto of = [=](int lane, auto value) { return adbridge::shuffle(mask, value, lane, 0); };
  const T theirs = of(asked, seed);
  const bool is_reader = of(asked, source &= 31) == me && asked != me;
  T total = (source == me ? seed : 0) + (is_reader ? theirs : 0);
  const int target = mask >> source & 1 ? source : me;
  const bool is_left = of(target, is_reader ? asked : -1) != me && target != me && seed != 0;
  for (unsigned left = __ballot_sync(mask, is_left); left; left &= left - 1) {
    const T term = of(__ffs(left) - 1, seed);
    if (of(__ffs(left) - 1, source) == me) total += term;
  }
  return total;
}
ADBRIDGE_DEFINE float adbridge_unshuffle_f32(unsigned mask, float seed, int source, int reader) {
  return unshuffle(mask, seed, source, reader);
}
ADBRIDGE_DEFINE double adbridge_unshuffle_f64(unsigned mask, double seed, int source, int reader) {
  return unshuffle(mask, seed, source, reader);
}
