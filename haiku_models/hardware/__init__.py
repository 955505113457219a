"""Starting JAX, choosing GPUs, and passing values between hosts."""
