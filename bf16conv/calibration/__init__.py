"""What one float32 run measures for a plan: the ranges of its tensors, the inputs of its Convs, and its work."""
