// Launches on the host: it prepares the arrays, shares the blocks out among the cores, and adds up
// their sums. Python and XLA both call it, with a descriptor that _runtime/cpu.py writes.
// ADBRIDGE_FLOATS(X) lists each float type as X(code, type).

// The built-in type would convert one element at a time.
struct Bfloat {
  unsigned short bits;
  Bfloat() = default;
  Bfloat(float x) : bits(rounded(x)) {}
  static unsigned short rounded(float x) {
    const unsigned word = __builtin_bit_cast(unsigned, x), nan = -unsigned(x != x);
    return ((word + 0x7fff + (word >> 16 & 1)) >> 16 & ~nan) | (0x7fff & nan);
  }
  operator float() const { return __builtin_bit_cast(float, unsigned(bits) << 16); }
  void operator+=(Bfloat term) { *this = float(*this) + float(term); }
};
#define __bf16 Bfloat

enum : long { ADBRIDGE_DTYPE_CODES };
enum : long { NUMBER, BUFFER, SCRATCH, UNTOUCHED };  // Entry::origin
enum : long { NONE = -2, ZERO = -1 };     // Entry::fill and store; from 0 on, a buffer's index
enum Inspection : long { PROCEED, PASSED, RECONSIDER, FINISHED, FAILED };  // as in _runtime/checks/inspection.py

// _runtime/plan.py says what these mean.
struct Entry {
  long origin, value, bytes, elements, fill, refill, store;
  long type, buffer_type;  // dtypes' codes; they differ if the fill and the store convert
  long is_summed;          // each core adds into its own copy
  long is_tagged;          // the kernel gets its address with the lowest bit set
  long has_tickets;        // those of include/claims.h
  long aligns;             // a buffer that is not aligned as on a GPU is copied; with 2, back again
  long window;             // the elements that each slab keeps to, if it is readied a piece at a time
  long plane;              // if it has such a window in each run of so many elements
  long refuses_nan;        // it is a result of speculative code
};
struct Descriptor {
  long block[3], grid[3], shared_bytes, most_cores, storage_bytes, can_repeat, marks_pages, is_cooperative;
  long is_plain;               // on one core, `launch_plainly` will do
  long slabs, slabs_at_once;   // _runtime/windows.py explains them. With no windows, all are one piece.
  long key, needs_inspection;  // the key is what `inspect` knows the launch by
  long slots, guard_slots, count;
  Entry entries[];  // the kernel's slots, those of its guards, then results that are only filled
};
// It follows the entries. The launch is repeated along `depth` leading axes of its buffers.
struct Batch {
  long depth, buffers, most_cores;
  long numbers[];  // each axis's size; then for each axis, each buffer's stride in bytes
};
typedef Outcome Kernel(char** slots, const unsigned* sizes, long first, long last, char* touched,
                       long storage_bytes, bool can_repeat, Report* report);
// Python's. It is asked before a launch with no report, and after one with an alarm or a NaN.
typedef Inspection Inspector(long key, char* const* buffers, const Report* report, bool is_stopped,
                             const char** message);

namespace {
constexpr long PAGE = 1L << ADBRIDGE_PAGE_BITS, MARKS = ADBRIDGE_PAGE_MARKS;

constexpr long HUGE_PAGE = 2 << 20, MOST_KEPT = 256 << 20;
long round_up(long bytes, long unit) { return (bytes + unit - 1) / unit * unit; }
long spaced(long bytes) { return round_up(bytes + 1, 64); }

char* new_pages(long bytes) {
  char* const memory = (char*)mmap(nullptr, bytes, READ_WRITE, PRIVATE_ANONYMOUS, -1, 0);
  return memory == (char*)-1 ? nullptr : memory;
}

// For new memory. Faulting in small pages takes longer than a simple kernel.
void prefer_huge_pages(char* memory, long bytes) {
  const long skip = round_up((long)memory, PAGE) - (long)memory;
  if (bytes >= HUGE_PAGE) ask_for_huge_pages(memory + skip, bytes - skip);
}

// Memory that a core keeps between launches. The caller's has the scratch arrays. A helper's has
// its page marks and its copies of the sums, which are left zero. Pages never used take no room.
struct Arena {
  char* memory;
  long bytes;

  bool reserve(long needed) {
    if (needed <= bytes) return true;
    release();
    if (needed > HUGE_PAGE) needed = round_up(needed, HUGE_PAGE);
    if (!(memory = new_pages(needed))) return false;
    prefer_huge_pages(memory, bytes = needed);
    return true;
  }
  void release() {
    if (bytes) munmap(memory, bytes);
    bytes = 0;
  }
};

Arena arenas[MOST_CORES];  // they belong to the launch that holds the pool

struct Launch {
  Kernel* kernel;
  const Descriptor& descriptor;
  char* const* buffers;
  Interrupts* interrupts;  // null if the launch is known to be short
  bool pooled;
  long cores, room;  // which each has for storage
  int outcome;  // the worst of the cores'
  char* scratch;
  char** tables;  // for each core: an address for each entry, its shared memory, its page marks
  Report* reports;  // for each core
  bool only_marks;  // the tables of tickets hold a byte for each element, as include/claims.h explains
  bool is_repeated;  // its storage ran out
  Meeting meeting;

  bool is_marked(const Entry& entry) { return only_marks && entry.has_tickets; }
  char** table(long core) { return tables + core * (descriptor.count + 2); }
  long share(long total, long core) { return total / cores * core + total % cores * core / cores; }

  void everywhere(void (*phase)(Launch&, long core)) { on_cores(cores, phase, *this); }

  bool is_realigned(const Entry& entry) { return entry.aligns && (long)buffers[entry.value] % 16; }

  // One core's scratch for an entry with a window.
  long piece(const Entry& entry) { return spaced(entry.window * descriptor.slabs_at_once * (entry.bytes / entry.elements)); }
  long scratch_for(const Entry& entry) {
    if (entry.origin != SCRATCH && !is_realigned(entry)) return 0;
    return entry.window ? cores * piece(entry) : spaced(entry.bytes);
  }

  bool allocate() {
    long sums = 0, scratch_bytes = 0;
    for (long i = 0; i < descriptor.count; i++) scratch_bytes += scratch_for(descriptor.entries[i]);
    if (scratch_bytes) {
      if (!pooled) scratch = (char*)aligned_alloc(64, scratch_bytes);
      else if (arenas[0].reserve(scratch_bytes)) scratch = arenas[0].memory;
      if (!scratch) return false;
    }
    char* next = scratch;
    for (long i = 0; i < descriptor.count; i++) {
      const Entry& entry = descriptor.entries[i];
      if (scratch_for(entry)) tables[i] = next, next += scratch_for(entry);
      else tables[i] = entry.origin == BUFFER ? buffers[entry.value] : (char*)entry.value;
      if (entry.origin == UNTOUCHED && !(tables[i] = new_pages(entry.bytes))) return false;
      if (entry.is_summed) sums += round_up(entry.bytes, PAGE);
    }
    for (long core = 0; core < cores; core++) {
      char** own = table(core);
      if (descriptor.shared_bytes) {
        own[descriptor.count] = (char*)aligned_alloc(64, spaced(descriptor.shared_bytes));
        if (!own[descriptor.count]) return false;
      }
      if (!core) continue;
      __builtin_memcpy(own, tables, descriptor.count * sizeof(char*));
      if (!sums) continue;
      if (!arenas[core].reserve(MARKS + sums)) return false;
      char* unused = own[descriptor.count + 1] = arenas[core].memory;
      __builtin_memset(unused, !descriptor.marks_pages, MARKS), unused += MARKS;
      for (long i = 0; i < descriptor.count; i++)
        if (descriptor.entries[i].is_summed)
          own[i] = unused, unused += round_up(descriptor.entries[i].bytes, PAGE);
    }
    return true;
  }

  void release() {
    if (!pooled) free(scratch);
    for (long i = descriptor.slots; i < descriptor.count; i++)
      if (descriptor.entries[i].origin == UNTOUCHED && tables[i]) munmap(tables[i], descriptor.entries[i].bytes);
    for (long core = 0; core < cores; core++) {
      free(table(core)[descriptor.count]);
      if (pooled && arenas[core].bytes > MOST_KEPT / cores) arenas[core].release();
    }
  }
};

// Unrolled, such loops would take LLVM far longer to compile.
#define ADBRIDGE_PLAIN_VECTORS _Pragma("clang loop vectorize_width(16) interleave_count(1) unroll(disable)")

template <class To, class From> void convert(To* __restrict to, const From* __restrict from, long count) {
  ADBRIDGE_PLAIN_VECTORS
  for (long i = 0; i < count; i++) to[i] = float(from[i]);
}

// A loop that assigned structs would not be vectorised.
void convert(Bfloat* __restrict to, const float* __restrict from, long count) {
  ADBRIDGE_PLAIN_VECTORS
  for (long i = 0; i < count; i++) to[i].bits = Bfloat::rounded(from[i]);
}

// Some elements, from one float type to another, by way of float.
__attribute__((noinline))
void convert(long first, long end, char* to, long to_type, const char* from, long from_type) {
  constexpr long PIECE = 2048;
  for (long at = first; at < end; at += PIECE) {
    const long count = end - at < PIECE ? end - at : PIECE;
    float piece[PIECE];
    float* const floats = to_type == FLOAT32 ? (float*)to + at : from_type == FLOAT32 ? (float*)from + at : piece;
#define LOAD(code, T) if (code != FLOAT32 && from_type == code) convert(floats, (const T*)from + at, count);
#define STORE(code, T) if (code != FLOAT32 && to_type == code) convert((T*)to + at, floats, count);
    ADBRIDGE_FLOATS(LOAD)
    ADBRIDGE_FLOATS(STORE)
  }
}

template <class T> bool has_nan(const T* array, long first, long end) {
  int found = 0;
  ADBRIDGE_PLAIN_VECTORS
  for (long at = first; at < end; at++) found |= -(array[at] != array[at]);
  return found;
}

// A derivative computes in these two types alone.
__attribute__((noinline)) bool has_nan(const Entry& entry, const char* array, long first, long end) {
  return entry.type == FLOAT32 ? has_nan((float*)array, first, end) : has_nan((double*)array, first, end);
}

// Gives some of an entry's elements, at `array`, their first contents.
__attribute__((noinline)) void fill(Launch& launch, const Entry& entry, char* array, long first, long end) {
  long fill = launch.is_repeated ? entry.refill : entry.fill;
  if (fill == NONE && launch.is_realigned(entry)) fill = entry.value;
  if (fill == NONE || first >= end) return;
  const long size = launch.is_marked(entry) ? 1 : entry.bytes / entry.elements;
  if (fill == ZERO) {
    __builtin_memset(array + first * size, 0, (end - first) * size);
  } else if (entry.type == entry.buffer_type) {
    __builtin_memcpy(array + first * size, launch.buffers[fill] + first * size, (end - first) * size);
  } else if (entry.buffer_type <= INT32) {
    const long mask = entry.buffer_type == INT32 ? -1L : 0xffffffffL;
    for (long at = first; at < end; at++) ((long*)array)[at] = ((int*)launch.buffers[fill])[at] & mask;
  } else {
    convert(first, end, array, entry.type, launch.buffers[fill], entry.buffer_type);
  }
}

void fill(Launch& launch, long core) {
  for (long i = 0; i < launch.descriptor.count; i++)
    if (const Entry& entry = launch.descriptor.entries[i]; !entry.window)
      fill(launch, entry, launch.tables[i], launch.share(entry.elements, core), launch.share(entry.elements, core + 1));
}

void write_sizes(const Descriptor& descriptor, unsigned* sizes) {
  for (int axis = 0; axis < 3; axis++)
    sizes[axis] = descriptor.block[axis], sizes[3 + axis] = descriptor.grid[axis];
}

void run(Launch& launch, long core) {
  const Descriptor& descriptor = launch.descriptor;
  char **own = launch.table(core), *slots[descriptor.slots + 2 + descriptor.guard_slots], ignored[MARKS];
  for (long i = 0; i < descriptor.slots; i++) slots[i] = own[i] + descriptor.entries[i].is_tagged;
  slots[descriptor.slots] = own[descriptor.count];
  slots[descriptor.slots + 1] = (char*)descriptor.shared_bytes;
  for (long i = descriptor.slots; i < descriptor.slots + descriptor.guard_slots; i++)
    slots[i + 2] = own[i] + launch.is_marked(descriptor.entries[i]);
  unsigned sizes[6];
  write_sizes(descriptor, sizes);
  const long blocks = descriptor.grid[0] * descriptor.grid[1] * descriptor.grid[2] / (descriptor.slabs ?: 1);
  char* const touched = own[descriptor.count + 1] ?: ignored;
  Report report{.meet = Meeting::meet, .meeting = &launch.meeting};
  int outcome = DONE;
  const long end = launch.share(descriptor.slabs, core + 1);
  // cpu_driver.h takes rows of threads along a run of blocks, and sums must keep that order.
  const long width = descriptor.grid[0], run = blocks == 1 && descriptor.block[1] * descriptor.block[2] > 1 ? BLOCKS_IN_A_RUN : 1;
  Pieces pieces;
  for (long first = launch.share(descriptor.slabs, core), last, limit = first; first < end && outcome == DONE; first = last) {
    if (first == limit) limit = end - first > descriptor.slabs_at_once ? first + descriptor.slabs_at_once : end;
    last = limit;
    if (launch.interrupts && !descriptor.is_cooperative) {
      if (launch.interrupts->stop()) { outcome = STOPPED; break; }
      const long cut = first + pieces.next(), at = cut % width, aligned = round_up(at, run);
      if (const long own = cut - at + (aligned < width ? aligned : width); own < limit) last = own;
    }
    const auto each_window = [&](auto work) {
      for (long i = 0; i < descriptor.slots; i++) {
        const Entry& entry = descriptor.entries[i];
        if (!entry.window) continue;
        const long from = first * entry.window, to = last * entry.window;
        if (entry.origin == SCRATCH) slots[i] = own[i] + core * launch.piece(entry) - from * (entry.bytes / entry.elements);
        const long plane = entry.plane ?: entry.elements;
        for (long start = 0; start < entry.elements; start += plane) {
          const long end = start + (to < plane ? to : plane);
          work(entry, slots[i], start + from, end < entry.elements ? end : entry.elements);
        }
      }
    };
    each_window([&](const Entry& entry, char* array, long from, long to) { fill(launch, entry, array, from, to); });
    outcome = launch.kernel(slots, sizes, first * blocks, last * blocks, touched, launch.room, descriptor.can_repeat, &report);
    each_window([&](const Entry& entry, char* array, long from, long to) {
      if (entry.refuses_nan) report.has_nan |= has_nan(entry, array, from, to);
      if (entry.store >= 0) convert(from, to, launch.buffers[entry.store], entry.buffer_type, array, entry.type);
    });
  }
  launch.reports[core] = report;
  if (outcome != DONE) __atomic_fetch_max(&launch.outcome, outcome, __ATOMIC_RELAXED), launch.meeting.call_off();
}

template <class T> void add(char* __restrict total, char* __restrict part, long bytes) {
  for (long i = 0; i < bytes / (long)sizeof(T); i++) ((T*)total)[i] += ((T*)part)[i];
  __builtin_memset(part, 0, bytes);
}

bool is_zero(const char* page) {
  long bits = 0;
  for (long at = 0; at < PAGE && !bits; at += 256)
    for (int i = 0; i < 32; i++) bits |= ((const long*)(page + at))[i];
  return !bits;
}

// Always in the cores' order, so a result does not change from run to run.
void add_up(Launch& launch, long core) {
  const Descriptor& descriptor = launch.descriptor;
  for (long i = 0; i < descriptor.count; i++) {
    const Entry& entry = descriptor.entries[i];
    if (!entry.is_summed) continue;
    const long bytes = entry.bytes;
    void (*adder)(char*, char*, long) = nullptr;
#define CHOOSE(code, T) if (entry.type == code) adder = add<T>;
    ADBRIDGE_FLOATS(CHOOSE)
    const long pages = round_up(bytes, PAGE) / PAGE;
    const long end = launch.share(pages, core + 1) * PAGE;
    for (long at = launch.share(pages, core) * PAGE; at < end; at += PAGE)
      for (long helper = 1; helper < launch.cores; helper++) {
        char* part = launch.table(helper)[i] + at;
        const char* marks = launch.table(helper)[descriptor.count + 1];
        const size_t page = (size_t)part / PAGE;  // a row that starts in the one before may reach it
        if ((marks[page % MARKS] || marks[(page - 1) % MARKS]) && !is_zero(part))
          adder(launch.tables[i] + at, part, bytes - at < PAGE ? bytes - at : PAGE);
      }
  }
}

void finish(Launch& launch, long core) {
  for (long i = 0; i < launch.descriptor.slots; i++) {
    const Entry& entry = launch.descriptor.entries[i];
    if (entry.window) continue;
    const long first = launch.share(entry.elements, core), end = launch.share(entry.elements, core + 1);
    if (entry.refuses_nan) launch.reports[core].has_nan |= has_nan(entry, launch.tables[i], first, end);
    if (entry.store >= 0)
      convert(first, end, launch.buffers[entry.store], entry.buffer_type, launch.tables[i], entry.type);
    else if (entry.aligns > 1 && launch.is_realigned(entry) && !core)  // it is a result
      __builtin_memcpy(launch.buffers[entry.value], launch.tables[i], entry.bytes);
  }
}

template <class T> long count_nonzero(const T* table, long from, long to) {
  long found = 0;
  for (; from + 128 <= to; from += 128) {  // a narrow sum vectorises better
    unsigned char part = 0;
    for (int i = 0; i < 128; i++) part += table[from + i] != 0;
    found += part;
  }
  for (; from < to; from++) found += table[from] != 0;
  return found;
}

void count_tickets(Launch& launch, long core) {
  for (long i = 0; i < launch.descriptor.count; i++)
    if (const Entry& entry = launch.descriptor.entries[i]; entry.has_tickets) {
      const long from = launch.share(entry.elements, core), to = launch.share(entry.elements, core + 1);
      const char* table = launch.tables[i];
      launch.reports[core].claims -= launch.only_marks ? count_nonzero(table, from, to) : count_nonzero((const long*)table, from, to);
    }
}

// Whether there were more claims than there are elements with one.
bool has_lost_claims(Launch& launch) {
  launch.everywhere(count_tickets);
  long lost = 0;
  for (long core = 0; core < launch.cores; core++) lost += launch.reports[core].claims;
  return lost;
}

long repeating[1 << 12];  // the latest keys whose launches have stored twice to an element

// Most small launches need only their buffers and a little scratch, zeroed or copied.
Outcome launch_plainly(Kernel* kernel, const Descriptor& descriptor, char* const* buffers, long room, Report& report) {
  char *slots[descriptor.count + 2], ignored[MARKS];
  for (long i = 0; i < descriptor.count; i++) {
    const Entry& entry = descriptor.entries[i];
    char* own = entry.origin == BUFFER ? buffers[entry.value] : (char*)entry.value;
    if (entry.origin == SCRATCH) own = (char*)round_up((long)__builtin_alloca(spaced(entry.bytes) + 64), 64);
    if (entry.fill == ZERO) __builtin_memset(own, 0, entry.bytes);
    else if (entry.fill != NONE) __builtin_memcpy(own, buffers[entry.fill], entry.bytes);
    slots[i < descriptor.slots ? i : i + 2] = own + entry.is_tagged;
  }
  slots[descriptor.slots] = slots[descriptor.slots + 1] = nullptr;
  unsigned sizes[6];
  write_sizes(descriptor, sizes);
  const long blocks = descriptor.grid[0] * descriptor.grid[1] * descriptor.grid[2];
  return blocks ? kernel(slots, sizes, 0, blocks, ignored, room, descriptor.can_repeat, &report) : DONE;
}

// With `pooled`, the caller holds the pool. `room` is for the storage of all its cores.
__attribute__((noinline))
Outcome launch_fully(Kernel* kernel, const Descriptor* descriptor, char* const* buffers, Interrupts* interrupts,
                     bool pooled, long room, Outcome so_far, long example, Report& report) {
  const long cores = pooled ? start_helpers(descriptor->most_cores) : 1;
  Launch launch{kernel, *descriptor, buffers, interrupts, pooled, cores, room / cores, so_far};
  char* tables[cores * (descriptor->count + 2)];
  Report reports[cores];
  __builtin_memset(launch.tables = tables, 0, sizeof tables), launch.reports = reports;
  const bool enough = launch.allocate();
  if (enough) {
    bool fills = false, sums = false, finishes = false, claims = false;
    for (long i = 0; i < descriptor->count; i++) {
      const Entry& entry = descriptor->entries[i];
      const bool is_realigned = launch.is_realigned(entry);
      fills |= !entry.window && (entry.fill != NONE || is_realigned);
      finishes |= !entry.window && (entry.store != NONE || is_realigned || entry.refuses_nan);
      sums |= entry.is_summed, claims |= entry.has_tickets;
    }
    long* const known = repeating + descriptor->key % (sizeof repeating / sizeof *repeating);
    launch.only_marks = claims && descriptor->can_repeat && __atomic_load_n(known, __ATOMIC_RELAXED) != descriptor->key;
    do {
      launch.is_repeated = launch.outcome == OUTGROWN;
      if (fills || launch.is_repeated) launch.everywhere(fill);
      launch.outcome = DONE, launch.meeting = {cores, interrupts};
      launch.everywhere(run);
      if (sums && cores > 1) launch.everywhere(add_up);  // which also clears their copies
      if (launch.only_marks && launch.outcome == DONE && has_lost_claims(launch)) {
        __atomic_store_n(known, descriptor->key, __ATOMIC_RELAXED);
        launch.only_marks = false, launch.outcome = OUTGROWN;
      }
    } while (launch.outcome == OUTGROWN);
    if (finishes) launch.everywhere(finish);
    const long blocks = descriptor->grid[0] * descriptor->grid[1] * descriptor->grid[2], first = example * blocks;
    for (const Report& own : reports) report.add(own.alarm, first + own.first, first + own.last), report.has_nan |= own.has_nan;
    if (claims && !launch.only_marks && cores > 1 && has_lost_claims(launch)) report.add(CLAIM_ALARM, first, first + blocks - 1);
  }
  launch.release();
  return enough ? Outcome(launch.outcome) : EXHAUSTED;
}

Outcome launch_one(Kernel* kernel, const Descriptor* descriptor, char* const* buffers, Interrupts* interrupts,
                   bool pooled, long room, long example, Report& report) {
  Outcome outcome = DONE;
  if (descriptor->is_plain && !pooled && !interrupts) {
    Report own{};
    if ((outcome = launch_plainly(kernel, *descriptor, buffers, room, own)) != OUTGROWN) {
      const long first = example * descriptor->grid[0] * descriptor->grid[1] * descriptor->grid[2];
      return report.add(own.alarm, first + own.first, first + own.last), outcome;
    }
  }
  return launch_fully(kernel, descriptor, buffers, interrupts, pooled, room, outcome, example, report);
}

struct Examples {
  Kernel* kernel;
  const Descriptor* descriptor;
  const Batch& batch;
  char* const* buffers;
  Interrupts* interrupts;
  long count, cores;
  bool each_is_pooled;
  int outcome;
  Report* reports;  // for each core
};

void run_examples(Examples& all, long core) {
  const Batch& batch = all.batch;
  char* own[batch.buffers];
  const long room = all.descriptor->storage_bytes / all.cores, end = all.count * (core + 1) / all.cores;
  for (long at = all.count * core / all.cores; at < end; at++) {
    __builtin_memcpy(own, all.buffers, sizeof own);
    for (long axis = batch.depth, left = at; axis--;) {
      const long index = axis ? left % batch.numbers[axis] : left;
      if (axis) left /= batch.numbers[axis];
      for (long i = 0; i < batch.buffers; i++) own[i] += index * batch.numbers[batch.depth + axis * batch.buffers + i];
    }
    if (const int outcome = launch_one(all.kernel, all.descriptor, own, all.interrupts, all.each_is_pooled, room, at, all.reports[core]))
      return (void)__atomic_fetch_max(&all.outcome, outcome, __ATOMIC_RELAXED);
  }
}

Outcome launch_all(Kernel* kernel, const Descriptor* descriptor, char* const* buffers, Interrupts* interrupts,
                   bool is_from_python, Report& report) {
  const Batch& batch = *(const Batch*)(descriptor->entries + descriptor->count);
  // The cores share out each example's blocks if that is worth it, or else the examples.
  const bool may_wait = !(is_from_python && __atomic_load_n(&handling, __ATOMIC_RELAXED));
  const bool is_large = may_wait && descriptor->most_cores > 1, pooled = is_large || (may_wait && batch.most_cores > 1);
  // XLA's threads have no team; and a team may run its tasks in turn, so that they could not meet.
  if (pooled) pool.busy.lock(), pool.may_use_team = is_from_python && !descriptor->is_cooperative;
  Examples all{kernel, descriptor, batch, buffers, interrupts, 1, 1, is_large};
  if (batch.depth) {
    for (long axis = 0; axis < batch.depth; axis++) all.count *= batch.numbers[axis];
    if (pooled && !is_large) all.cores = start_helpers(batch.most_cores);
    Report reports[all.cores];
    __builtin_memset(all.reports = reports, 0, sizeof reports);
    on_cores(all.cores, run_examples, all);
    for (const Report& own : reports) report.add(own.alarm, own.first, own.last), report.has_nan |= own.has_nan;
  } else {
    all.outcome = launch_one(kernel, descriptor, buffers, interrupts, is_large, descriptor->storage_bytes, 0, report);
  }
  if (pooled) pool.busy.unlock();
  return Outcome(all.outcome);
}

Inspector* inspect;
constexpr long EXPORTED = -1;  // the key of a launch that Python does not know
constexpr const char* EXPORTED_ALARM =
    "adbridge: in an exported kernel, an index is outside its array, two threads store to one element, "
    "or an assertion fails. Call the op itself for the line. If it finds no fault, export it with checked=False.";
long passed[1 << 12];  // keys that need no more inspection. Python knows all, and this the latest.
unsigned long brief[4093];  // hashes of the kernels, sizes and scalars whose latest launch was too short to need stopping
}  // namespace

extern "C" __attribute__((used)) void adbridge_inspect_by(Inspector* inspector) { inspect = inspector; }

// False if it failed, and the results are unfinished. There is then a `message` if a check failed,
// and none if there was not enough memory, or if one of the `interrupts` is raised.
__attribute__((noinline))
static bool adbridge_launch(Kernel* kernel, const Descriptor* descriptor, char* const* buffers,
                            const char** message, Interrupts* interrupts = nullptr) {
  const long key = descriptor->key;
  long* const known = passed + (key & (sizeof passed / sizeof *passed - 1));
  if (descriptor->needs_inspection && __atomic_load_n(known, __ATOMIC_RELAXED) != key) {
    const Inspection answer = inspect(key, buffers, nullptr, false, message);
    if (answer >= FINISHED) return answer == FINISHED;
    if (answer == PASSED) __atomic_store_n(known, key, __ATOMIC_RELAXED);
  }
  Report report{};
  unsigned long kind = (long)kernel + descriptor->slabs;
  for (long i = 0; interrupts && i < descriptor->slots; i++) kind = 1000003 * kind + descriptor->entries[i].value + descriptor->entries[i].bytes;
  unsigned long* const was_brief = brief + kind % (sizeof brief / sizeof *brief);
  const long began = interrupts ? interrupts->asked = nanoseconds() : 0;
  Interrupts* const heeded = __atomic_load_n(was_brief, __ATOMIC_RELAXED) == kind ? nullptr : interrupts;
  const Outcome outcome = launch_all(kernel, descriptor, buffers, heeded, interrupts, report);
  if (interrupts && interrupts->is_raised) return false;
  if (interrupts) __atomic_store_n(was_brief, nanoseconds() - began < PATIENCE ? kind : 0, __ATOMIC_RELAXED);
  if (outcome == EXHAUSTED) return false;
  if (!report.alarm && !report.has_nan) return true;
  if (key == EXPORTED) return *message = EXPORTED_ALARM, false;
  const Inspection answer = inspect(key, buffers, &report, outcome == STOPPED, message);
  if (answer == RECONSIDER) __builtin_memset(passed, 0, sizeof passed);
  return answer != FAILED;
}

// A forked child has none of its parent's threads, and one of those may have been adding.
extern "C" __attribute__((used)) void adbridge_forked() {
  for (; pool.helpers; pool.helpers--) arenas[pool.helpers].release();
  pool.busy = {}, team = {}, handling = 0;
}
