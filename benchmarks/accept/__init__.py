"""`./run.sh accept`: the checks and benchmarks of an accelerator, with one report."""
