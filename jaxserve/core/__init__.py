"""The process that owns the device. It takes requests as token ids and returns token ids."""
