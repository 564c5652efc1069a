// Adds up the terms of the lanes that come together with one address. The first of them gets the
// total, and the others 0.
extern "C" unsigned adbridge_match(unsigned mask, void* address);

template <class T> static T warp_sum(void* address, T term) {
  const unsigned mask = adbridge_activemask(0), peers = adbridge_match(mask, address);
  const int me = adbridge::lane();
  if (peers == ~0u) {
#pragma unroll
    for (int by = 16; by; by /= 2) term += adbridge::shuffle(~0u, term, me ^ by, 0);
  } else {  // a linked list, whose links double in length
    int next = __ffs(peers & -2u << me) - 1;
    while (adbridge_ballot(mask, next >= 0)) {
      const int source = next < 0 ? me : next;
      const T more = adbridge::shuffle(mask, term, source, 0);
      term += next < 0 ? 0 : more;
      next = adbridge::shuffle(mask, next, source, 0);
    }
  }
  return me == __ffs(peers) - 1 ? term : 0;
}
#define ADBRIDGE_DEFINE extern "C" __attribute__((used))
ADBRIDGE_DEFINE float adbridge_warp_sum_f32(void* to, float term) { return warp_sum(to, term); }
ADBRIDGE_DEFINE double adbridge_warp_sum_f64(void* to, double term) { return warp_sum(to, term); }
