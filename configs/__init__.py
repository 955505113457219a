"""Recipes: one jaxline config a file. Installed as `haiku_models.configs`."""
