"""Recipes, flags, and the one resolver that makes a config of them."""
