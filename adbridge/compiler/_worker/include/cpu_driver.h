// Runs blocks `first` to `last` of a launch on the calling core.
// ids: threadIdx, blockIdx, blockDim and gridDim, as x, y and z. The macros ADBRIDGE_BARRIERS,
// ADBRIDGE_LANES and ADBRIDGE_SHARED_SLOT describe the kernel.
extern "C" {
// With barriers a thread is a coroutine, and this returns it, paused at its first.
void* adbridge_step(const unsigned* ids, void** slots, int* vote, char* touched);
void adbridge_resume(void* thread);
bool adbridge_release_if_done(void* thread);

__attribute__((used)) void adbridge_run(void** __restrict given, const unsigned* __restrict size,
                                        long first, long last, char* __restrict touched) {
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
            adbridge_step(ids, slots, nullptr, touched);
          }
  }
#else
  for (long block = first; block < last; block++) {
    const unsigned i = block % gx, j = block / gx % gy, k = block / gx / gy;
    if (shared_bytes) __builtin_memset(slots[ADBRIDGE_SHARED_SLOT], 0, shared_bytes);
    // vote[0]: a thread that is still working has reached this barrier. vote[1]: the last result.
    int vote[2] = {0, 0}, alive = 0;
    void* threads[ADBRIDGE_BARRIERS ? 1024 : 1];
    for (unsigned z = 0; z < bz; z++)
      for (unsigned y = 0; y < by; y++)
        for (unsigned x = 0; x < bx; x++) {
          const unsigned ids[12] = {x, y, z, i, j, k, bx, by, bz, gx, gy, gz};
          void* thread = adbridge_step(ids, slots, vote, touched);
          if (ADBRIDGE_BARRIERS && !adbridge_release_if_done(thread)) threads[alive++] = thread;
        }
    while (alive) {
      vote[1] = vote[0], vote[0] = 0;
      int left = 0;
      for (int t = 0; t < alive; t++) {
        adbridge_resume(threads[t]);
        if (!adbridge_release_if_done(threads[t])) threads[left++] = threads[t];
      }
      alive = left;
    }
  }
#endif
}

// This kernel's handler for XLA.
void* adbridge_handle(void* frame, void* kernel);
__attribute__((used)) void* adbridge_xla(void* frame) {
  return adbridge_handle(frame, (void*)adbridge_run);
}

// Checked mode. A bad access is noted, and sent to scratch memory, so that the kernel runs on.
struct Checks {
  long count, region, offset, bytes;  // how many regions there are; the first bad access
  char* scratch;
  struct { char* start; long bytes; } regions[];
};

__attribute__((used)) void* adbridge_check(char* address, long bytes, long region, Checks* checks) {
  long nearest = region;
  for (long r = region < 0 ? 0 : region; r < (region < 0 ? checks->count : region + 1); r++) {
    const long offset = address - checks->regions[r].start;
    if (offset >= 0 && offset + bytes <= checks->regions[r].bytes) return address;
    if (nearest < 0 || __builtin_labs(offset) < __builtin_labs(address - checks->regions[nearest].start))
      nearest = r;
  }
  if (!checks->bytes) {
    checks->region = nearest, checks->bytes = bytes;
    checks->offset = address - checks->regions[nearest].start;
  }
  return checks->scratch;
}
}
