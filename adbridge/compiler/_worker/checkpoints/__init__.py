"""A pullback whose storage grows as the root of a loop's length.

The thread runs in *segments*. The first ends at the first long loop. Each later one runs a part
of such a loop, and after the last iteration goes on to the next loop or to the end. What outlives a
segment is the thread's *state*, and its block's shared memory. The pullback runs all segments with
no tape, and keeps a copy of those before each. Then it restores the copies from the last to the
first, and runs the derivative of that one segment.

    eligible   the loops that can be split so
    nests      makes a nest of long loops into one
    pointers   leaves no pointer that would have to be in the state
    segments   the function that runs one segment
    schedule   the function that calls it, and its derivative
"""
