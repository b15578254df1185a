"""The process that owns the device. It takes token ids and gives token ids."""
