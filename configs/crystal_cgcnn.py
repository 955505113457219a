"""Regression or classification on crystals, with CGCNN.

    haiku-models train --config=crystal_cgcnn --config.data.path=FOLDER

FOLDER holds CIF or POSCAR files and an id_prop.csv. On one CPU core, 22,000 of the Materials
Project's crystals take 16 minutes, to a test error of 0.045 eV/atom in formation energy.
"""

from ml_collections import ConfigDict

from haiku_models.config import crystals, rules
from haiku_models.data.graphs.spec import GraphSpec


def get_config() -> ConfigDict:
    """Returns the recipe."""
    config = crystals.config(
        "haiku_models.experiments.crystal_cgcnn:CrystalCGCNN", GraphSpec(), "cgcnn"
    )
    return rules.finish(config, crystals.plain_for_own_code)
