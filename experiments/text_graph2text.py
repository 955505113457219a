"""Transformer-XL that writes about graphs."""

import sys

from haiku_models import platform
from haiku_models.tasks.text.described import DescribedGraphs
from haiku_models.training.gradient import GradientExperiment
from haiku_models.training.task import Task


class GraphToText(GradientExperiment):
    """Describes a graph, which it sees whole, as a bag of words, or not at all."""

    VALIDATIONS_A_RUN = 10

    def make_task(self) -> Task:
        return DescribedGraphs(self)


if __name__ == "__main__":
    platform.main(GraphToText, sys.argv)
