"""The core: the thread that owns the device. One kind of engine generates, and one decides."""
