// Checked mode: finds accesses that are out of bounds, races and failed assertions.
// _runtime/checks/trial.py makes the tables and reads the result.
//
// Blocks run in turn, and so do a block's threads between two barriers. That stretch is a phase. Two
// accesses can race if they are in different blocks; or in one phase, unless they are in one warp,
// and a chain of warp operations leads from the first to the second. No two race across a grid's barrier.
enum Use : long { READ, STORE, ATOMIC, INTEGER_STORE, SCATTERED_INTEGER_STORE, UPDATE, PEEK, ACQUIRE };
enum Fault : long { NO_FAULT, OUT_OF_BOUNDS, RACE, RACE_IN_WARP, ASSERTION, ABSENT_LANE, NOT_IN_MASK, BAD_WIDTH, ABSENT_BLOCK };
constexpr long PAGE = 256, SCRATCH = 8192, SUSPECTS = 1 << 16;

struct Visits {  // of one kind, to one element
  unsigned first_block;  // counted from 1; 0 if there has been none
  unsigned phase;        // the latest with such a visit
  unsigned short first_thread, phase_thread;  // the first ever, and the first in that phase
  unsigned short first_line, latest_line;
  unsigned lanes;    // those of that thread's warp whose visits no later one has followed
  unsigned tick;     // of the latest of these
  int other_thread;  // one of another warp, or -1
};
struct Element {
  Visits visits[3];  // READ, STORE and ATOMIC
  unsigned last_to_store;
};
// The kernel writes to a copy. A page of that is filled, and given elements, when it is first used.
// Arguments that overlap share all but `first`.
struct Region {
  char* copy;
  const char* original;  // null for zeros
  long first, bytes, granule, is_shared;
  unsigned long* pages;  // for each, 1 more than its first element's place; null if nothing writes
};
struct Side { long use, block, thread, line; };
// A store that races with reads: those of other threads in this phase, or of other blocks if it is 0.
struct Suspect { long element, phase, writer; };  // the element is counted from 1

struct Checks {
  // What to look for.
  long is_strict;      // or else only what makes a result wrong on a GPU
  long fuel;           // the run stops when its accesses have used this up
  long filler;         // what is read from a lane that took no part
  long odd_loads;      // so many loads out of bounds give `odd_byte`; any later ones give zeros
  long odd_byte;
  long most_loads;     // one more load out of bounds is a fault
  Element* elements;   // null if races do not matter
  long most_elements;
  Suspect* suspects;   // a hash table; with one, a race between a read and a store is only noted there
  long spoils_reads;   // the reads that it has give `odd_byte`
  // What was found.
  long fault, region, offset, bytes, extent;  // the first fault
  Side sides[2];                              // the access, after the earlier one that it races with
  Side blind;                                 // the first read from a lane that took no part
  long blind_reads, loads;                    // counts of those, and of loads out of bounds
  long suspect_count;
  long repeats, far_repeats;  // of threads that stored the float that another had, and of blocks
  // What runs now.
  long block, thread, phase;
  long settled;  // the last phase before the latest barrier of the whole grid
  long has_acquired;
  long tick;  // counts the warp operations
  long used_elements;
  Storage* storage;
  char* scratch;
  unsigned (*known)[32];  // for a thread and a lane: it follows that lane's visits before this tick
  Region* regions;

  [[noreturn]] void fail(Fault found, long line, long use = READ) {
    fault = found, sides[1] = {use, block, thread, line};
    storage->stop();
  }

  void next_phase(long number) {
    if (number != block) has_acquired = false;
    block = number, phase++;
  }
  void enter(long number) { thread = number; }
  void settle() { settled = phase; }
  void miss(long ended) { offset = ended, fail(ABSENT_BLOCK, 0); }

  // The lanes in `group` have converged. Their warp starts at thread `first`.
  __attribute__((noinline)) void synchronise(long first, unsigned group, unsigned mask, unsigned absent, int line) {
    if (const unsigned wrong = group & ~mask ?: absent; wrong && is_strict)
      thread = first + __builtin_ctz(wrong), offset = mask, fail(group & ~mask ? NOT_IN_MASK : ABSENT_LANE, line);
    if (fuel -= 32; fuel < 0) storage->stop();
    if (!elements) return;
    unsigned latest[32] = {};
    tick++;
    for (unsigned left = group; left; left &= left - 1)
      for (int lane = 0, i = __builtin_ctz(left); lane < 32; lane++)
        latest[lane] = __builtin_elementwise_max(latest[lane], known[first + i][lane]);
    for (unsigned left = group; left; left &= left - 1) latest[__builtin_ctz(left)] = tick;
    for (unsigned left = group; left; left &= left - 1)
      __builtin_memcpy(known[first + __builtin_ctz(left)], latest, sizeof latest);
  }

  void read_nothing(long reader, int source, int line) {
    if (source < 0 && is_strict) thread = reader, fail(BAD_WIDTH, line);
    if (!blind_reads++) blind = {READ, block, reader, line};
  }
  void fill(bool is_float, bool is_double, void* result) {
    const float f32 = filler;
    const double f64 = filler;
    __builtin_memcpy(result, is_float ? (void*)&f32 : is_double ? (void*)&f64 : &filler, is_float ? 4 : 8);
  }

  // The lanes among these visits that the running thread does not follow.
  __attribute__((noinline)) unsigned concurrent(const Visits& earlier) {
    if (earlier.phase_thread / 32 != thread / 32) return earlier.lanes;
    unsigned found = earlier.lanes & ~(1u << thread % 32);
    for (unsigned left = tick ? found : 0; left; left &= left - 1)
      if (known[thread][__builtin_ctz(left)] > earlier.tick) found &= ~(left & -left);
    return found;
  }
  // A thread whose visit in this phase may come at the same time as the running one's, or -1.
  long rival(const Visits& earlier) {
    if (earlier.phase != phase) return -1;
    if (const unsigned lanes = concurrent(earlier)) return (earlier.phase_thread & -32) + __builtin_ctz(lanes);
    return earlier.other_thread;
  }

  // Its entry, or the free one where it belongs.
  __attribute__((noinline)) Suspect& suspect(const Element& element, long phase) {
    const long number = &element - elements + 1;
    for (unsigned long at = (number * 0x9E3779B1ul + phase * 0x85EBCA6Bul) >> 8;; at++)
      if (Suspect& x = suspects[at % SUSPECTS]; !x.element || (x.element == number && x.phase == phase)) return x;
  }
  void note_suspect(const Element& element, long phase, long writer) {
    Suspect& entry = suspect(element, phase);
    if (!entry.element) suspect_count++, entry = {&element - elements + 1, phase, writer};
  }
  bool is_racing_read(const Element& element) {
    const Suspect &near = suspect(element, phase), &far = suspect(element, 0);
    return (near.element && near.writer != thread) || (far.element && far.writer != block);
  }

  void visit(Element& element, bool is_shared, Use use, bool changes, long line) {
    const bool is_integer = use == INTEGER_STORE || use == SCATTERED_INTEGER_STORE;
    const long kind = use == ATOMIC || use == ACQUIRE ? ATOMIC : use == READ || use == PEEK ? READ : STORE;
    for (Visits& earlier : element.visits)
      if (ADBRIDGE_FOR_THE_GRID && earlier.phase <= settled) earlier.first_block = 0;
    const bool stored = element.visits[STORE].phase == phase;
    // A block's threads may all store one value, and each may then read it. So may blocks, but the
    // strict check allows that only for an integer, which has no derivative.
    const bool is_same = kind == STORE && !changes && (is_strict || use != UPDATE);
    const bool own = kind == READ && stored && element.last_to_store == thread;
#pragma nounroll
    for (long other = READ; other <= ATOMIC && (is_strict || !has_acquired); other++) {
      const Visits& earlier = element.visits[other];
      if (!earlier.first_block || (other == kind && kind != STORE)) continue;
      if (!is_strict && other == STORE && use == SCATTERED_INTEGER_STORE) continue;
      const long near = rival(earlier);
      const bool is_far = !is_shared && earlier.first_block != block + 1;
      const bool across = is_far && !(is_same && other == STORE && (is_integer || !is_strict));
      const bool within = near >= 0 && (other == ATOMIC || !((is_same && stored) || own));
      if (other == STORE && kind == STORE && !is_integer) repeats += is_far || near >= 0, far_repeats += is_far;
      if (!across && !within) continue;
      if (suspects && other + kind == READ + STORE && suspect_count < SUSPECTS / 2) {
        if (across) note_suspect(element, 0, kind == STORE ? block : earlier.first_block - 1);
        if (within) note_suspect(element, phase, kind == STORE ? thread : near);
        continue;
      }
      sides[0] = across ? Side{other, earlier.first_block - 1, earlier.first_thread, earlier.first_line}
                        : Side{other, block, near, earlier.latest_line};
      fail(!across && near / 32 == thread / 32 ? RACE_IN_WARP : RACE, line, kind);
    }
    Visits& now = element.visits[kind];
    if (!now.first_block) now.first_block = block + 1, now.first_thread = thread, now.first_line = line;
    if (now.phase != phase) now.phase = phase, now.phase_thread = thread, now.lanes = 0, now.other_thread = -1;
    if (now.phase_thread / 32 != thread / 32) now.other_thread = thread;
    else now.lanes = concurrent(now) | 1u << thread % 32, now.tick = tick;
    now.latest_line = line;
    if (kind == STORE) element.last_to_store = thread;
  }

  __attribute__((noinline)) void open_page(const Region& array, long page) {
    const long start = page * PAGE, left = array.bytes - start;
    if (array.original) __builtin_memcpy(array.copy + start, array.original + start, left < PAGE ? left : PAGE);
    array.pages[page] = used_elements + 1;
    if (elements && (used_elements += PAGE / array.granule) > most_elements) storage->stop();
  }

  __attribute__((noinline)) char* follow(const Region& array, Use use, const char* value, long line, char* address) {
    const long start = array.first + offset, end = start + bytes, own = offset;
    for (long page = start / PAGE; page * PAGE < end; page++)
      if (!array.pages[page]) open_page(array, page);
    has_acquired |= use == ACQUIRE;
    if (!elements || (use == PEEK && !is_strict)) return address;
    const bool changes = !value || __builtin_memcmp(value, array.copy + start, bytes);
    const int shift = __builtin_ctzl(array.granule);
    for (long at = start & -array.granule; at < end; at += array.granule, fuel -= 4) {
      offset = at > start ? own + at - start : own;
      Element& element = elements[array.pages[at / PAGE] - 1 + (at % PAGE >> shift)];
      visit(element, array.is_shared, use, changes, line);
      if (!spoils_reads || use != READ || !is_racing_read(element)) continue;
      if (bytes > SCRATCH - array.granule) fail(RACE, line);
      if (address != scratch) address = (char*)__builtin_memcpy(scratch, address, bytes);
      __builtin_memset(scratch + (offset - own), odd_byte, array.granule);
    }
    return address;
  }
};

#define ADBRIDGE_CHECKS(call) ((Checks*)touched)->call

// Gives the address to use. `region` is -1 for a null pointer. `value` has the bytes to be stored, if
// they are known.
extern "C" __attribute__((used, noinline))
void* adbridge_check(Checks* checks, char* address, long region, long offset, long extent, long bytes,
                     Use use, long line, const char* value) {
  if (--checks->fuel < 0) checks->storage->stop();
  if (!bytes) return address;
  const bool is_inside = offset >= 0 && bytes > 0 && bytes <= extent - offset;
  if (is_inside && !checks->regions[region].pages) return address;
  checks->region = region, checks->offset = offset, checks->bytes = bytes, checks->extent = extent;
  if (is_inside) return checks->follow(checks->regions[region], use, value, line, address);
  const bool is_load = use == READ || use == PEEK;
  if (!is_load || (unsigned long)bytes > SCRATCH || checks->loads == checks->most_loads)
    checks->fail(OUT_OF_BOUNDS, line, is_load ? READ : use == ATOMIC || use == ACQUIRE ? ATOMIC : STORE);
  return __builtin_memset(checks->scratch, checks->loads++ < checks->odd_loads ? checks->odd_byte : 0, bytes);
}

extern "C" __attribute__((used, noinline)) void adbridge_check_failed(Checks* checks, long assertion) {
  checks->offset = assertion, checks->fail(ASSERTION, 0);
}
