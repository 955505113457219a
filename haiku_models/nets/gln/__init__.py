"""Gated Linear Networks: every neuron predicts the target and learns by a local rule."""
