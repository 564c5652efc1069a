"""Differentiation of the kernel IR. The result is kernel IR too, so any order follows.

long_loops those that a pullback would run again only to learn a few numbers
saving     has the kernel itself save those numbers, and the pullback read them
hoisting   takes the loads of tiles out of the loops that repeat them
searches   finds the few iterations of a search that have a derivative
selections computes a search's results again, from the very iterations that they came from
lists      does so for a search whose best few are in local arrays
replays    repeats the iterations that matter, in the other searches
linearise  forward mode: each value gets a tangent, and each array a shadow
tile_rules those of the operations on tiles; scan_rules and combiners serve a scan's own function
transpose  reverse mode: the tangents' code, run backwards
extremes   spares a running maximum its tape
residuals  partial evaluation: gives that code the primal values, by the policy, from the tapes
policy     which values are saved, and which are computed again
staging    puts back what shared memory held, in place of a tape of its loads
tapes      where a loop's saved values are kept
description   what became of each, in words
steps      the order of those, and the way from LLVM's form and back

synchronisation readies barriers and warp operations for them.
"""
