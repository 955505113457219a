"""The ResNet family: one network, its published sizes, and weights trained elsewhere."""
