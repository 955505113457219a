"""`haiku-models plan`: a run's program, compiled for devices that need not be there."""
