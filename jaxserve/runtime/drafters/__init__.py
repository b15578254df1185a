"""What proposes drafts. A drafter can be as wrong as it likes: only speed depends on it."""
