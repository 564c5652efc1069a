"""CuPy's kernel strings.

parameters   "raw T x, int32 n", and the dtypes that a call settles
options      NVRTC's options
axes         broadcasting, and the fewest axes that describe a call
unit         what the sources of both kinds have in common
elementwise  the source and the launch of an `ElementwiseKernel`
reduction    the same for a `ReductionKernel`
"""
