// Where the cores of a cooperative launch wait for each other, at each of the grid's barriers.
namespace {
struct Meeting {
  long cores;
  Interrupts* interrupts;
  long arrived, round, heard[2];  // two rounds take turns
  bool is_called_off;             // a core will not come

  void call_off() { __atomic_store_n(&is_called_off, true, __ATOMIC_RELAXED); }

  static long meet(void* meeting, long arrival) {
    Meeting& it = *(Meeting*)meeting;
    if (it.interrupts && it.interrupts->stop()) return it.call_off(), IS_CALLED_OFF;
    const long round = __atomic_load_n(&it.round, __ATOMIC_RELAXED);
    __atomic_fetch_or(it.heard + round % 2, arrival, __ATOMIC_RELAXED);
    if (__atomic_add_fetch(&it.arrived, 1, __ATOMIC_ACQ_REL) == it.cores) {
      it.arrived = it.heard[(round + 1) % 2] = 0;
      __atomic_store_n(&it.round, round + 1, __ATOMIC_RELEASE);
    }
    for (; __atomic_load_n(&it.round, __ATOMIC_ACQUIRE) == round; sched_yield())
      if (__atomic_load_n(&it.is_called_off, __ATOMIC_RELAXED)) return IS_CALLED_OFF;
    return it.heard[round % 2];
  }
};
}  // namespace
