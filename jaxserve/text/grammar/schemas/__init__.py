"""JSON schemas: from what clients write to grammars that llguidance enforces."""
