"""From a kernel's source to one thread's module. CUDA C++ is the one language so far."""
