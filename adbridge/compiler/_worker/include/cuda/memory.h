// Copies, cache hints, fences and atomics.
extern "C" void *memcpy(void*, const void*, size_t), *memmove(void*, const void*, size_t);
extern "C" void* memset(void*, int, size_t);

#define ADBRIDGE_LOAD(name) template <class T> T name(const T* address) { return *address; }
#define ADBRIDGE_STORE(name) \
  template <class T> void name(T* address, adbridge::same<T> value) { *address = value; }
ADBRIDGE_LOAD(__ldg) ADBRIDGE_LOAD(__ldca) ADBRIDGE_LOAD(__ldcg) ADBRIDGE_LOAD(__ldcs)
ADBRIDGE_LOAD(__ldlu) ADBRIDGE_LOAD(__ldcv)
ADBRIDGE_STORE(__stwb) ADBRIDGE_STORE(__stcg) ADBRIDGE_STORE(__stcs) ADBRIDGE_STORE(__stwt)

// A block's threads share a core, so only the wider fences have anything to order.
inline void __threadfence_block() {}
inline void __threadfence() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
inline void __threadfence_system() { __threadfence(); }

// The trailing pack lets a source's own template of the same name take precedence.
#define ADBRIDGE_ATOMIC(name, ...) \
  template <class T, class = adbridge::enable<!__is_class(T)>, class... None> \
  T name(T* address, adbridge::same<T> value, None...) { __VA_ARGS__; } \
  template <class T> T name##_block(T* address, adbridge::same<T> value) { return name(address, value); } \
  template <class T> T name##_system(T* address, adbridge::same<T> value) { return name(address, value); }
#define ADBRIDGE_FETCH_AND(name, builtin) \
  ADBRIDGE_ATOMIC(name, return builtin(address, value, __ATOMIC_RELAXED))
ADBRIDGE_FETCH_AND(atomicAdd, __atomic_fetch_add) ADBRIDGE_FETCH_AND(atomicSub, __atomic_fetch_sub)
ADBRIDGE_FETCH_AND(atomicMin, __atomic_fetch_min) ADBRIDGE_FETCH_AND(atomicMax, __atomic_fetch_max)
ADBRIDGE_FETCH_AND(atomicAnd, __atomic_fetch_and) ADBRIDGE_FETCH_AND(atomicOr, __atomic_fetch_or)
ADBRIDGE_FETCH_AND(atomicXor, __atomic_fetch_xor)
ADBRIDGE_ATOMIC(atomicExch, T old; __atomic_exchange(address, &value, &old, __ATOMIC_RELAXED); return old)
template <class T, class V = T> T atomicCAS(T* address, adbridge::same<T> old, V value) {
  __atomic_compare_exchange_n(address, &old, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
  return old;
}
template <class T, class V> T atomicCAS_block(T* at, adbridge::same<T> old, V value) { return atomicCAS(at, old, value); }
template <class T, class V> T atomicCAS_system(T* at, adbridge::same<T> old, V value) { return atomicCAS(at, old, value); }
#define ADBRIDGE_WRAPPING(name, next) \
  ADBRIDGE_ATOMIC(name, for (T old = 0, found;; old = found) \
                          if ((found = atomicCAS(address, old, next)) == old) return old)
ADBRIDGE_WRAPPING(atomicInc, old >= value ? 0 : old + 1)
ADBRIDGE_WRAPPING(atomicDec, old == 0 || old > value ? value : old - 1)
template <class = void> float2 atomicAdd(float2* to, float2 v) {
  return {atomicAdd(&to->x, v.x), atomicAdd(&to->y, v.y)};
}
template <class = void> float4 atomicAdd(float4* to, float4 v) {
  return {atomicAdd(&to->x, v.x), atomicAdd(&to->y, v.y), atomicAdd(&to->z, v.z), atomicAdd(&to->w, v.w)};
}
