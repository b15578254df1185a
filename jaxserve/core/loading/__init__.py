"""Loads a model as the settings ask: its devices, weights, capacity and warm-up."""
