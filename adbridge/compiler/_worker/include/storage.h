// What one core's threads allocate: a pullback's tapes, local arrays of variable length, and
// coroutines. Every allocation is listed, so all can be freed whatever the kernel did.
extern "C" {
void* malloc(unsigned long);
void free(void*);
__attribute__((returns_twice)) int _setjmp(long*);
[[noreturn]] void _longjmp(long*, int);
}

struct alignas(16) Allocation {
  Allocation *previous, *next;
  long bytes;
};

struct Storage {
  Allocation list;  // circular
  long room;
  long used = 0;  // of `small`, which is freed only as a whole
  alignas(16) char small[ADBRIDGE_ALLOCATES ? 32768 : 16];
  long escape[32];  // where a launch goes on when an allocation fails

  Storage(long room) : list{&list, &list}, room(room) {}
  void release(Allocation* one) {
    one->previous->next = one->next, one->next->previous = one->previous;
    room += one->bytes;
    free(one);
  }
  void clear() {
    used = 0;
    while (list.next != &list) release(list.next);
  }
};

__attribute__((noinline)) static void* allocate_listed(Storage* storage, unsigned long bytes) {
  auto* one = bytes > storage->room ? nullptr : (Allocation*)malloc(sizeof(Allocation) + bytes);
  if (!one) _longjmp(storage->escape, 1);
  *one = {&storage->list, storage->list.next, (long)bytes};
  one->previous->next = one->next->previous = one;
  storage->room -= bytes;
  return one + 1;
}

extern "C" __attribute__((used)) void* adbridge_malloc(Storage* storage, unsigned long bytes) {
  if (bytes >= sizeof storage->small - storage->used) return allocate_listed(storage, bytes);
  char* memory = storage->small + storage->used;
  storage->used += (bytes + 15) & -16;
  return memory;
}

extern "C" __attribute__((used)) void adbridge_free(Storage* storage, void* memory) {
  const bool is_small = (unsigned long)memory - (unsigned long)storage->small < sizeof storage->small;
  if (memory && !is_small) storage->release((Allocation*)memory - 1);
}
