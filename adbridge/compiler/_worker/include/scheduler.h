// Runs a block whose threads synchronise. Each is a coroutine, which pauses with a request. One warp at a
// time runs on, until all its lanes have ended or are at a block barrier.
#ifndef ADBRIDGE_CHECKS  // checks.h follows the threads
#define ADBRIDGE_CHECKS(call)
#endif
#define ADBRIDGE_EACH(lane, mask) \
  for (unsigned left = mask, lane; left && (lane = __builtin_ctz(left), true); left &= left - 1)

extern "C" {
void adbridge_resume(void* thread);
bool adbridge_release_if_done(void* thread);
}

enum Request : int { ADBRIDGE_REQUESTS };
union Number { long integer; float f32; double f64; };

// intrinsics/threads.py has the offsets of these fields, and of the first three of `Block`.
struct Lane {
  Number value, result;
  Request request;
  unsigned mask;  // for ACTIVEMASK, the call's place in the order of the code
  int source;     // for BALLOT, the vote
  int site;
  void* coroutine;
};

struct Block {
  int votes, last_votes;  // at this barrier, and at the one before
  Lane* running;
  char* touched;
  unsigned alive[32];
  Lane lanes[ADBRIDGE_BARRIERS ? 1024 : 1];

  void enter(unsigned thread) {
    if (ADBRIDGE_WARPS) (running = lanes + thread)->request = BARRIER;
    ADBRIDGE_CHECKS(enter(thread));
  }

  // After the thread has run. Gives its lane's bit if it waits for others of its warp.
  unsigned leave(unsigned thread) {
    const unsigned bit = 1u << thread % 32;
    if (adbridge_release_if_done(lanes[thread].coroutine)) alive[thread / 32] &= ~bit;
    return ADBRIDGE_WARPS && lanes[thread].request != BARRIER ? bit : 0;
  }

  // Resumes the lanes in `ready`, and serves those that are or come to be `waiting`.
  __attribute__((noinline)) void run_warp(unsigned warp, unsigned ready, unsigned waiting) {
    for (;;) {
      ADBRIDGE_EACH(lane, ready) {
        enter(32 * warp + lane);
        adbridge_resume(lanes[32 * warp + lane].coroutine);
        waiting |= leave(32 * warp + lane);
      }
      if (!ADBRIDGE_WARPS || !waiting) return;
      waiting &= ~(ready = choose(lanes + 32 * warp, waiting));
      serve(warp, ready);
    }
  }

  // Lanes with one request and one mask converge, once no other lane of that mask can still come.
  static unsigned choose(const Lane* lanes, unsigned waiting) {
    unsigned earliest = 0, stuck = 0;
    for (unsigned unseen = waiting; unseen;) {
      const Lane& first = lanes[__builtin_ctz(unseen)];
      unsigned alike = 0;
      ADBRIDGE_EACH(lane, unseen)
        alike |= unsigned(lanes[lane].request == first.request && lanes[lane].mask == first.mask) << lane;
      unseen &= ~alike;
      if (first.request == ACTIVEMASK) {
        if (!earliest || first.mask < lanes[__builtin_ctz(earliest)].mask) earliest = alike;
      } else if (!(first.mask & waiting & ~alike)) return alike;
      else if (!stuck) stuck = alike;
    }
    return earliest ?: stuck;  // CUDA leaves the last case undefined
  }

  void serve(unsigned warp, unsigned group) {
    Lane* const own = lanes + 32 * warp;
    const Request request = own[__builtin_ctz(group)].request;
    unsigned result = request == ACTIVEMASK ? group : 0;
    if (request != ACTIVEMASK) {
      const unsigned mask = own[__builtin_ctz(group)].mask, absent = mask & alive[warp] & ~group;
      ADBRIDGE_CHECKS(synchronise(32 * warp, group, mask, absent, own[__builtin_ctz(group)].site));
    }
    if (request == BALLOT) ADBRIDGE_EACH(lane, group) result |= unsigned(own[lane].source != 0) << lane;
    ADBRIDGE_EACH(lane, group) own[lane].result.integer = result;
    if (request >= SHUFFLE_INTEGER) ADBRIDGE_EACH(lane, group) {
      Lane &reader = own[lane], &source = own[reader.source & 31];
      const bool is_present = group >> (reader.source & 31) & 1;
      if (reader.source < 0 || !is_present) {  // the value is undefined, and is 0 here
        ADBRIDGE_CHECKS(read_nothing(32 * warp + lane, reader.source, reader.site));
        ADBRIDGE_CHECKS(fill(request == SHUFFLE_FLOAT, request == SHUFFLE_DOUBLE, &reader.result));
      } else if (request == UNSHUFFLE_FLOAT) source.result.f32 += reader.value.f32;
      else if (request == UNSHUFFLE_DOUBLE) source.result.f64 += reader.value.f64;
      else reader.result = source.value;
    }
  }
};
