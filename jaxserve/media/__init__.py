"""From data URLs to the pictures of a prompt. Nothing is fetched, and no path is read."""
