"""Several cores of one model behind one client."""
