"""A pullback whose storage grows as the root of a loop's length.

The thread runs in *rounds*. The first ends at the first long loop. Each later one runs a *segment*
of such a loop, and after the last pass goes on to the next loop or to the end. What outlives a
round is the thread's *state*, and its block's shared memory. The pullback runs all rounds with no
tape, and keeps a copy of those before each. Then it restores the copies from the last to the first,
and runs the derivative of that one round.

    eligible   the loops that can be split so
    nests      makes a nest of long loops into one
    pointers   leaves no pointer that would have to be in the state
    rounds     the function that runs one round
    schedule   the function that calls it, and its derivative
"""
