"""The properties. Each takes a `Subject`, yields notes, and raises `Fault` or `Skip`."""
