"""The checks: what a launch learns of a kernel, and the guards that it can ask for.

regions       a thread's memory with its bounds, and where in it a pointer stands
summary       the `Summary`, from which a launch proves what it can
partings      the tests that may part a warp's lanes, for that too
lock_step     a warp's lanes synchronise around accesses, where the source left a barrier out
bounds        tests each access that the launch could not prove
claims        notices two threads that store to one element, where data gives the address
checked_mode  sends every access through include/checks.h

None of them knows how a derivative was made. `bounds` takes any thread's finished function, and
the others work on the kernel itself.
"""
