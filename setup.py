"""Maps the top-level configs/ and experiments/ into the package; the rest is in pyproject.toml."""

from setuptools import find_packages, setup

MAPPED = {"haiku_models.configs": "configs", "haiku_models.experiments": "experiments"}

setup(
    packages=[*find_packages(include=["haiku_models", "haiku_models.*"]), *MAPPED],
    package_dir={"haiku_models": "haiku_models", **MAPPED},
    package_data={"haiku_models": ["py.typed", "templates/*", "cli/models.json"]},
)
