"""Products with quantised matrices, and with one matrix for each group of rows."""
