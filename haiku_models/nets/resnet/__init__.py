"""The ResNet family: one network, its published sizes, and importing PyTorch weights."""
