// What host code uses of CUDA's headers and of PyTorch's for CUDA. Each of those includes only this.
// All work is ordered on the caller's stream, so streams, events and guards do nothing.
#pragma once
#define CUDA_VERSION 12090
#define CUDART_VERSION 12090
#define __host__ adbridge_host
#define __device__ adbridge_device
#define __constant__ adbridge_device
#define __managed__ adbridge_device
#define __global__ __attribute__((global))
#define __shared__
#define __forceinline__ inline
#define __noinline__
#define __grid_constant__
#define __launch_bounds__(...)
#define __maxnreg__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_align__(bytes) __align__(bytes)

#define ADBRIDGE_VECTORS(name, T) \
  struct name##1 { T x; }; \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; }; \
  struct name##3 { T x, y, z; }; \
  struct alignas(sizeof(T) > 4 ? 16 : 4 * sizeof(T)) name##4 { T x, y, z, w; }; \
  inline name##1 make_##name##1(T x) { return {x}; } \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; } \
  inline name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; } \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
ADBRIDGE_VECTORS(float, float) ADBRIDGE_VECTORS(double, double)
ADBRIDGE_VECTORS(char, signed char) ADBRIDGE_VECTORS(uchar, unsigned char)
ADBRIDGE_VECTORS(short, short) ADBRIDGE_VECTORS(ushort, unsigned short)
ADBRIDGE_VECTORS(int, int) ADBRIDGE_VECTORS(uint, unsigned)
ADBRIDGE_VECTORS(long, long) ADBRIDGE_VECTORS(ulong, unsigned long)
ADBRIDGE_VECTORS(longlong, long long) ADBRIDGE_VECTORS(ulonglong, unsigned long long)
struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  constexpr dim3(uint3 v) : x(v.x), y(v.y), z(v.z) {}
};
// A member's initialiser in a device's struct may name these.
inline constexpr uint3 threadIdx{}, blockIdx{};
inline constexpr dim3 blockDim, gridDim;
inline constexpr int warpSize = 32;

#define ADBRIDGE_HALF(T, Torch, name) \
  struct T { \
    Torch number; \
    T() = default; \
    T(float x) : number(x) {} \
    T(Torch x) : number(x) {} \
    operator float() const { return number; } \
  }; \
  struct alignas(4) T##2 { T x, y; }; \
  inline T __float2##name(float x) { return x; } \
  inline T __float2##name##_rn(float x) { return x; } \
  inline float __##name##2float(T x) { return x; }
ADBRIDGE_HALF(__half, c10::Half, half)
ADBRIDGE_HALF(__nv_bfloat16, c10::BFloat16, bfloat16)
using half = __half;
using half2 = __half2;
using nv_bfloat16 = __nv_bfloat16;
using nv_bfloat162 = __nv_bfloat162;

enum cudaError { cudaSuccess, cudaErrorInvalidValue, cudaErrorMemoryAllocation };
enum cudaMemcpyKind { cudaMemcpyHostToHost, cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost, cudaMemcpyDeviceToDevice, cudaMemcpyDefault };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize, cudaFuncAttributePreferredSharedMemoryCarveout };
enum cudaFuncCache { cudaFuncCachePreferNone, cudaFuncCachePreferShared, cudaFuncCachePreferL1, cudaFuncCachePreferEqual };
enum { cudaStreamDefault, cudaStreamNonBlocking, cudaEventDisableTiming, cudaSharedmemCarveoutMaxShared = 100 };
enum cudaDeviceAttr {
  cudaDevAttrMultiProcessorCount, cudaDevAttrMaxThreadsPerBlock, cudaDevAttrMaxThreadsPerMultiProcessor,
  cudaDevAttrWarpSize, cudaDevAttrMaxSharedMemoryPerBlock, cudaDevAttrMaxSharedMemoryPerBlockOptin,
  cudaDevAttrMaxSharedMemoryPerMultiprocessor, cudaDevAttrComputeCapabilityMajor, cudaDevAttrComputeCapabilityMinor,
  cudaDevAttrMaxGridDimX, cudaDevAttrMaxGridDimY, cudaDevAttrMaxGridDimZ, cudaDevAttrCooperativeLaunch,
};
using cudaError_t = cudaError;
using cudaStream_t = struct CUstream_st*;
using cudaEvent_t = struct CUevent_st*;
using cudaTextureObject_t = unsigned long long;
// The limits are the least of any GPU that adbridge supports.
struct cudaDeviceProp {
  char name[256] = "adbridge";
  int major = adbridge::capability() / 10, minor = adbridge::capability() % 10;
  int multiProcessorCount = 16, warpSize = 32, regsPerBlock = 65536, regsPerMultiprocessor = 65536;
  int maxThreadsPerBlock = 1024, maxThreadsPerMultiProcessor = 1024, maxBlocksPerMultiProcessor = 16, cooperativeLaunch = 1;
  int maxThreadsDim[3] = {1024, 1024, 64}, maxGridSize[3] = {2147483647, 65535, 65535};
  size_t sharedMemPerBlock = 48 << 10, sharedMemPerBlockOptin = 64 << 10, sharedMemPerMultiprocessor = 64 << 10;
  size_t totalGlobalMem = 8L << 30, totalConstMem = 64 << 10;
};

extern "C" unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared = 0, cudaStream_t = nullptr);
extern "C" cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** args, size_t shared = 0, cudaStream_t = nullptr);
template <class... A>
cudaError_t cudaLaunchKernel(void (*kernel)(A...), dim3 grid, dim3 block, void** args, size_t shared = 0, cudaStream_t = nullptr) {
  return cudaLaunchKernel((const void*)kernel, grid, block, args, shared);
}
// The kernel's own code tells whether a launch is to be cooperative.
template <class K>
cudaError_t cudaLaunchCooperativeKernel(K* kernel, dim3 grid, dim3 block, void** args, size_t shared = 0, cudaStream_t = nullptr) {
  return cudaLaunchKernel((const void*)kernel, grid, block, args, shared);
}

// A fault is an exception, so there is never an error to return.
#define ADBRIDGE_CALL(name, parameters, ...) inline cudaError_t name parameters { return __VA_ARGS__, cudaSuccess; }
#define ADBRIDGE_NOTHING(name) template <class... A> cudaError_t name(A&&...) { return cudaSuccess; }
ADBRIDGE_NOTHING(cudaGetLastError) ADBRIDGE_NOTHING(cudaPeekAtLastError) ADBRIDGE_NOTHING(cudaSetDevice)
ADBRIDGE_NOTHING(cudaDeviceSynchronize) ADBRIDGE_NOTHING(cudaThreadSynchronize) ADBRIDGE_NOTHING(cudaDeviceReset)
ADBRIDGE_NOTHING(cudaFuncSetAttribute) ADBRIDGE_NOTHING(cudaFuncSetCacheConfig) ADBRIDGE_NOTHING(cudaDeviceSetCacheConfig)
ADBRIDGE_NOTHING(cudaStreamCreate) ADBRIDGE_NOTHING(cudaStreamCreateWithFlags) ADBRIDGE_NOTHING(cudaStreamDestroy)
ADBRIDGE_NOTHING(cudaStreamSynchronize) ADBRIDGE_NOTHING(cudaStreamWaitEvent)
ADBRIDGE_NOTHING(cudaEventCreate) ADBRIDGE_NOTHING(cudaEventCreateWithFlags) ADBRIDGE_NOTHING(cudaEventDestroy)
ADBRIDGE_NOTHING(cudaEventRecord) ADBRIDGE_NOTHING(cudaEventSynchronize)
inline const char* cudaGetErrorString(cudaError_t error) { return error ? "error" : "no error"; }
inline const char* cudaGetErrorName(cudaError_t error) { return error ? "cudaError" : "cudaSuccess"; }
ADBRIDGE_CALL(cudaEventElapsedTime, (float* time, cudaEvent_t, cudaEvent_t), *time = 0)
ADBRIDGE_CALL(cudaGetDevice, (int* index), *index = std::max<int>(adbridge::device().index(), 0))
ADBRIDGE_CALL(cudaGetDeviceCount, (int* count), *count = std::max<int>(adbridge::device().index(), 0) + 1)
ADBRIDGE_CALL(cudaGetDeviceProperties, (cudaDeviceProp* properties, int), *properties = {})
inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  const cudaDeviceProp it;
  const size_t values[] = {
      size_t(it.multiProcessorCount), size_t(it.maxThreadsPerBlock), size_t(it.maxThreadsPerMultiProcessor),
      size_t(it.warpSize), it.sharedMemPerBlock, it.sharedMemPerBlockOptin, it.sharedMemPerMultiprocessor,
      size_t(it.major), size_t(it.minor), size_t(it.maxGridSize[0]), size_t(it.maxGridSize[1]), size_t(it.maxGridSize[2]),
      size_t(it.cooperativeLaunch)};
  return *value = values[attribute], cudaSuccess;
}
template <class K> ADBRIDGE_CALL(cudaOccupancyMaxActiveBlocksPerMultiprocessor, (int* blocks, K, int, size_t), *blocks = 1)
template <class K>
ADBRIDGE_CALL(cudaOccupancyMaxPotentialBlockSize, (int* grid, int* block, K, size_t = 0, int most = 0),
              *grid = 16, *block = most ? std::min(most, 256) : 256)

template <class T> ADBRIDGE_CALL(cudaMalloc, (T** memory, size_t bytes), *memory = (T*)adbridge::allocate(bytes))
template <class T> ADBRIDGE_CALL(cudaMallocAsync, (T** memory, size_t bytes, cudaStream_t), cudaMalloc(memory, bytes))
template <class T> ADBRIDGE_CALL(cudaMallocHost, (T** memory, size_t bytes), *memory = (T*)malloc(bytes))
ADBRIDGE_CALL(cudaFree, (void* memory), adbridge::release(memory))
ADBRIDGE_CALL(cudaFreeAsync, (void* memory, cudaStream_t), cudaFree(memory))
ADBRIDGE_CALL(cudaFreeHost, (void* memory), free(memory))
ADBRIDGE_CALL(cudaMemset, (void* to, int byte, size_t bytes), adbridge::fill(to, byte, bytes))
ADBRIDGE_CALL(cudaMemsetAsync, (void* to, int byte, size_t bytes, cudaStream_t = nullptr), cudaMemset(to, byte, bytes))
ADBRIDGE_CALL(cudaMemcpy, (void* to, const void* from, size_t bytes, cudaMemcpyKind), adbridge::copy(to, from, bytes))
ADBRIDGE_CALL(cudaMemcpyAsync, (void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t = nullptr),
              adbridge::copy(to, from, bytes))
inline cudaError_t cudaMemcpy2D(void* to, size_t to_pitch, const void* from, size_t pitch, size_t width, size_t rows,
                                cudaMemcpyKind, cudaStream_t = nullptr) {
  for (size_t row = 0; row < rows; row++) adbridge::copy((char*)to + row * to_pitch, (char*)from + row * pitch, width);
  return cudaSuccess;
}
template <class T>
ADBRIDGE_CALL(cudaMemcpyToSymbol, (const T& symbol, const void* from, size_t bytes, size_t offset = 0, cudaMemcpyKind = {}, cudaStream_t = nullptr),
              adbridge::copy((char*)&symbol + offset, from, bytes))
template <class T>
ADBRIDGE_CALL(cudaMemcpyFromSymbol, (void* to, const T& symbol, size_t bytes, size_t offset = 0, cudaMemcpyKind = {}, cudaStream_t = nullptr),
              adbridge::copy(to, (const char*)&symbol + offset, bytes))
template <class T> ADBRIDGE_CALL(cudaGetSymbolAddress, (void** address, const T& symbol), *address = (void*)&symbol)
#define cudaMemcpy2DAsync cudaMemcpy2D
#define cudaMemcpyToSymbolAsync cudaMemcpyToSymbol
#define cudaMemcpyFromSymbolAsync cudaMemcpyFromSymbol

#define C10_CUDA_CHECK(...) do { (void)(__VA_ARGS__); } while (0)
#define C10_CUDA_CHECK_WARN C10_CUDA_CHECK
#define AT_CUDA_CHECK C10_CUDA_CHECK
#define THCudaCheck C10_CUDA_CHECK
#define TORCH_CUDABLAS_CHECK C10_CUDA_CHECK
#define AT_CUDNN_CHECK C10_CUDA_CHECK
#define C10_CUDA_KERNEL_LAUNCH_CHECK() do {} while (0)

namespace c10::cuda {
struct CUDAStream {
  operator cudaStream_t() const { return nullptr; }
  cudaStream_t stream() const { return nullptr; }
  Device device() const { return adbridge::device(); }
  DeviceIndex device_index() const { return device().index(); }
  void synchronize() const {}
};
struct CUDAGuard {
  template <class... A> CUDAGuard(A&&...) {}
  template <class A> void set_device(A&&) {}
  template <class A> void set_index(A&&) {}
};
struct CUDAEvent : CUDAGuard {
  using CUDAGuard::CUDAGuard;
  void record(CUDAStream = {}) {}
  void block(CUDAStream) {}
  void synchronize() const {}
};
using OptionalCUDAGuard = CUDAGuard;
using CUDAStreamGuard = CUDAGuard;
using OptionalCUDAStreamGuard = CUDAGuard;
inline CUDAStream getCurrentCUDAStream(int = -1) { return {}; }
inline CUDAStream getDefaultCUDAStream(int = -1) { return {}; }
inline CUDAStream getStreamFromPool(bool = false, int = -1) { return {}; }
inline void setCurrentCUDAStream(CUDAStream) {}
inline void device_synchronize() {}
inline void set_device(int) {}
inline DeviceIndex current_device() { return std::max<DeviceIndex>(adbridge::device().index(), 0); }
inline DeviceIndex device_count() { return current_device() + 1; }
namespace CUDACachingAllocator {
inline void* raw_alloc(size_t bytes) { return adbridge::allocate(bytes); }
inline void raw_delete(void* memory) { adbridge::release(memory); }
inline void emptyCache() {}
struct CUDAAllocator {
  DataPtr allocate(size_t bytes) const {
    void* memory = raw_alloc(bytes);
    return {memory, memory, raw_delete, adbridge::device()};
  }
};
inline CUDAAllocator* get() {
  static CUDAAllocator allocator;
  return &allocator;
}
}  // namespace CUDACachingAllocator
}  // namespace c10::cuda

namespace at::cuda {
using namespace c10::cuda;
inline cudaDeviceProp* getDeviceProperties(int = -1) {
  static thread_local cudaDeviceProp properties;
  return &(properties = {});
}
inline cudaDeviceProp* getCurrentDeviceProperties() { return getDeviceProperties(); }
inline int warp_size() { return 32; }
template <class T> T ATenCeilDiv(T a, T b) { return (a + b - 1) / b; }
namespace detail {
constexpr int CUDA_NUM_THREADS = 1024;
inline int GET_BLOCKS(int64_t count, int64_t threads = CUDA_NUM_THREADS) { return (count + threads - 1) / threads; }
}  // namespace detail
namespace blas {}
}  // namespace at::cuda

// Device code's types, as far as host code names them or takes their sizes.
namespace nvcuda::wmma {}
namespace thrust {
using std::get, std::make_pair, std::make_tuple, std::pair, std::tuple;
}
namespace cooperative_groups {
struct thread_group {};
struct thread_block {};
struct grid_group {};
struct coalesced_group {};
template <unsigned, class = void> struct thread_block_tile {};
}  // namespace cooperative_groups

#include <cub_host.h>
