// Checked mode: finds accesses that are out of bounds, and races. _runtime/checks.py makes the
// tables and reads the result. Blocks run in turn, and so do a block's threads between two barriers.
// That stretch is a phase. Two accesses can race if they are in different blocks; or in one phase,
// unless they are in one warp, and a chain of warp operations leads from the first to the second.
enum : long { READ, STORE, ATOMIC, INTEGER_STORE };
enum : long { OUT_OF_BOUNDS = 1, RACE, ABSENT_LANE, NOT_IN_MASK, BAD_WIDTH };

struct Visits {  // of one kind, to one element
  unsigned first_block;  // counted from 1; 0 if there has been none
  unsigned phase;        // the latest with such a visit
  unsigned short first_thread, phase_thread;  // the first ever, and the first in that phase
  unsigned lanes;    // those of that thread's warp whose visits no later one has followed
  unsigned tick;     // of the latest of these
  int other_thread;  // one of another warp, or -1
};
struct Element {
  Visits visits[3];
  unsigned last_to_store;
};
struct Region {
  char* start;
  long bytes, element_bytes, is_shared;
  Element* elements;  // null if nothing writes to it
};

struct Checks {
  long fault, region, offset, bytes;          // the first fault
  long kinds[2], blocks[2], threads[2];       // of a race's two accesses
  long block, thread, phase;                  // of what runs now
  long blind_site, blind_thread, blind_block; // of the first read from a lane that took no part
  long filler;                                // what such a read gives
  long tick;                                  // counts the warp operations
  char* scratch;
  unsigned (*known)[32];  // for a thread and a lane: it follows that lane's visits before this tick
  long count;
  Region regions[];

  bool note(long found, long at, long where, long size) {
    if (fault) return false;
    fault = found, region = at, offset = where, bytes = size;
    return true;
  }

  void next_phase(long number) { block = number, phase++; }
  void enter(long number) { thread = number; }

  // The lanes in `group` have met. Their warp starts at thread `first`.
  void meet(long first, unsigned group, unsigned mask, unsigned absent, int site) {
    const unsigned wrong = group & ~mask ?: absent;
    if (wrong && note(group & ~mask ? NOT_IN_MASK : ABSENT_LANE, site, mask, 0))
      blocks[0] = block, threads[0] = first + __builtin_ctz(wrong);
    tick++;
    for (int lane = 0; lane < 32; lane++) {
      unsigned latest = group >> lane & 1 ? tick : 0;
      for (int i = 0; i < 32; i++)
        if (group >> i & 1 && known[first + i][lane] > latest) latest = known[first + i][lane];
      for (int i = 0; i < 32; i++)
        if (group >> i & 1) known[first + i][lane] = latest;
    }
  }

  void read_nothing(long reader, int source, int site) {
    if (source < 0 && note(BAD_WIDTH, site, 0, 0)) blocks[0] = block, threads[0] = reader;
    if (!blind_site) blind_site = site + 1, blind_thread = reader, blind_block = block;
  }
  void fill(bool is_float, bool is_double, void* result) {
    const float f32 = filler;
    const double f64 = filler;
    __builtin_memcpy(result, is_float ? (void*)&f32 : is_double ? (void*)&f64 : &filler, is_float ? 4 : 8);
  }

  // The lanes among these visits that the running thread does not follow.
  unsigned concurrent(const Visits& earlier) {
    if (earlier.phase_thread / 32 != thread / 32) return earlier.lanes;
    unsigned found = earlier.lanes & ~(1u << thread % 32);
    for (unsigned left = found; left; left &= left - 1)
      if (known[thread][__builtin_ctz(left)] > earlier.tick) found &= ~(left & -left);
    return found;
  }
  // A thread whose visit in this phase may come at the same time as the running one's, or -1.
  long rival(const Visits& earlier) {
    if (earlier.phase != phase) return -1;
    if (const unsigned lanes = concurrent(earlier)) return (earlier.phase_thread & -32) + __builtin_ctz(lanes);
    return earlier.other_thread;
  }

  void visit(long at, long index, long kind, bool changes) {
    const Region& array = regions[at];
    Element& element = array.elements[index];
    const bool integer = kind == INTEGER_STORE;
    if (integer) kind = STORE;
    const bool stored = element.visits[STORE].phase == phase;
    // A block's threads may all store one value, and each may then read it. So may blocks, if it is
    // an integer, which has no derivative.
    const bool repeats = kind == STORE && !changes;
    const bool own = kind == READ && stored && element.last_to_store == thread;
    for (long other = READ; other <= ATOMIC; other++) {
      const Visits& earlier = element.visits[other];
      if (!earlier.first_block || (other == kind && kind != STORE)) continue;
      const bool across = !array.is_shared && earlier.first_block != block + 1 &&
                          !(integer && repeats && other == STORE);
      const bool within = rival(earlier) >= 0 && (other == ATOMIC || !((repeats && stored) || own));
      if ((across || within) && note(RACE, at, index * array.element_bytes, array.element_bytes)) {
        kinds[0] = other, kinds[1] = kind;
        blocks[0] = across ? earlier.first_block - 1 : block, blocks[1] = block;
        threads[0] = across ? earlier.first_thread : rival(earlier), threads[1] = thread;
      }
    }
    Visits& now = element.visits[kind];
    if (!now.first_block) now.first_block = block + 1, now.first_thread = thread;
    if (now.phase != phase) now.phase = phase, now.phase_thread = thread, now.lanes = 0, now.other_thread = -1;
    if (now.phase_thread / 32 != thread / 32) now.other_thread = thread;
    else now.lanes = concurrent(now) | 1u << thread % 32, now.tick = tick;
    if (kind == STORE) element.last_to_store = thread;
  }
};

#define ADBRIDGE_CHECKS(call) ((Checks*)touched)->call

// `region` is -1 if the pointer may be in any, and -2 if it may also be in none, as in a local array.
// `value` has the bytes to be stored, if they are known. An access that is out of bounds is sent to
// scratch memory, so that the kernel runs on.
extern "C" __attribute__((used, noinline)) void* adbridge_check(
    char* address, long bytes, long region, long kind, const char* value, Checks* checks) {
  long nearest = -1, least = 0;
  for (long r = region < 0 ? 0 : region; r < (region < 0 ? checks->count : region + 1); r++) {
    const Region& array = checks->regions[r];
    const long offset = address - array.start;
    if (offset >= 0 && bytes >= 0 && bytes <= array.bytes - offset) {
      bool changes = !value;
      for (long i = 0; i < bytes && !changes; i++) changes = value[i] != address[i];
      if (array.elements)
        for (long i = offset / array.element_bytes; i * array.element_bytes < offset + bytes; i++)
          checks->visit(r, i, kind, changes);
      return address;
    }
    if (nearest < 0 || __builtin_labs(offset) < least) nearest = r, least = __builtin_labs(offset);
  }
  if (region == -2 || !bytes) return address;
  checks->note(OUT_OF_BOUNDS, nearest, address - checks->regions[nearest].start, bytes);
  return checks->scratch;
}
