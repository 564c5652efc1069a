// Notices two threads that store different values to one element. checks/claims.py has the
// layout of a ticket.
//
// Nothing here is atomic. Two cores that claim an element at the same moment both count it as new,
// and the launcher then finds fewer tickets than claims.
__attribute__((noinline))
static void claim(Storage* storage, long block, long address, const long* __restrict indices,
                  const unsigned long* __restrict tickets, unsigned mask) {
  constexpr int EPOCH = ADBRIDGE_DIGEST_BITS + ADBRIDGE_THREAD_BITS, BLOCK = EPOCH + ADBRIDGE_EPOCH_BITS;
  if (!address) return;
  const bool is_shared = address == -1;  // its table outlasts the block, so earlier ones do not count
  unsigned long* __restrict const table = is_shared ? storage->shared_tickets : (unsigned long*)address;
  if (ADBRIDGE_LANES > 1 && mask == ~0u >> (32 - ADBRIDGE_LANES)) {
    long gaps = 0;
    for (int lane = 0; lane < ADBRIDGE_LANES; lane++) gaps |= indices[lane] - lane - indices[0];
    if (unsigned long taken = 0; !gaps) {  // a row, which is most likely new
      for (int lane = 0; lane < ADBRIDGE_LANES; lane++) taken |= table[indices[0] + lane];
      if (!taken) {
        __builtin_memcpy(table + indices[0], tickets, ADBRIDGE_LANES * sizeof *tickets);
        storage->report->claims += ADBRIDGE_LANES * !is_shared;
        return;
      }
    }
  }
  long fresh = 0;
  bool races = false, repeats = false;
  for (; mask; mask &= mask - 1) {
    const int lane = __builtin_ctz(mask);
    const unsigned long earlier = table[indices[lane]], differs = earlier ^ tickets[lane];
    table[indices[lane]] = tickets[lane];
    fresh += !earlier;
    if (!earlier) continue;
    const bool is_same = !(differs << (64 - ADBRIDGE_DIGEST_BITS));
    if (differs >> BLOCK) (is_same ? repeats : races) |= !is_shared;
    else races |= !is_same && !(differs >> EPOCH) && differs >> ADBRIDGE_DIGEST_BITS > ADBRIDGE_ORDERED_LANES;
  }
  if (!is_shared) storage->report->claims += fresh;
  if (races) raise_alarm(storage, block, CLAIM_ALARM);
  else if (repeats && !storage->report->alarm) storage->report->alarm = REPEAT_ALARM;
}

// Most launches store to each element once at most. So the launcher first gives a table of bytes, by
// an odd address, in which claims are only marked and counted. If it finds fewer marks than claims, it
// runs the launch again with tickets.
static bool has_marks(long address) { return address > 0 && address & 1; }

// `lanes` are those that store to the element `first + lane`. False if that is not all there is to do.
extern "C" __attribute__((used, always_inline))
bool adbridge_mark_row(Storage* storage, long address, long first, unsigned lanes) {
  if (!has_marks(address) || lanes != ~0u >> (32 - ADBRIDGE_LANES)) return false;
  __builtin_memset((char*)address - 1 + first, 1, ADBRIDGE_LANES);
  return storage->report->claims += ADBRIDGE_LANES, true;
}

extern "C" __attribute__((used, always_inline))
void adbridge_claim_elements(Storage* storage, const unsigned* ids, long address, const long* indices,
                             const unsigned long* tickets, unsigned mask) {
  if (!has_marks(address)) return claim(storage, block_number(ids), address, indices, tickets, mask);
  storage->report->claims += __builtin_popcount(mask);
  for (; mask; mask &= mask - 1) ((char*)address - 1)[indices[__builtin_ctz(mask)]] = 1;
}
