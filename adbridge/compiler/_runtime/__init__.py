"""Running compiled code.

program   a kernel's instances: their types, and their code for each device
plan      what each slot of a launch holds, and what is done before and after the kernel
cpu, gpu  execute a plan
launch, sums, host, checks   grid sizes; float64 sums; loading host code; checked mode
"""
