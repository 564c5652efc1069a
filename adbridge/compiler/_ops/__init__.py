"""The public ways into the compiler: `cuda_kernel`, `kernel` and `warm`."""
