"""The engine's thread, which plans a step, launches it and commits its tokens."""
