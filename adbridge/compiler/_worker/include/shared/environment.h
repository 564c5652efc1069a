// The last header before the user's source. Its `#if`s must take the same branches under the parser,
// clang and NVRTC, so all three claim to be nvcc on Linux.
#undef __CUDACC_RTC__
#undef __clang__
#undef __llvm__
#undef __MMX__
#undef __SSE__
#undef __SSE2__
#undef __GNUC__
#undef __GNUC_MINOR__
#define __GNUC__ 12
#define __GNUC_MINOR__ 2
#ifndef __linux__
#define __linux__ 1
#endif
