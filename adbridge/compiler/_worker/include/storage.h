// What one core's threads allocate: a pullback's tapes, and local arrays of variable length. As on a
// GPU, it is cut from one buffer and never freed in part. If it runs out, the launch runs again.
extern "C" {
void* aligned_alloc(unsigned long, unsigned long);
void free(void*);
__attribute__((returns_twice)) int _setjmp(long*);
[[noreturn]] void _longjmp(long*, int);
}

struct Storage {
  char* memory;
  unsigned long capacity, used;
  unsigned long needed;  // by the allocation that failed
  char* frames;          // of a block's coroutines
  unsigned long frame_bytes;
  unsigned threads, started;
  long escape[32];  // where the launch goes on after a failure
};

extern "C" __attribute__((used)) void* adbridge_malloc(Storage* storage, unsigned long bytes) {
  const unsigned long start = storage->used;
  if (__builtin_expect(bytes > storage->capacity - start, false)) {
    storage->needed = long(bytes) < 0 ? bytes : start + bytes;
    _longjmp(storage->escape, 1);
  }
  storage->used += (bytes + 15) & -16;
  return storage->memory + start;
}

// For all lanes. passes/lanes/private.py has the layout.
extern "C" __attribute__((used)) unsigned adbridge_allocate_rows(Storage* storage, unsigned long bytes) {
  const unsigned long start = storage->used / ADBRIDGE_LANES, REACH = 1ul << 31;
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
