// A GPU thread's share of the launch's storage. The thread sees its bytes as consecutive, at made-up
// addresses with a high bit set. In memory, a warp's lanes take turns word by word, so the
// accesses of lanes that are in step coalesce.
typedef unsigned long Bytes;
struct Wave {  // _runtime/gpu.py passes one with each part of the grid
  char* memory;
  Bytes capacity;    // of each thread
  Bytes* shortfall;  // gets what a thread needed, if that was more. Null if it cannot be.
  unsigned first[3], grid[3];
};
struct Storage {
  Wave wave;
  char* own;
  Bytes left, marked;
};
// Not the sign: LLVM would test that by comparing pointers, which it may move to another state space.
constexpr Bytes MADE_UP = 1ul << 62, WORD = 4, LANES = 32;

extern "C" {
__attribute__((const)) unsigned adbridge_id(int);
__attribute__((const)) Storage* adbridge_storage();
[[noreturn]] void adbridge_give_up();
}
#define ADBRIDGE_DEFINE extern "C" __attribute__((used))

// From an index as x, y and z, and the sizes that go with it.
static Bytes rank(int index) {
  const int size = index + 6;
  return (Bytes(adbridge_id(index + 2)) * adbridge_id(size + 1) + adbridge_id(index + 1)) *
             adbridge_id(size) + adbridge_id(index);
}

ADBRIDGE_DEFINE void adbridge_begin_wave(const Wave* wave) {
  const unsigned thread = rank(0), threads = adbridge_id(6) * adbridge_id(7) * adbridge_id(8);
  const Bytes warp = rank(3) * ((threads + LANES - 1) / LANES) + thread / LANES;
  char* const own = wave->memory + warp * wave->capacity * LANES + thread % LANES * WORD;
  *adbridge_storage() = {*wave, own, wave->capacity & -16};
}

// As `adbridge_id`, but blockIdx and gridDim are those of the whole launch.
ADBRIDGE_DEFINE unsigned adbridge_id_in_grid(int which) {
  const Wave& wave = adbridge_storage()->wave;
  if (which >= 9) return wave.grid[which - 9];
  return adbridge_id(which) + (which / 3 == 1 ? wave.first[which - 3] : 0);
}

// From the end, so that no address is a constant: LLVM takes one to be in any state space it likes.
ADBRIDGE_DEFINE char* adbridge_allocate(Bytes bytes) {
  auto& [wave, own, left, marked] = *adbridge_storage();
  if (__builtin_expect(bytes > left, false)) {
    if (!wave.shortfall) __builtin_trap();  // a fault of ours must not go unseen
    const Bytes needed = bytes < MADE_UP ? wave.capacity - left + bytes : bytes;
    __atomic_fetch_max(wave.shortfall, needed, __ATOMIC_RELAXED);
    adbridge_give_up();
  }
  return (char*)(MADE_UP + (left -= (bytes + 15) & -16));
}

ADBRIDGE_DEFINE void adbridge_mark_storage() { adbridge_storage()->marked = adbridge_storage()->left; }
ADBRIDGE_DEFINE void adbridge_reuse_storage() { adbridge_storage()->left = adbridge_storage()->marked; }

static char* locate(char* own, char* pointer, bool is_stored, bool is_word) {
  const Bytes within = is_word ? 0 : Bytes(pointer) % WORD;
  return is_stored || Bytes(pointer) & MADE_UP ? own + (Bytes(pointer) - within) * LANES + within : pointer;
}
// The flags say what the compiler knows: that it is in the storage, and that it starts a word.
ADBRIDGE_DEFINE char* adbridge_locate(char* pointer, int is_stored, int is_word) {
  return locate(adbridge_storage()->own, pointer, is_stored, is_word);
}

// As memmove; or with no `from`, as memset. It runs seldom, so it is not inlined.
ADBRIDGE_DEFINE void adbridge_copy(char* own, char* to, char* from, int byte, Bytes bytes) {
  const bool is_word = !((Bytes(to) | Bytes(from) | bytes) % WORD);
  for (Bytes step = is_word ? WORD : 1, done = 0; done < bytes; done += step) {
    const Bytes at = to < from ? done : bytes - step - done;
    char *target = locate(own, to + at, false, false), *source = locate(own, from + at, false, false);
    if (is_word) *(unsigned*)target = from ? *(unsigned*)source : byte * 0x01010101u;
    else *target = from ? *source : byte;
  }
}
ADBRIDGE_DEFINE void adbridge_move(char* to, char* from, Bytes bytes) {
  if (bytes) adbridge_copy(adbridge_storage()->own, to, from, 0, bytes);
}
ADBRIDGE_DEFINE void adbridge_fill(char* to, char byte, Bytes bytes) {
  adbridge_copy(adbridge_storage()->own, to, nullptr, byte & 255, bytes);
}
