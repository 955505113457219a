"""Examining the installation and the machine. Nothing here imports JAX into this process."""
