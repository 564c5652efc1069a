// Runs blocks `first` to `last` of a launch on the calling core.
// ids: threadIdx, blockIdx, blockDim and gridDim, as x, y and z. cpu/backend.py defines the macros
// that describe the kernel. `touched` is the table of marked pages, or in checked mode the `Checks`.
extern "C" {
#if ADBRIDGE_ALLOCATES || ADBRIDGE_BARRIERS || ADBRIDGE_MAY_STOP || ADBRIDGE_FLUSHES
// Out of the function that calls setjmp, which is not optimised well, or that changes modes.
__attribute__((noinline))
#endif
static void run_blocks(void** __restrict given, const unsigned* __restrict size, long first,
                       long last, char* __restrict touched, Storage* storage) {
  void* slots[ADBRIDGE_SLOTS];
  __builtin_memcpy(slots, given, sizeof slots);
#if ADBRIDGE_FOR_THE_GRID
  run_together({slots, size, touched, storage}, first, last);
#elif ADBRIDGE_LANES > 1 && !ADBRIDGE_BARRIERS
  const unsigned bx = size[0], by = size[1], bz = size[2], gx = size[3], gy = size[4], gz = size[5];
  // No barriers, so a row of threads can run on across the blocks, as memory usually does.
  for (long block = first, to, from; block < last; block += to - from) {
    const long row = block / gx;
    const unsigned j = row % gy, k = row / gy;
    from = block - row * gx, to = last - row * gx < gx ? last - row * gx : gx;
    if (const long most = (from / BLOCKS_IN_A_RUN + 1) * BLOCKS_IN_A_RUN; by * bz > 1 && to > most) to = most;
    for (unsigned z = 0; z < bz; z++)
      for (unsigned y = 0; y < by; y++)
        for (unsigned i = from; i < to; i++)
          for (unsigned x = 0; x < bx; x += ADBRIDGE_LANES) {
            const unsigned ids[12] = {x, y, z, i, j, k, bx, by, bz, gx, gy, gz};
            adbridge_step(ids, slots, nullptr, touched, storage);
            if (ADBRIDGE_ALLOCATES) storage->used = {};
          }
  }
#else
  const Blocks blocks{slots, size, touched, storage};
  Running running;
  for (long block = first; block < last; block++) {
    blocks.start(running, block);
#if ADBRIDGE_BARRIERS
    while (blocks.advance(running, block)) {}
    storage->used = {}, storage->started = 0;
#endif
  }
#endif
}

// OUTGROWN asks for another run, which will have more storage. EXHAUSTED means that the threads need
// more than `room` bytes at once, or more than the system has. STOPPED is the doing of a check.
__attribute__((used)) Outcome adbridge_run(void** slots, const unsigned* size, long first, long last,
                                           char* touched, unsigned long room, bool can_repeat,
                                           Report* report) {
#if ADBRIDGE_FLUSHES
  struct Flushing {  // the processor's own modes, for results and for operands
#ifdef __aarch64__
    const unsigned long before = __builtin_arm_rsr64("fpcr");
    Flushing() { __builtin_arm_wsr64("fpcr", before | 1 << 24); }
    ~Flushing() { __builtin_arm_wsr64("fpcr", before); }
#else
    const unsigned before = __builtin_ia32_stmxcsr();
    Flushing() { __builtin_ia32_ldmxcsr(before | 0x8040); }
    ~Flushing() { __builtin_ia32_ldmxcsr(before); }
#endif
  } flushing;
#endif
#if ADBRIDGE_ALLOCATES || ADBRIDGE_BARRIERS || ADBRIDGE_MAY_STOP
  constexpr unsigned long LEAST = 32768, GROWTH = 4;
  static unsigned long remembered;
  unsigned long wanted = can_repeat ? __atomic_load_n(&remembered, __ATOMIC_RELAXED) ?: LEAST : room;
  Storage storage{.threads = size[0] * size[1] * size[2], .report = report};
  if (ADBRIDGE_FOR_THE_GRID) storage.threads *= last - first;
  ADBRIDGE_CHECKS(storage = &storage);
  if (const long bytes = (long)slots[ADBRIDGE_SHARED_SLOT + 1]; ADBRIDGE_SHARED_GRANULE && bytes)
    if (!(storage.shared_tickets = (unsigned long*)calloc(bytes / (ADBRIDGE_SHARED_GRANULE ?: 1), 8)))
      return EXHAUSTED;
  if (wanted > room) wanted = room;
  if (ADBRIDGE_ALLOCATES)  // pages that are never used take no memory
    for (storage.capacity = wanted & -16; !(storage.memory = (char*)aligned_alloc(64, storage.capacity));)
      if (storage.capacity = storage.capacity / 2 & -16; storage.capacity < LEAST) return EXHAUSTED;
  storage.end = storage.memory + storage.capacity;
  const bool is_all = wanted == room || storage.capacity + 16 <= wanted;
  Outcome outcome;
  if (!_setjmp(storage.escape)) {
    run_blocks(slots, size, first, last, touched, &storage), outcome = DONE;
  } else if (storage.is_stopped) {
    outcome = STOPPED;
  } else {
    outcome = is_all || storage.needed > room ? EXHAUSTED : OUTGROWN;
    const unsigned long grown = GROWTH * storage.capacity, needed = storage.needed + 16;
    __atomic_store_n(&remembered, outcome == EXHAUSTED ? 0 : grown > needed ? grown : needed, __ATOMIC_RELAXED);
  }
  free(storage.memory), free(storage.frames), free(storage.blocks), free(storage.shared_tickets);
  return outcome;
#else
  return run_blocks(slots, size, first, last, touched, nullptr), DONE;
#endif
}

// This kernel's handler for XLA.
void* adbridge_handle(void* frame, void* kernel);
__attribute__((used)) void* adbridge_xla(void* frame) {
  return adbridge_handle(frame, (void*)adbridge_run);
}

}
