"""A kernel's launch on tensors, as an in-place op.

places    where a tensor lies in its memory, and moves between a tensor and a flat window
launch    pointers become windows, and a way is chosen. With no derivative, it just runs.
recorded  in place, as one node of autograd's graph
wiring    which tensors are that node's inputs, and which windows they own
gradients from the windows' gradients to those tensors'
saved     what such a node keeps of its inputs, in case a later launch overwrites them
composed  as the derived op between PyTorch's own copies, for torch.func, forward mode and tracing
bare      `adbridge.kernel` on tensors
"""
