"""The compiler's process. To start quickly, it imports only `_abi` of adbridge, and no NumPy.

main, serve take a job and write the answer
pipeline    the passes, in their order
backends    a thread's function ─> a host object or PTX; device code ─NVRTC─> a cubin
autodiff    differentiation, on the kernel IR
passes      each rewrites or checks a `Thread`
frontends   a kernel's source ─> one thread's module
thread, stages   what passes work on, and how they are run, verified and dumped
kernel      the kernel IR, with branches and loops as regions
analysis    points-to, activity and provenance
intrinsics  the functions that the compiler knows
ir          the parsed form of LLVM IR
toolchain   clang and libdevice
include     CUDA as plain C++, and the host's runtime
"""
