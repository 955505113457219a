"""The base experiments, the compiled loop, devices, optimisers and evaluation."""
