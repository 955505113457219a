"""The pages' Jinja templates, and the functions that fill them."""
