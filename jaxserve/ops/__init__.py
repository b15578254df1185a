"""The types of weight matrix, and the choice of a kernel for each operation."""
