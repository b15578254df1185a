"""All that passes between the front end and the core, and the socket that carries it."""
