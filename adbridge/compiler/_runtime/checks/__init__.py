"""The checks of a launch. docs/architecture.md, "Checks", shows how they fit together.

proofs      what a launch's sizes prove safe, and so which guards its code needs
witnesses   a thread for which those sizes prove a fault, so that a GPU can refuse the launch
trial       one run in checked mode, on copies
messages    its faults as errors
checker     the runs that a kind of launch needs: a sample, a diagnosis, or a strict check
inspection  how the native launcher calls the checker
in_place    the same for a bare launch, which must leave its arrays as they were
"""
