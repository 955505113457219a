"""Free text as inputs, with no pretrained model: by the runs of 3 and 4 characters in its words.

A text's n-grams are hashed and weighted by tf-idf. Their leading singular directions say what the
text is like. A ridge regression on all of them says what it predicts of the targets.

Axes: N texts, H hashed n-grams, C commonest of them, K directions, T targets.
"""

import base64
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd

from haiku_models.data.tables.columns import Columns
from haiku_models.data.tables.features import Encoded

MOST_CHARACTERS = 2000
_HASHES = 2**16
_COMMONEST = 4096
_DIRECTIONS = 24
_DIRECTION_SIZE = 0.5  # the root mean square of such an input
_PENALTY = 0.4
_TEXTS_AT_ONCE = 4096
_CHARACTERS_FITTED = 5_000_000
_TEXTS_JUDGED = 2000


class ScaledTargets(NamedTuple):
    """Standardised training targets [N, T], and their weights [N, T], which are 0 for a gap."""

    values: np.ndarray
    weights: np.ndarray

    def take(self, rows: np.ndarray) -> Self:
        """Picks rows by their indices or by a mask."""
        return type(self)(self.values[rows], self.weights[rows])


@dataclasses.dataclass(frozen=True)
class TextFeature:
    """A text. Its arrays are in Base64, as they would fill many thousand lines of JSON."""

    kind: ClassVar[str] = "text"
    direction: ClassVar[int] = 0

    name: str
    counts: str  # [H], how many of the fitted texts have each n-gram
    num_texts: int
    directions: str  # [C, K]
    centre: Sequence[float]  # [K]
    coefficients: str = ""  # [H, T]

    @classmethod
    def fit(cls, name: str, texts: pd.Series) -> Self:
        """Finds the directions in which the training `texts` [N] differ most."""
        from sklearn.utils import extmath

        texts = texts.iloc[_fitted_rows(texts)]
        counts = _grams(texts).sum(axis=0)
        bare = cls(name, _packed(counts), len(texts), "", ())
        common = bare.weighted(texts)[:, bare._commonest]
        count = min(_DIRECTIONS, 1 + len(texts) // 20)
        directions = extmath.randomized_svd(common, count, random_state=0)[2].T
        projected = common @ directions
        factor = _DIRECTION_SIZE / max(np.sqrt(projected.var(axis=0).mean()), 1e-3)
        centre = (factor * projected.mean(axis=0)).tolist()
        return dataclasses.replace(bare, directions=_packed(factor * directions), centre=centre)

    def with_targets(self, texts: pd.Series, targets: ScaledTargets) -> Self:
        """Adds the ridge regression of the training `texts` [N]."""
        rows = _fitted_rows(texts)
        coefficients = _ridge(self.weighted(texts.iloc[rows]), targets.take(rows))
        return dataclasses.replace(self, coefficients=_packed(coefficients))

    def is_fitted_to(self, texts: pd.Series) -> bool:
        """Whether these are the training `texts` [N], and not those of a later run."""
        return self.counts == _packed(_grams(texts.iloc[_fitted_rows(texts)]).sum(axis=0))

    def out_of_fold(
        self, texts: pd.Series, targets: ScaledTargets, folds: np.ndarray
    ) -> np.ndarray:
        """Returns the regression's inputs [N, T], each fitted without its text's fold [N]."""
        rows = _fitted_rows(texts)
        weighted = self.weighted(texts.iloc[rows])
        predicted = np.zeros(targets.values.shape)
        for fold in np.unique(folds):
            others = folds[rows] != fold
            coefficients = _ridge(weighted[others], targets.take(rows[others]))
            chunks = self._chunks(texts[folds == fold])
            predicted[folds == fold] = np.concatenate([chunk @ coefficients for chunk in chunks])
        return predicted

    @functools.cached_property
    def widths(self) -> tuple[int, int]:
        """The numbers of continuous inputs, T, and of directions, K, in the flags' place."""
        return len(_unpacked(self.coefficients)) // _HASHES, len(self.centre)

    def weighted(self, texts: pd.Series) -> Any:
        """Returns the texts' tf-idf weights, as a sparse array [N, H] with rows of norm 1."""
        from sklearn import preprocessing

        counts = _unpacked(self.counts)
        rarities = np.where(counts > 0, 1 + np.log((1 + self.num_texts) / (1 + counts)), 0)
        return preprocessing.normalize(_grams(texts).multiply(rarities[None]).tocsr())

    def encode(self, columns: Columns) -> Encoded:
        """Encodes every row of the table."""
        codes, texts = pd.factorize(columns.text(self.name))
        matrix = np.zeros((_HASHES, sum(self.widths)))
        count = self.widths[0]
        matrix[:, :count] = _unpacked(self.coefficients).reshape(_HASHES, count)
        matrix[self._commonest, count:] = _unpacked(self.directions).reshape(_COMMONEST, -1)
        inputs = np.concatenate([chunk @ matrix for chunk in self._chunks(pd.Series(texts))])
        patterns = inputs[:, count:] - np.array([self.centre])
        return Encoded(inputs[codes, :count], patterns, codes, {}, {})

    def describe(self) -> str:
        """Says in a few words how the column is read."""
        return "free text, by the pieces of its words"

    @property
    def _commonest(self) -> np.ndarray:
        return np.argsort(-_unpacked(self.counts), kind="stable")[:_COMMONEST]

    def _chunks(self, texts: pd.Series) -> Iterator[Any]:
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            yield self.weighted(texts.iloc[start : start + _TEXTS_AT_ONCE])


def is_prose(texts: pd.Series) -> bool:
    """Whether mostly distinct `texts` [N] are made of words that recur, as no id or code is."""
    present = texts[texts != ""].drop_duplicates().sort_values()
    sample = present.iloc[:: len(present) // _TEXTS_JUDGED + 1].str[:MOST_CHARACTERS]
    # Scripts that write no spaces have a word in every character or two.
    words = (
        sample.str.lower()
        .str.findall(r"[\u3040-\u9fff]|(?<![\w\\])[^\W\d_]{2,}\b")
        .map(set)
        .explode()
    )
    counts = words.value_counts()
    telling = counts[(counts > 1) & (counts < len(sample))]
    return bool(telling.sum() > len(sample) / 2)


def _fitted_rows(texts: pd.Series) -> np.ndarray:
    """The rows that are fitted to: all, or as many as take a few seconds."""
    characters = texts.str.len().clip(20, MOST_CHARACTERS).sum()
    count = min(len(texts), len(texts) * _CHARACTERS_FITTED // characters, 60_000)
    return np.sort(np.random.default_rng(0).permutation(len(texts))[:count])


def _grams(texts: pd.Series) -> Any:
    """Marks each text's n-grams, in a sparse array [N, H]. Each distinct word is hashed once."""
    import scipy.sparse
    from sklearn.feature_extraction.text import HashingVectorizer

    # A space is added so that every text has a word, if only an empty word.
    words = (" " + texts.str[:MOST_CHARACTERS]).reset_index(drop=True).str.split(" ").explode()
    codes, distinct = pd.factorize(words)
    uses = scipy.sparse.csr_array((np.ones(len(codes)), (words.index, codes)))
    hasher = HashingVectorizer(
        analyzer="char_wb",
        ngram_range=(3, 4),
        n_features=_HASHES,
        strip_accents="unicode",
        alternate_sign=False,
        norm=None,
    )
    return (uses @ hasher.transform(distinct)).sign()


def _ridge(weighted: Any, targets: ScaledTargets) -> np.ndarray:
    """Returns coefficients [H, T]. They are 0 for a target with no labels."""
    from sklearn import linear_model

    model = linear_model.Ridge(_PENALTY, fit_intercept=False, tol=1e-3)
    coefficients = np.zeros((_HASHES, targets.values.shape[1]))
    for index in np.flatnonzero(targets.weights.any(axis=0)):
        values, weights = (array[:, index] for array in targets)
        coefficients[:, index] = model.fit(weighted, values, weights).coef_
    return coefficients


def _packed(array: np.ndarray) -> str:
    return base64.b64encode(np.asarray(array, "<f2").tobytes()).decode()


def _unpacked(text: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), "<f2").astype(np.float64)
