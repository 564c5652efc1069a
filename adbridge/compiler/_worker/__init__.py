"""The compiler's process. To start quickly, it imports only `_abi` of adbridge, and no NumPy.

A job goes through these folders in turn. `pipeline` lists their passes.

frontends    a kernel's source becomes a module of LLVM IR for one thread
prepare      that becomes one simplified function
legalise     for a derivative, the subset of LLVM IR that can be differentiated
rewrite      the same results, in a form with a simpler derivative
checkpoints  long loops are cut into segments
autodiff     differentiation, on the kernel IR
optimise     what makes a derivative fast on either target
checks       guards for what a launch could not prove safe
cpu, gpu     a host object; or CUDA C++, and a cubin

They are built on these.

main, serve     take a job and write the answer
thread, stages  what passes work on, and how they are run, verified and dumped
footprint       the integer arithmetic from which a launch decides
kernel          the kernel IR, with branches and loops as regions
analysis        points-to, activity, provenance and strides
intrinsics      the functions that the compiler knows
ir              the parsed form of LLVM IR
toolchain       clang, and NVIDIA's headers
include         CUDA as plain C++, the host's runtime, and the helpers of printed code
"""
