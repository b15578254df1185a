"""Runs steps on the device: the jitted programs, their inputs and their state."""
