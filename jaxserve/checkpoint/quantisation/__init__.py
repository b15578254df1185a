"""Reads the published quantised formats, and quantises weights as they load."""
