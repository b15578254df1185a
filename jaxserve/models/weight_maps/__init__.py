"""Says which of a checkpoint's tensors make each parameter of a model."""
