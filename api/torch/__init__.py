"""Compiled code on torch's live tensors: training steps, autograd and `torch.compile`."""
