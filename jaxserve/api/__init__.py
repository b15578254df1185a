"""The OpenAI API: request schemas, reply shapes and aiohttp routes."""
