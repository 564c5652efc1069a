// The threads that a launch shares its blocks out among.
namespace {
// OpenMP's threads spin for a while after each of their tasks, as after an op of PyTorch's. They
// would hold the cores that our helpers need, so they do the helpers' work instead.
struct Team {
  void (*parallel)(void (*task)(void*), void* state, unsigned threads, unsigned flags);
  int (*rank)(), (*size)(), (*largest_size)();
} team;

// A launch that uses the helpers holds `busy`.
struct {
  Mutex busy;
  bool may_use_team;
  long helpers, cores;
  Semaphore done, start[MOST_CORES];
  void (*task)(void* state, long core);
  void* state;
  FloatEnvironment environment;  // XLA flushes tiny numbers to zero; all cores follow the caller
} pool;

void await(Semaphore& semaphore) {
  for (int spin = 0; spin < 200; spin++) {  // the next phase often comes sooner than a wake-up
    if (semaphore.try_wait()) return;
    sched_yield();
  }
  semaphore.wait();
}

void* help(void* core) {
  for (;;) {
    await(pool.start[(long)core]);
    fesetenv(&pool.environment);
    pool.task(pool.state, (long)core);
    pool.done.post();
  }
}

// The team may be smaller than it could be, as inside a parallel region.
void help_in_team(void*) {
  FloatEnvironment own;
  fegetenv(&own), fesetenv(&pool.environment);
  for (long core = team.rank(); core < pool.cores; core += team.size()) pool.task(pool.state, core);
  fesetenv(&own);
}

long start_helpers(long wanted) {
  unsigned long thread;
  if (const long cores = usable_cores(); cores < wanted) wanted = cores;
  if (wanted > MOST_CORES) wanted = MOST_CORES;
  if (!pool.helpers) pool.done.create();
  for (long core = pool.helpers + 1; core < wanted; pool.helpers = core++) {
    pool.start[core].create();
    if (pthread_create(&thread, nullptr, help, (void*)core)) return core;
  }
  return wanted;
}

// Core 0 is the caller.
template <class State> void on_cores(long cores, void (*task)(State&, long), State& state) {
  if (cores == 1) return task(state, 0);
  struct Bound { void (*task)(State&, long); State& state; } bound{task, state};
  pool.task = [](void* it, long core) { ((Bound*)it)->task(((Bound*)it)->state, core); };
  pool.state = &bound, pool.cores = cores, fegetenv(&pool.environment);
  // The whole team, as OpenMP would end the threads that are left out.
  if (pool.may_use_team && team.parallel && team.largest_size() >= cores)
    return team.parallel(help_in_team, nullptr, 0, 0);
  for (long core = 1; core < cores; core++) pool.start[core].post();
  task(state, 0);
  for (long core = 1; core < cores; core++) await(pool.done);
}
}  // namespace

extern "C" __attribute__((used)) void adbridge_use_team(const Team* given) { team = *given; }
