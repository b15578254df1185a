"""Tool calls. A grammar holds every call to its format, so a parser only meets well-formed ones."""
