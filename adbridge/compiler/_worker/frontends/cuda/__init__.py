"""CUDA C++.

parse         a `ParseJob`, by way of the next six
libclang      the parser, and questions about what it read
files         the source's files, and one text made of parts of them
device_code   which declarations the kernel reaches, and what is done with broken ones
macros        expands a use of one that makes both device code and host code
variables     `__constant__` and `__device__` variables that become parameters
arguments     the parameters' types, as a flat list of arguments
libraries     our headers, and which of them a source needs
wrapper       the C++ that calls the kernel with its arguments
translate     clang compiles that as plain C++, for one thread
"""
