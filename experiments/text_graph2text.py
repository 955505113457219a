"""Transformer-XL that writes about graphs."""

import sys

from haiku_models import platform
from haiku_models.experiments.text_transformer_xl import TextTransformerXL
from haiku_models.tasks.text.described import DescribedGraphs


class GraphToText(TextTransformerXL):
    """Describes a graph, which it sees whole, as a bag of words, or not at all."""

    def make_task(self) -> DescribedGraphs:
        return DescribedGraphs(self)


if __name__ == "__main__":
    platform.main(GraphToText, sys.argv)
