"""The compiler's process. It may run under another interpreter, so of adbridge it imports only
`_abi`, and it does not import NumPy.

main, serve take a job and write the answer
pipeline    the passes, in their order
backends    a thread's function ─> a host object or PTX; device code ─NVRTC─> a cubin
passes      each rewrites or checks a `Thread`
frontends   a kernel's source ─> one thread's module
thread, stages   what passes work on, and how they are run, verified and dumped
analysis    points-to, activity and provenance
intrinsics  the functions that the compiler knows
ir          the parsed form of LLVM IR
toolchain   clang, Enzyme and libdevice
include     CUDA as plain C++, and the host's runtime
"""
