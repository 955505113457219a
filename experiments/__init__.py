"""One jaxline Experiment a file. Installed as `haiku_models.experiments`."""
