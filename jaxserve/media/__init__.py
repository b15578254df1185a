"""Decodes the images and videos of a prompt from data URLs. No URL is fetched, no path read."""
