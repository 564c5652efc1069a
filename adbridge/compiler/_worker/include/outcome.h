// How one core's part of a launch has ended. A later case is the worse.
enum Outcome : int { DONE, OUTGROWN, EXHAUSTED };
