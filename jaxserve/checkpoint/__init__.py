"""Reads a checkpoint's files into config records and named tensors."""
