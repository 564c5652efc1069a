// What one core's threads allocate: a pullback's tapes, and local arrays of variable length. As on a
// GPU, it is cut from one buffer and never freed in part. If it runs out, the launch runs again.
extern "C" {
void* aligned_alloc(unsigned long, unsigned long);
void* calloc(unsigned long, unsigned long);
void free(void*);
__attribute__((returns_twice)) int _setjmp(long*);
[[noreturn]] void _longjmp(long*, int);
}

struct Storage {
  char *memory, *end;
  unsigned long capacity;
  struct { unsigned long bottom, top; } used, marked;  // bytes from each end
  unsigned long needed;  // by the allocation that failed
  char* frames;          // of a block's coroutines
  unsigned long frame_bytes;
  unsigned threads, started;
  char* blocks;  // of a cooperative launch
  long escape[64];  // a jmp_buf of any host: where the launch goes on after a failure
  // The rest is for the guards.
  Report* report;
  long alarms, alarmed_block;
  unsigned long* shared_tickets;
  bool is_stopped;

  [[noreturn]] void stop() { is_stopped = true, _longjmp(escape, 1); }

  void require(unsigned long bytes) {
    const unsigned long taken = used.bottom + used.top;
    if (__builtin_expect(bytes <= capacity - taken, true)) return;
    needed = long(bytes) < 0 ? bytes : taken + bytes;
    _longjmp(escape, 1);
  }
};
constexpr unsigned long REACH = 1ul << 31;  // of the lanes' offsets

extern "C" __attribute__((used)) void* adbridge_malloc(Storage* storage, unsigned long bytes) {
  char* const start = storage->memory + storage->used.bottom;
  storage->require(bytes), storage->used.bottom += (bytes + 15) & -16;
  return start;
}

// With checkpoints, all that was allocated after the mark is freed before each segment.
extern "C" __attribute__((used)) void adbridge_set_mark(Storage* storage) { storage->marked = storage->used; }
extern "C" __attribute__((used)) void adbridge_free_to_mark(Storage* storage) { storage->used = storage->marked; }

// One copy for all lanes. It gives an offset from the end.
extern "C" __attribute__((used)) int adbridge_allocate_once(Storage* storage, unsigned long bytes) {
  storage->require(bytes < REACH && storage->used.top + bytes < REACH ? bytes : -1);
  return -(storage->used.top += (bytes + 15) & -16);
}

// A copy for each lane. cpu/lanes/private.py has the layout.
extern "C" __attribute__((used)) unsigned adbridge_allocate_rows(Storage* storage, unsigned long bytes) {
  const unsigned long start = storage->used.bottom / ADBRIDGE_LANES;
  const bool is_in_reach = bytes < REACH && start + bytes < REACH;
  adbridge_malloc(storage, is_in_reach ? ((bytes + 7) & -8) * ADBRIDGE_LANES : -1);
  return start;
}

extern "C" __attribute__((used))
void* adbridge_frame(Storage* storage, unsigned long bytes, unsigned long alignment) {
  if (!storage->frames) {
    storage->frame_bytes = (bytes + alignment - 1) & -alignment;
    storage->frames = (char*)aligned_alloc(alignment, storage->frame_bytes * storage->threads);
    if (!storage->frames) storage->needed = -1, _longjmp(storage->escape, 1);
  }
  return storage->frames + storage->frame_bytes * storage->started++;
}
