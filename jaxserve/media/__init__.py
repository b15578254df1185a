"""From data URLs to the images of a prompt. Nothing is fetched, and no path is read."""
