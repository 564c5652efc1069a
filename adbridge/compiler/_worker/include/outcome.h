// How one core's part of a launch has ended. A later case is the worse.
enum Outcome : int { DONE, OUTGROWN, STOPPED, EXHAUSTED };

// A core's blocks may be cut into pieces at multiples of this, and still run in the same order.
constexpr long BLOCKS_IN_A_RUN = 64;

// What a core says of its blocks at a grid's barrier. All cores hear what any has said.
enum Arrival : long { SOME_WAIT = 1, SOME_HAVE_ENDED = 2, IS_CALLED_OFF = 4 };

// What the guards have noticed. _abi/checks.py says what each alarm means.
enum Alarm : long { NO_ALARM, REPEAT_ALARM, LOAD_ALARM, CLAIM_ALARM, WRITE_ALARM, ASSERTION_ALARM };
struct Report {
  long alarm;        // the gravest
  long first, last;  // the blocks that raised one. Under `vmap`, the examples' are counted on.
  long claims;       // of elements that nobody had claimed
  long has_nan;      // in a result of speculative code
  long (*meet)(void* meeting, long arrival);  // for a cooperative launch; null if it runs alone
  void* meeting;

  void add(long raised, long from, long to) {
    if (raised > REPEAT_ALARM && (alarm <= REPEAT_ALARM || from < first)) first = from;
    if (raised > REPEAT_ALARM && (alarm <= REPEAT_ALARM || to > last)) last = to;
    if (raised > alarm) alarm = raised;
  }
};
