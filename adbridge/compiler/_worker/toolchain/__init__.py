"""The tools that the compiler drives, and all that depends on their versions (_abi/pins.py).

wheel      loads Enzyme's wheel, and writes the settings that it has no argument for
clang      runs clang or Enzyme in that wheel
downgrade  makes their output readable for llvmlite's older LLVM
nvidia     libcu++, libdevice, and PTX
cpp        our headers, line directives and mangled names
"""
