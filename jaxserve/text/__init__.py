"""Everything between strings and token ids."""
