// Lets an entry point call the user's kernel. NVRTC and NVIDIA's headers supply the rest of CUDA.
#undef __host__
#define __host__
#ifndef ADBRIDGE_AS_WRITTEN
#undef __global__
#define __global__ __device__ __forceinline__
#undef __launch_bounds__
#define __launch_bounds__(...)
#undef __maxnreg__
#define __maxnreg__(...)
#undef __grid_constant__
#define __grid_constant__
#endif
// NVRTC has no cuda.h or cuda_runtime.h to define these.
#ifndef CUDA_VERSION
#define CUDA_VERSION (1000 * __CUDACC_VER_MAJOR__ + 10 * __CUDACC_VER_MINOR__)
#endif
#ifndef CUDART_VERSION
#define CUDART_VERSION CUDA_VERSION
#endif
#ifndef __NVCC__
#define __NVCC__ 1
#endif
#define ADBRIDGE_ASSERT(text, ...) \
  ((__VA_ARGS__) ? (void)0 : __assertfail(text, __FILE__, __LINE__, __func__, 1))
#undef INFINITY
#undef NAN
#define INFINITY (1.f / 0.f)  // NVRTC takes these as constant expressions
#define NAN (-(0.f / 0.f))
// A variable that has become a parameter. Each thread stores the same value in it before it starts.
#define ADBRIDGE_VARIABLE __shared__
