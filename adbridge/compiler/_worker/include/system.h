// What the launcher needs of the operating system, for Linux and for macOS. The compiler has no
// system headers, so the functions are declared here, and opaque types are given room to spare.
typedef unsigned long size_t;
struct FloatEnvironment { long opaque[8]; };

extern "C" {
void* aligned_alloc(size_t, size_t);
void free(void*);
void* mmap(void*, size_t, int protection, int flags, int file, long offset);
int munmap(void*, size_t);
int sched_yield();
int pthread_create(unsigned long*, const void*, void* (*)(void*), void*);
unsigned long pthread_self();
int clock_gettime(int, long*);
int fegetenv(FloatEnvironment*);
int fesetenv(const FloatEnvironment*);
#ifdef __APPLE__
long sysconf(int);
void os_unfair_lock_lock(void*);
void os_unfair_lock_unlock(void*);
void* dispatch_semaphore_create(long);
long dispatch_semaphore_signal(void*);
long dispatch_semaphore_wait(void*, unsigned long until);
#else
int madvise(void*, size_t, int);
int sched_getaffinity(int, size_t, unsigned long*);
int pthread_mutex_lock(void*);
int pthread_mutex_unlock(void*);
int sem_init(void*, int, unsigned);
int sem_post(void*);
int sem_trywait(void*);
int sem_wait(void*);
#endif
}

namespace {
constexpr long MOST_CORES = 1024;
constexpr int READ_WRITE = 3;

#ifdef __APPLE__  // it has no unnamed POSIX semaphores, and a POSIX mutex of zeros is not valid
constexpr int PRIVATE_ANONYMOUS = 0x1002, PROCESSORS_ONLINE = 58, MONOTONIC = 6;
void ask_for_huge_pages(char*, long) {}
long usable_cores() { return sysconf(PROCESSORS_ONLINE); }

struct Mutex {
  unsigned opaque;
  void lock() { os_unfair_lock_lock(this); }
  void unlock() { os_unfair_lock_unlock(this); }
};
struct Semaphore {
  void* handle;
  void create() { handle = dispatch_semaphore_create(0); }
  void post() { dispatch_semaphore_signal(handle); }
  bool try_wait() { return !dispatch_semaphore_wait(handle, 0); }
  void wait() { dispatch_semaphore_wait(handle, ~0ul); }
};
#else
constexpr int PRIVATE_ANONYMOUS = 0x22, USE_HUGE_PAGES = 14, MONOTONIC = 1;
void ask_for_huge_pages(char* memory, long bytes) { madvise(memory, bytes, USE_HUGE_PAGES); }
long usable_cores() {
  unsigned long allowed[MOST_CORES / 64] = {};
  long cores = sched_getaffinity(0, sizeof allowed, allowed) ? MOST_CORES : 0;
  for (unsigned long bits : allowed) cores += __builtin_popcountl(bits);
  return cores;
}

struct Mutex {
  long opaque[8];
  void lock() { pthread_mutex_lock(this); }
  void unlock() { pthread_mutex_unlock(this); }
};
struct Semaphore {
  long opaque[8];
  void create() { sem_init(this, 0, 0); }
  void post() { sem_post(this); }
  bool try_wait() { return !sem_trywait(this); }
  void wait() { while (sem_wait(this)) {} }  // a signal may interrupt it
};
#endif

long nanoseconds() {
  long time[2];
  return clock_gettime(MONOTONIC, time), time[0] * 1'000'000'000 + time[1];
}
}  // namespace
