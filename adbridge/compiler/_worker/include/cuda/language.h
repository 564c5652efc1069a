// CUDA's device language as plain C++, for the parser and for clang.
// The functions named adbridge_* have no body: later stages replace their calls.
//
// Functions in these headers are templates even where CUDA's are not. A source's own function of
// the same name then takes precedence, where it would otherwise be a redefinition.
#define __CUDACC__ 1
#define __NVCC__ 1
#define __CUDA_ARCH__ 700
#define __CUDA_ARCH_LIST__ 700
#define __CUDACC_VER_MAJOR__ 12
#define __CUDACC_VER_MINOR__ 9
#define __CUDACC_VER_BUILD__ 86
#define __CUDA_API_VER_MAJOR__ 12
#define __CUDA_API_VER_MINOR__ 9
#define __CUDART_API_VERSION 12090
#define CUDA_VERSION 12090
#define CUDART_VERSION 12090
#define __host__
#define __forceinline__ inline
#define __noinline__
#define __inline_hint__
#define __grid_constant__
#define __launch_bounds__(...)
#define __maxnreg__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_align__(bytes) __align__(bytes)
// Threads of a block do share arrays, and the stages add what is known about aliasing.
#define __restrict__
#define __restrict
#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")
#define NULL nullptr
#define ADBRIDGE_INLINE template <class = void> inline

#ifdef ADBRIDGE_PARSING
#define __global__ __attribute__((annotate("global")))
#define __device__ __attribute__((annotate("device")))
#define __constant__ __attribute__((annotate("constant")))
#define __shared__ __attribute__((annotate("shared"))) thread_local
#else
#define __global__
#define __device__
#define __constant__
// Each use of a thread_local goes through an instruction, which can be pointed at the block's
// memory. `used` stops the optimiser from reasoning as if one thread were alone with it.
#define __shared__ __attribute__((used)) thread_local
#endif
#define __managed__ __device__
// A variable that has become a parameter. prepare/variables.py knows it by the tag.
#define ADBRIDGE_VARIABLE \
  extern __attribute__((require_constant_initialization, abi_tag("adbridge"))) thread_local const

extern "C" int printf(const char*, ...);

typedef unsigned long size_t;
typedef long ptrdiff_t;
typedef _Float16 __half, half;
typedef __bf16 __nv_bfloat16, nv_bfloat16;

// NVRTC has these two built in.
inline void* operator new(size_t, void* place) noexcept { return place; }
namespace std {
template <class T> class initializer_list {
  const T* first = nullptr;
  size_t count = 0;

 public:
  using value_type = T;
  constexpr size_t size() const { return count; }
  constexpr const T* begin() const { return first; }
  constexpr const T* end() const { return first + count; }
};
}  // namespace std

namespace adbridge {
template <class T> struct Same { using type = T; };
template <class T> using same = typename Same<T>::type;  // a parameter that deduces nothing
template <bool, class T = void> struct Enable {};
template <class T> struct Enable<true, T> { using type = T; };
template <bool If, class T = void> using enable = typename Enable<If, T>::type;
}  // namespace adbridge

#define ADBRIDGE_VECTORS(name, T) \
  struct name##1 { T x; }; \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; }; \
  struct name##3 { T x, y, z; }; \
  struct alignas(sizeof(T) > 4 ? 16 : 4 * sizeof(T)) name##4 { T x, y, z, w; }; \
  inline name##1 make_##name##1(T x) { return {x}; } \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; } \
  inline name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; } \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
ADBRIDGE_VECTORS(float, float)
ADBRIDGE_VECTORS(double, double)
ADBRIDGE_VECTORS(char, signed char)
ADBRIDGE_VECTORS(uchar, unsigned char)
ADBRIDGE_VECTORS(short, short)
ADBRIDGE_VECTORS(ushort, unsigned short)
ADBRIDGE_VECTORS(int, int)
ADBRIDGE_VECTORS(uint, unsigned)
ADBRIDGE_VECTORS(long, long)
ADBRIDGE_VECTORS(ulong, unsigned long)
ADBRIDGE_VECTORS(longlong, long long)
ADBRIDGE_VECTORS(ulonglong, unsigned long long)
struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  constexpr dim3(uint3 v) : x(v.x), y(v.y), z(v.z) {}
  constexpr operator uint3() const { return {x, y, z}; }
};

extern "C" __attribute__((const, nothrow)) unsigned adbridge_id(int which);
#define threadIdx (uint3{adbridge_id(0), adbridge_id(1), adbridge_id(2)})
#define blockIdx (uint3{adbridge_id(3), adbridge_id(4), adbridge_id(5)})
#define blockDim (dim3(adbridge_id(6), adbridge_id(7), adbridge_id(8)))
#define gridDim (dim3(adbridge_id(9), adbridge_id(10), adbridge_id(11)))
constexpr int warpSize = 32;

// What only a GPU has still parses, and is refused only if the kernel reaches this call.
// prepare/refusals.py has the cure for each `kind`.
extern "C" __attribute__((nothrow)) int adbridge_gpu_only(const char* kind, const char* name);
#define ADBRIDGE_GPU_ONLY(kind, R, name) \
  template <class... A> R name(A&&...) { return (R)adbridge_gpu_only(kind, #name); }
#define ADBRIDGE_FETCH(name) \
  template <class T, class... A> T name(A...) { return adbridge_gpu_only("texture", #name), T(); }
// prepare/assertions.py decides what becomes of it.
extern "C" __attribute__((nothrow)) void adbridge_assertion_failed(const char* text);
#define __trap() adbridge_assertion_failed("it calls __trap()")
#define ADBRIDGE_ASSERT(text, ...) \
  ((__VA_ARGS__) ? (void)0 : adbridge_assertion_failed("the assertion `" text "` fails"))
ADBRIDGE_GPU_ONLY("other", void, __brkpt)
ADBRIDGE_GPU_ONLY("other", long long, clock64) ADBRIDGE_GPU_ONLY("other", void, __nanosleep)
ADBRIDGE_GPU_ONLY("other", size_t, __cvta_generic_to_shared)
typedef unsigned long long cudaTextureObject_t, cudaSurfaceObject_t;
ADBRIDGE_FETCH(tex1Dfetch) ADBRIDGE_FETCH(tex1D) ADBRIDGE_FETCH(tex2D) ADBRIDGE_FETCH(tex3D)
ADBRIDGE_FETCH(tex1DLod) ADBRIDGE_FETCH(tex2DLod) ADBRIDGE_FETCH(tex3DLod)
ADBRIDGE_FETCH(tex1DLayered) ADBRIDGE_FETCH(tex2DLayered) ADBRIDGE_FETCH(texCubemap)
ADBRIDGE_FETCH(tex2Dgather) ADBRIDGE_FETCH(tex2DGrad)
ADBRIDGE_FETCH(surf1Dread) ADBRIDGE_FETCH(surf2Dread) ADBRIDGE_FETCH(surf3Dread)
ADBRIDGE_GPU_ONLY("texture", void, surf1Dwrite) ADBRIDGE_GPU_ONLY("texture", void, surf2Dwrite)
ADBRIDGE_GPU_ONLY("texture", void, surf3Dwrite)
