"""From the user's settings to a warm model: devices, weights and capacity."""
