"""Python that was written for a GPU, run on the inputs' device.

scope      the thread's current scope, and patches that last while any thread has one
addresses  the tensors behind the addresses that host code has taken
mode       what "cuda" means to PyTorch's functions, and floats that would lose their derivative
devices    `torch.cuda` on the CPU
functions  the code's own `autograd.Function`s
triton     Triton's launches
cupy       CuPy's launches
launcher   the public function
"""
