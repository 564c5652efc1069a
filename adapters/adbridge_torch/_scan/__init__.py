"""`scan` for PyTorch. Autograd records every step, but is given only tickets for what the steps
save. When the backward pass presents one, the steps around it run again from a checkpoint."""
