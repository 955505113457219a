"""Networks for clips [batch, time, height, width, channels]."""
