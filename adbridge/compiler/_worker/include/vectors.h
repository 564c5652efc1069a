// Runs a block whose threads synchronise, in SIMD lanes. Each vector of threads is one coroutine. If the
// kernel has warp operations, a vector is a warp, and most of those need no pause.
//
// Where only some of a vector's lanes come to a collective that has to wait, the coroutine is copied,
// and each copy goes on with its own lanes. So any kernel means what it does in scheduler.h.
typedef int Words __attribute__((ext_vector_type(32)));
typedef float Floats __attribute__((ext_vector_type(32)));
typedef bool Flags __attribute__((ext_vector_type(32)));
#define ADBRIDGE_BITS(test) __builtin_bit_cast(unsigned, __builtin_convertvector(test, Flags))
#define ADBRIDGE_DEFINE extern "C" __attribute__((used))

// Lanes of one vector that run together.
struct Part {
  void* coroutine;
  Part* next;
  unsigned own;
  bool is_waiting;  // for others of its warp
};

struct Vectors : Block {
  // The operands of the running part's warp operation, in the order of cpu/lanes/collectives.py.
  // Its result replaces the value.
  Words named, source, reader;
  union { Words words; Floats floats; long wide[32]; };
  unsigned own;          // the running part's lanes
  unsigned present;      // those of its vector that have not ended, and are not at a barrier
  unsigned here, ahead;  // when it pauses: its lanes at the collective, and those elsewhere
  unsigned waiting;      // the lanes whose requests are in `lanes`
  bool is_wide[32];
  Part parts[1024];  // first one for each vector, then the copies
  unsigned count;

  // A new part takes these lanes, and stands next in the list.
  __attribute__((noinline)) void split(Part& part, unsigned taken, Storage* storage) {
    void* const copy = adbridge_frame(storage, storage->frame_bytes, 1);
    __builtin_memcpy(copy, part.coroutine, storage->frame_bytes);
    parts[count] = {copy, part.next, taken, part.is_waiting};
    part.next = parts + count++, part.own &= ~taken;
  }

  void resume(Part& part, Storage* storage) {
    own = part.own, here = ahead = 0;
    adbridge_resume(part.coroutine);
    part.own = here | ahead, part.is_waiting = false;
    if (ahead) split(part, ahead, storage);
    part.is_waiting = here & waiting;
    present &= ~(own & ~ahead & ~waiting);
  }

  // Until all its lanes have ended or are at a block barrier. Gives whether any is at one.
  bool run(Part* vector, Storage* storage) {
    if (ADBRIDGE_IN_STEP) {  // all its lanes come to each collective together
      if (here = 0; vector->own) adbridge_resume(vector->coroutine);
      return vector->own = here;
    }
    unsigned at_barrier = present = waiting = 0;
    for (Part* part = vector; part; part = part->next) present |= part->own;
    for (unsigned ready = present;; waiting &= ~ready) {
      for (Part* part = vector; part; part = part->next) {
        if (!(part->own & ready)) continue;
        if (ADBRIDGE_WARPS && part->is_waiting) {
          if (part->own & ~ready) split(*part, part->own & ~ready, storage);
          collect(part->own);
        }
        resume(*part, storage);
        at_barrier |= here & ~waiting;
      }
      if (!ADBRIDGE_WARPS || !waiting) return at_barrier;
      serve(0, ready = choose(lanes, waiting));
    }
  }

  __attribute__((noinline)) void post(Request request, unsigned mask, bool has_wide_values) {
    ADBRIDGE_EACH(lane, mask) {
      lanes[lane].value.integer = (is_wide[lane] = has_wide_values) ? wide[lane] : words[lane];
      lanes[lane].request = request, lanes[lane].mask = named[lane], lanes[lane].source = source[lane];
    }
  }

  __attribute__((noinline)) void collect(unsigned mask) {
    ADBRIDGE_EACH(lane, mask)
      if (is_wide[lane]) wide[lane] = lanes[lane].result.integer;
      else ((int*)wide)[lane] = lanes[lane].result.integer;
  }
};

#if ADBRIDGE_WARPS
namespace {
constexpr Words LANE = {0,  1,  2,  3,  4,  5,  6,  7,  8,  9,  10, 11, 12, 13, 14, 15,
                        16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31};

// Each lane gets the word of the lane that it names. cpu/permutes.py defines it.
extern "C" void adbridge_permute(Words& found, const Words& given, const Words& named);

// As in printed.h. `target` is -1 in the lanes that send nothing.
__attribute__((always_inline)) void unshuffle(Vectors& warp, const Words& target) {
  Words theirs, their_target, served;
  adbridge_permute(theirs, warp.words, warp.reader), adbridge_permute(their_target, target, warp.reader);
  const Words reader = their_target == LANE & (warp.reader & 31) != LANE ? warp.reader & 31 : -1;
  adbridge_permute(served, reader, target);
  const Floats seeds = warp.floats;
  warp.floats = (target == LANE ? seeds : 0) + (reader >= 0 ? (Floats)theirs : 0);
  for (unsigned due = ADBRIDGE_BITS(target >= 0 & target != LANE & served != LANE & seeds != 0); due;) {
    const int lane = target[__builtin_ctz(due)];
    const unsigned alike = due & ADBRIDGE_BITS(target == lane);
    Floats terms = (Words(alike) >> LANE & 1) != 0 ? seeds : 0;
    const auto half = terms.lo + terms.hi;
    const auto quarter = half.lo + half.hi;
    const auto eighth = quarter.lo + quarter.hi;
    warp.floats += LANE == lane ? Floats(eighth.x + eighth.y + (eighth.z + eighth.w)) : 0;
    due &= ~alike;
  }
}
}  // namespace

// Carries a warp operation out for the lanes in `mask`; or gives false if they have to wait.
ADBRIDGE_DEFINE __attribute__((noinline))
bool adbridge_collective(Vectors& warp, Request request, unsigned mask, int has_wide_values) {
  Words group = 0;  // for each lane, those that name the same lanes as it does
  unsigned missing = request == ACTIVEMASK ? warp.present & ~warp.own : 0;
  for (unsigned left = request == ACTIVEMASK ? 0 : mask; left;) {
    const int named = warp.named[__builtin_ctz(left)];
    const unsigned alike = ADBRIDGE_BITS(warp.named == named) & mask;
    group = warp.named == named ? Words(alike) : group;
    missing |= named & warp.present & ~mask, left &= ~alike;
  }
  if (missing) return warp.post(request, mask, has_wide_values), warp.waiting |= mask, false;
  const Words from = warp.source & 31;
  const Words is_valid = warp.source >= 0 & (group >> from & 1) != 0 & (Words(mask) >> LANE & 1) != 0;
  if (request == ACTIVEMASK) warp.words = mask;
  else if (request == BALLOT) warp.words = group & int(ADBRIDGE_BITS(warp.source != 0));
  else if (request == UNSHUFFLE_FLOAT) unshuffle(warp, is_valid ? from : -1);
  else if (has_wide_values) {
    warp.post(request, mask, true);
    for (unsigned left = mask, alike; left; left &= ~alike) warp.serve(0, alike = group[__builtin_ctz(left)]);
    warp.collect(mask);
  } else if (request != SYNCWARP) {
    Words found;
    adbridge_permute(found, warp.words, from), warp.words = found & is_valid;
  }
  return true;
}
ADBRIDGE_DEFINE void* adbridge_operand(Vectors& warp, int number) {
  void* const operands[] = {&warp.named, &warp.words, &warp.source, &warp.reader};
  return operands[number];
}
#endif

// Before a pause.
ADBRIDGE_DEFINE void adbridge_arrive(Vectors& block, unsigned here, unsigned ahead, int votes) {
  block.here = here, block.ahead = ahead, block.votes += votes;
}
// After it.
ADBRIDGE_DEFINE unsigned adbridge_own_lanes(Vectors& block) { return block.own; }
