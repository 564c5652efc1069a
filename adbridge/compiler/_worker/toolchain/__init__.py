"""The tools that the compiler drives, and all that depends on their versions (_abi/pins.py).

wheels  finds a tool's file
clang   runs clang
nvidia  libcu++, and PTX
cpp     our headers, and mangled names
"""
