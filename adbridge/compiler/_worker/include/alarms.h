// Where a guard goes when its test fails. The launcher hands the report to _runtime/checks, which
// runs those blocks again in checked mode to find the cause.
static long block_number(const unsigned* ids) { return (long(ids[5]) * ids[10] + ids[4]) * ids[9] + ids[3]; }

// It saves the registers itself, so that the loop around a guard need not.
__attribute__((noinline, cold, preserve_most)) static void raise_alarm(Storage* storage, long block, int alarm) {
  // A loop that looks for the end of its data would not find it among the zeros of failed loads.
  constexpr long MOST_IN_A_BLOCK = 1 << 22;
  storage->alarms = block == storage->alarmed_block ? storage->alarms + 1 : 0;
  storage->alarmed_block = block;
  storage->report->add(alarm < ASSERTION_ALARM ? alarm : ASSERTION_ALARM, block, block);
  if (alarm >= ASSERTION_ALARM || storage->alarms > MOST_IN_A_BLOCK) storage->stop();
}

// Inline, so that the thread's indices stay in registers.
extern "C" __attribute__((used, always_inline))
void adbridge_raise_alarm(Storage* storage, const unsigned* ids, int alarm) {
  raise_alarm(storage, block_number(ids), alarm);
}
