// Runs a block from barrier to barrier; and all blocks of a cooperative launch, from one of the grid's
// barriers to the next.

// With barriers a thread is a coroutine, and this returns it, paused at its first.
extern "C" void* adbridge_step(const unsigned* ids, void** slots, Block*, char* touched, Storage*);

namespace {
#if ADBRIDGE_LANES > 1 && ADBRIDGE_BARRIERS
using Running = Vectors;
#else
using Running = Block;
#endif

struct Blocks {
  void** slots;
  const unsigned* size;
  char* touched;
  Storage* storage;

  char* shared() const { return (char*)slots[ADBRIDGE_SHARED_SLOT]; }
  unsigned long shared_bytes() const { return (unsigned long)slots[ADBRIDGE_SHARED_SLOT + 1]; }

  // Up to its first barrier at most.
  __attribute__((always_inline)) void start(Running& it, long block) const {
    const unsigned bx = size[0], by = size[1], bz = size[2], gx = size[3], gy = size[4], gz = size[5];
    const unsigned i = block % gx, j = block / gx % gy, k = block / gx / gy;
    if (shared_bytes()) __builtin_memset(shared(), 0, shared_bytes());
    it.touched = touched, it.votes = it.last_votes = 0;
    unsigned number = 0, waiting = 0;
    ADBRIDGE_CHECKS(next_phase(block));
    for (unsigned z = 0; z < bz; z++)
      for (unsigned y = 0; y < by; y++)
        for (unsigned x = 0; x < bx; x += ADBRIDGE_LANES, number++) {
          const unsigned ids[12] = {x, y, z, i, j, k, bx, by, bz, gx, gy, gz};
#if ADBRIDGE_LANES > 1 && ADBRIDGE_BARRIERS
          const unsigned own = ~0u >> (32 - (bx - x < ADBRIDGE_LANES ? bx - x : ADBRIDGE_LANES));
          it.parts[number] = {adbridge_step(ids, slots, &it, touched, storage), nullptr, own};
          it.count = number + 1;
#else
          it.enter(number);
          void* thread = adbridge_step(ids, slots, &it, touched, storage);
#if ADBRIDGE_BARRIERS
          if (number % 32 == 0) it.alive[number / 32] = 0, waiting = 0;
          it.alive[number / 32] |= 1u << number % 32, it.lanes[number].coroutine = thread;
          waiting |= it.leave(number);
          if (waiting && (number % 32 == 31 || number + 1 == bx * by * bz)) it.run_warp(number / 32, 0, waiting);
#else
          if (ADBRIDGE_ALLOCATES) storage->used = {};
#endif
#endif
        }
  }

#if ADBRIDGE_BARRIERS
  // To its next barrier. False if it has ended instead.
  __attribute__((always_inline)) bool advance(Running& it, long block) const {
    bool goes_on = false;
    it.last_votes = it.votes, it.votes = 0;
#if ADBRIDGE_LANES > 1
    const unsigned count = (size[0] + ADBRIDGE_LANES - 1) / ADBRIDGE_LANES * size[1] * size[2];
    for (unsigned n = 0; n < count; n++) goes_on |= it.run(it.parts + n, storage);
#else
    ADBRIDGE_CHECKS(next_phase(block));
    for (unsigned warp = 0; 32 * warp < size[0] * size[1] * size[2]; warp++)
      it.run_warp(warp, it.alive[warp], 0), goes_on |= it.alive[warp] != 0;
#endif
    return goes_on;
  }
#endif
};

#if ADBRIDGE_FOR_THE_GRID
// They take turns in one shared memory, and each keeps a copy of it while it waits.
void run_together(const Blocks& blocks, long first, long last) {
  Storage* const storage = blocks.storage;
  Report& report = *storage->report;
  char *const touched = blocks.touched, *const shared = blocks.shared();
  const unsigned long bytes = blocks.shared_bytes(), room = sizeof(Running) + (bytes + 127 & -128);
  if (!(storage->blocks = (char*)aligned_alloc(128, (last - first) * room + 127 & -128))) storage->require(-1);
  for (bool is_first = true;; is_first = false) {
    long arrival = 0, ended = first;
    for (long block = first; block < last; block++) {
      Running& it = *(Running*)(storage->blocks + (block - first) * room);
      if (is_first) blocks.start(it, block);
      else if (bytes) __builtin_memcpy(shared, &it + 1, bytes);
      bool waits = is_first && it.votes >= ADBRIDGE_FOR_THE_GRID;
      while (!waits && blocks.advance(it, block)) waits = it.votes >= ADBRIDGE_FOR_THE_GRID;
      if (bytes) __builtin_memcpy(&it + 1, shared, bytes);
      if (!waits && !(arrival & SOME_HAVE_ENDED)) ended = block;
      arrival |= waits ? SOME_WAIT : SOME_HAVE_ENDED;
    }
    if (report.meet) arrival = report.meet(report.meeting, arrival);
    if (!(arrival & SOME_WAIT)) return;
    if (ADBRIDGE_CHECKS_GRID && arrival & SOME_HAVE_ENDED) {
      ADBRIDGE_CHECKS(miss(ended));
      report.add(ASSERTION_ALARM, ended, ended), storage->stop();
    }
    ADBRIDGE_CHECKS(settle());
  }
}
#endif
}  // namespace
