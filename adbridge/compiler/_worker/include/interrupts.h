// Lets Ctrl-C stop a long launch. Python runs a signal's handler only when it is asked to, so the
// launch runs in pieces, and its caller's thread asks between them.
namespace {
constexpr long PATIENCE = 100'000'000;  // in nanoseconds

struct Interrupts {
  bool (*has_raised)(void* state);  // it runs the handlers
  void* state;
  unsigned long caller;
  long asked;
  bool is_raised;

  // For any core.
  bool stop() {
    if (pthread_self() == caller && !is_raised && nanoseconds() - asked > PATIENCE)
      __atomic_store_n(&is_raised, has_raised(state), __ATOMIC_RELAXED), asked = nanoseconds();
    return __atomic_load_n(&is_raised, __ATOMIC_RELAXED);
  }
};

// One core's pieces begin with one block, and grow until each takes a while.
struct Pieces {
  long size = 1, began = 0;

  long next() {
    const long now = nanoseconds();
    if (began && now - began < PATIENCE && size < 1L << 40) size *= now - began < PATIENCE / 8 ? 16 : 2;
    return began = now, size;
  }
};

int handling;  // the launches whose threads are in a handler. Those may be holding the pool.
}  // namespace
