"""A column's distinct texts. Parsing looks at each distinct text only once."""

from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from haiku_models.data.tables import cells


class Distinct(NamedTuple):
    """N cells as K texts."""

    texts: pd.Series  # [K], cleaned, so that two of them may be equal
    codes: np.ndarray  # [N], indices into `texts`

    @classmethod
    def of(cls, column: pd.Series) -> Self:
        """Finds the distinct texts of [N] cells, in order of first appearance."""
        codes, uniques = pd.factorize(column)
        return cls(cells.clean(pd.Series(uniques, dtype="str")), codes)

    @property
    def counts(self) -> np.ndarray:
        """[K], how many cells have each text."""
        return np.bincount(self.codes, minlength=len(self.texts))

    def blanked(self, marked: pd.Series) -> Self:
        """Empties the texts that are `marked` [K]."""
        return self._replace(texts=self.texts.mask(marked, ""))

    def rows(self, marked: pd.Series | np.ndarray) -> np.ndarray:
        """The rows whose text is `marked` [K]."""
        return np.flatnonzero(np.asarray(marked)[self.codes])

    def column(self) -> pd.Series:
        """Returns all [N] cells."""
        return self.texts.take(self.codes).reset_index(drop=True)
