"""Differentiation of the kernel IR. The result is kernel IR too, so any order follows.

linearise  forward mode: each value gets a tangent, and each array a shadow
transpose  reverse mode: the tangents' code, run backwards
residuals  partial evaluation: gives that code the primal values, by the policy, from the tapes
policy     which values are saved, and which are computed again
tapes      where a loop's saved values are kept
steps      the order of those, and the way from LLVM's form and back

synchronisation readies barriers and warp operations for them.
"""
