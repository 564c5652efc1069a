"""Python that was written for a GPU, run on the inputs' device.

scope      the thread's current scope, and patches that last while any thread has one
entering   entering a scope, with the table of patches
addresses  the tensors behind the addresses that host code has taken
mode       what "cuda" means to PyTorch's functions, and floats that would lose their derivative
readings   what `item()` gives for such a float
batches    new tensors under `vmap`
devices    `torch.cuda` on the CPU
functions  the code's own `autograd.Function`s
unsound    a backward whose own derivative would lack terms
triton     Triton's launches
cupy       CuPy's launches
numba      Numba's launches
flags      compilers' flags
"""
