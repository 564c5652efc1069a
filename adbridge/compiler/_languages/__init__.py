"""Front ends that run in the caller's process, and give CUDA C++ to the worker's own."""
