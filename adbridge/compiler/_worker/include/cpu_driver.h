// Runs blocks `first` to `last` of a launch on the calling core.
// ids: threadIdx, blockIdx, blockDim and gridDim, as x, y and z. The macros ADBRIDGE_BARRIERS,
// ADBRIDGE_LANES, ADBRIDGE_ALLOCATES and ADBRIDGE_SHARED_SLOT describe the kernel. `touched` is the
// table of marked pages, or in checked mode the `Checks`.
#ifndef ADBRIDGE_NEXT_PHASE  // checks.h follows the threads
#define ADBRIDGE_NEXT_PHASE(block)
#define ADBRIDGE_NEXT_THREAD(number)
#endif

extern "C" {
// With barriers a thread is a coroutine, and this returns it, paused at its first.
void* adbridge_step(const unsigned* ids, void** slots, int* vote, char* touched, Storage*);
void adbridge_resume(void* thread);
bool adbridge_release_if_done(void* thread);

#if ADBRIDGE_ALLOCATES
__attribute__((noinline))  // out of the function that calls setjmp, which is not optimised well
#endif
static void run_blocks(void** __restrict given, const unsigned* __restrict size, long first,
                       long last, char* __restrict touched, Storage* storage) {
  void* slots[ADBRIDGE_SHARED_SLOT + 2];
  __builtin_memcpy(slots, given, sizeof slots);
  const unsigned bx = size[0], by = size[1], bz = size[2], gx = size[3], gy = size[4], gz = size[5];
  const unsigned long shared_bytes = (unsigned long)slots[ADBRIDGE_SHARED_SLOT + 1];
#if ADBRIDGE_LANES > 1
  // No barriers, so a row of threads can run on across the blocks, as memory usually does.
  for (long row = first / gx; row * gx < last; row++) {
    const unsigned j = row % gy, k = row / gy;
    const long from = first > row * gx ? first - row * gx : 0;
    const long to = last - row * gx < gx ? last - row * gx : gx;
    for (unsigned z = 0; z < bz; z++)
      for (unsigned y = 0; y < by; y++)
        for (unsigned i = from; i < to; i++)
          for (unsigned x = 0; x < bx; x += ADBRIDGE_LANES) {
            const unsigned ids[12] = {x, y, z, i, j, k, bx, by, bz, gx, gy, gz};
            adbridge_step(ids, slots, nullptr, touched, nullptr);
          }
  }
#else
  for (long block = first; block < last; block++) {
    const unsigned i = block % gx, j = block / gx % gy, k = block / gx / gy;
    if (shared_bytes) __builtin_memset(slots[ADBRIDGE_SHARED_SLOT], 0, shared_bytes);
    // vote[0]: a thread that is still working has reached this barrier. vote[1]: the last result.
    int vote[2] = {0, 0}, alive = 0;
    struct { void* coroutine; int number; } threads[ADBRIDGE_BARRIERS ? 1024 : 1];
    ADBRIDGE_NEXT_PHASE(block);
    for (unsigned z = 0; z < bz; z++)
      for (unsigned y = 0; y < by; y++)
        for (unsigned x = 0; x < bx; x++) {
          const unsigned ids[12] = {x, y, z, i, j, k, bx, by, bz, gx, gy, gz};
          const int number = (z * by + y) * bx + x;
          ADBRIDGE_NEXT_THREAD(number);
          void* thread = adbridge_step(ids, slots, vote, touched, storage);
          if (ADBRIDGE_BARRIERS && !adbridge_release_if_done(thread))
            threads[alive++] = {thread, number};
          if (ADBRIDGE_ALLOCATES && !ADBRIDGE_BARRIERS) storage->clear();
        }
    while (alive) {
      vote[1] = vote[0], vote[0] = 0;
      ADBRIDGE_NEXT_PHASE(block);
      int left = 0;
      for (int t = 0; t < alive; t++) {
        ADBRIDGE_NEXT_THREAD(threads[t].number);
        adbridge_resume(threads[t].coroutine);
        if (!adbridge_release_if_done(threads[t].coroutine)) threads[left++] = threads[t];
      }
      alive = left;
    }
    if (ADBRIDGE_BARRIERS) storage->clear();
  }
#endif
}

// False if the threads need more than `room` bytes at once, or more than the system has.
__attribute__((used)) bool adbridge_run(void** slots, const unsigned* size, long first, long last,
                                        char* touched, long room) {
  Storage storage(room);
#if ADBRIDGE_ALLOCATES
  if (_setjmp(storage.escape)) return storage.clear(), false;
#endif
  run_blocks(slots, size, first, last, touched, &storage);
  return true;
}

// This kernel's handler for XLA.
void* adbridge_handle(void* frame, void* kernel);
__attribute__((used)) void* adbridge_xla(void* frame) {
  return adbridge_handle(frame, (void*)adbridge_run);
}

}
