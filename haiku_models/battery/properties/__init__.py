"""The properties. Each takes a `Subject`, gives notes, and raises `Fault` or `Skip`."""
