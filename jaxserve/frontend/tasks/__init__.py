"""What is built on the core: chat turns, reasoning compression, retrieval and decisions."""
