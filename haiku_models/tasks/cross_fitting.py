"""Lets every row both train and validate: each member of an ensemble holds out other rows.

A row's "holders" are the members that do not learn from it, and they predict it in validation. One
member errs more than the whole ensemble does. So some rows have two holders, which shows how much.

Axes: N rows, B batch, E members, D encoded inputs.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from haiku_models.data import hashing
from haiku_models.data.dataset import Loaded
from haiku_models.data.examples import Examples
from haiku_models.tasks.heads import moments
from haiku_models.tasks.heads.head import Head
from haiku_models.training.evaluation import Function
from haiku_models.training.state import PyTree, Weights

NO_MEMBER = -1
_FEWEST_FOLDS = 8  # No member holds out more than one of this many, however few members there are.
_ROWS_A_PAIR = 4  # One row in this many has two holders.
_TELLING_SHARE = 0.99  # Larger errors say nothing of where an interval ends.
_SALT = 2**32  # unlike any `data.split_seed`


def holders(loaded: Loaded, num_members: int) -> np.ndarray:
    """Returns [N, 2] for the pooled rows: two members, one member twice, or `NO_MEMBER` twice.

    A unit's hash decides, so a run that starts from these weights holds out the same rows. In a
    series, only the validation period can be predicted from its past.
    """
    units = loaded.learnt_from.unit_of_each
    if units.times is not None:
        is_latest = np.arange(len(units.keys)) >= len(loaded.parts["train"])
        return np.where(is_latest[:, None], [[0, int(num_members > 2)]], NO_MEMBER)
    folds = max(num_members, _FEWEST_FOLDS)
    rest, first = np.divmod(hashing.mixed(units.keys, _SALT) >> np.uint64(1), np.uint64(folds))
    second = (first + (rest % _ROWS_A_PAIR == 0)) % num_members
    both = np.stack([first, second], axis=1).astype(int)
    return np.where(both[:, :1] < num_members, both, NO_MEMBER)


def mask(loaded: Loaded, num_members: int) -> np.ndarray:
    """Marks each pooled row's holders: [N, E]."""
    return np.equal.outer(holders(loaded, num_members), np.arange(num_members)).any(axis=1)


def with_holders(examples: Examples, holders: np.ndarray) -> Examples:
    """Appends the `holders` [N, 2] to the inputs [N, D], so that they follow a row anywhere."""
    inputs = np.hstack([examples.inputs, holders.astype(examples.inputs.dtype)])
    return dataclasses.replace(examples, inputs=inputs)


def of_holders(model: Function, head: Head, weights: Weights, inputs: jax.Array) -> PyTree:
    """Maps inputs [B, D + 2] from `with_holders` to the distribution that the holders predict."""
    members = inputs[:, -2:, None].astype(jnp.int32)
    return head.distribution(jnp.take_along_axis(model(weights, inputs[:, :-2]), members, axis=1))


def as_of_all_members(
    predict: Callable[[np.ndarray], PyTree], inputs: np.ndarray, truth: np.ndarray, num_members: int
) -> PyTree:
    """Predicts with each row's first holder, whose variance is made to suit the ensemble.

    Pairs of holders show two things. Members disagree, which the ensemble's variance includes. And
    averaging E members removes 1 - 1/E of the squared error that averaging very many would.

    Args:
      predict: maps inputs with holders [N, D + 2] to `Gaussians`.
      inputs: such inputs.
      truth: [N, T], on the model's scale and for an exposure of 1. A NaN does not count.
      num_members: E.
    """
    is_pair = inputs[:, -2] != inputs[:, -1]
    columns = np.arange(inputs.shape[1] - 2)
    alone = predict(inputs[:, [*columns, -2, -2]])
    if not is_pair.any():
        return alone
    pairs = inputs[is_pair]
    each = ((-2, -2), (-1, -1), (-2, -1))
    first, second, both = (predict(pairs[:, [*columns, *members]]) for members in each)
    of_member = (first.variance + second.variance) / 2
    disagreements = np.sqrt(2 * np.maximum(both.variance - of_member, 0))
    constants = np.array([[*map(moments.added_variance, disagreements.T, of_member.T)]])
    slopes = np.pi / 2 * np.mean(disagreements / np.sqrt(of_member + constants), axis=0) ** 2
    # The variance of E members is uneven by chance, and calibration has to see that.
    chance = np.random.default_rng(0).chisquare(num_members - 1, alone.mean.shape) / num_members
    growth = chance * slopes[None]

    def standardised(mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
        widened = variance + growth[is_pair] * (variance + constants)
        return np.nan_to_num(np.abs(truth[is_pair] - mean) / np.sqrt(widened))

    errors = np.stack([standardised(*each) for each in (first, second, (both.mean, of_member))])
    largest = np.quantile(errors, _TELLING_SHARE, axis=(0, 1), keepdims=True)
    sizes = np.minimum(errors, largest).sum(axis=1) + 1e-9  # [3, T]
    left = 1 - 2 * (1 - 1 / num_members) * (1 - (sizes[2] / sizes[:2].mean(axis=0)) ** 2)
    variance = alone.variance + growth * (alone.variance + constants)
    return alone._replace(variance=variance / np.clip(left, 1 / num_members, 1)[None])
