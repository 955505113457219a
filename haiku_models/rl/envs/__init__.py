"""Environments: finding, stepping and drawing them, in the compiled program or on the host."""
