"""An experiment that moves one cloud onto another: its batches, its score and `predict`.

Axes: B rows of the batch, N points of a cloud, D coordinates.
"""

import functools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import spatial

from haiku_models.data.points import reading
from haiku_models.data.points.pair import Frame, Pair, PairSpec
from haiku_models.errors import require
from haiku_models.nets import registry
from haiku_models.runs.predictions import Predictions
from haiku_models.tasks.rows import Rows
from haiku_models.training import shuffling, transfer
from haiku_models.training.definition import Exportable
from haiku_models.training.gradient import GradientExperiment
from haiku_models.training.program import Sampler
from haiku_models.training.selection import Best
from haiku_models.training.state import PyTree, Weights

logger = logging.getLogger(__name__)

_KIND = "points"
_POINTS_SHOWN = 1200
_COARSE = 1e-4  # of a cloud's radius


class PointExperiment(GradientExperiment):
    """An experiment on the two clouds that `config.data` names, each in its own `Frame`.

    A batch is a dict of "inputs" and "targets" [B, D], which are not paired, and of their weights
    "input_weights" and "target_weights" [B]. Those have a mean of 1, and are 0 for padding.
    """

    VALIDATIONS_A_RUN = 20

    def check_config(self) -> None:
        super().check_config()
        registry.check_fits(self.config.model.name, "points", "regression")
        steps = self.config.accumulation_steps
        require(steps == 1, "accumulation_steps", "1, as each point meets all the others", steps)
        self.precision.require_full("distances between points")

    def build_model(self) -> Any:
        """Builds the model, inside a Haiku transform."""
        return registry.build(data_info={"num_outputs": self._dimensions}, **self.config.model)

    # What it learns from.

    def training_data(self) -> None:
        sizes = map(len, self._pair)
        logger.info(
            "Moving {:,} points onto {:,}, in {} dimensions.".format(*sizes, self._dimensions)
        )
        shapes = self.weight_shapes()
        if self._start:
            transfer.require_fit(
                "init_from",
                self._start.weights,
                shapes,
                "Give the same model, and clouds of as many dimensions.",
            )

    def sampler(self) -> Sampler:
        return Sampler(max(map(len, self._pair)), self._framed, self._draw)

    def example_inputs(self) -> np.ndarray:
        return np.zeros((2, self._dimensions), self.precision.dtype)

    def initial_weights(self) -> Weights | None:
        return self._start and self._start.weights

    def data_fingerprint(self) -> dict[str, str]:
        return self._pair.fingerprints() | (
            {"init_from": self._start.digest} if self._start else {}
        )

    def preprocessing(self) -> Any:
        source, target = self._frames
        frames = {"source": source._asdict(), "target": target._asdict()}
        return {"kind": _KIND, "columns": self._loaded[1], **frames}

    # How it is judged.

    def validate(self, weights: Weights) -> Mapping[str, float]:
        return self._score(self._moved(weights, self._pair.source))

    def baselines(self) -> Mapping[str, Mapping[str, float]]:
        source = self._pair.source
        clouds = {
            "unmoved": source,
            "shifted": self._frames[1].out_of(self._frames[0].into(source)),
        }
        return {
            name: {f"validation/{metric}": value for metric, value in self._score(cloud).items()}
            for name, cloud in clouds.items()
        }

    def predict(self, bests: Sequence[Best], path: str, keep: Sequence[str]) -> Predictions:
        """Seeds may send a point to different places, so this goes by the best one."""
        self.require_stored_preprocessing()
        found, _ = reading.read("", path, self.stored_preprocessing["columns"], keep_rows=True)
        rows = Rows(*found._replace(kept=found.table.columns_named("--keep", keep)), notes={})
        moved = self._moved(self.selection.best_seed(bests).weights, rows.values)
        named = zip(reading.AXES, moved.T, strict=False)
        return rows.answer({f"prediction_{axis}": values.tolist() for axis, values in named})

    def exportable(self, bests: Sequence[Best]) -> Exportable:
        self.require_stored_preprocessing()
        (source, target), weights = self._frames, self.selection.best_seed(bests).weights
        farthest = max(np.abs(frame.centre).max() / frame.radius for frame in self._frames)
        if farthest * np.finfo(self.precision.dtype).eps > _COARSE:
            logger.warning(
                "These clouds lie so far from the origin that float32 blurs them, which `predict` "
                "avoids and an exported program cannot. Train with --config.precision=float64."
            )
        return Exportable(
            lambda x: {"prediction": target.out_of(self.outputs(weights, source.into(x)))},
            (self.example_inputs(),),
            {"points": "in the source file's units"},
        )

    def illustrations(self, bests: Sequence[Best]) -> Mapping[str, Any]:
        rng = np.random.default_rng(0)
        source, target = (rng.permutation(cloud)[:_POINTS_SHOWN] for cloud in self._pair)
        moved = self._moved(self.selection.best_seed(bests).weights, source)
        clouds = {"source": source, "moved": moved, "target": target}
        return {"clouds": {name: cloud.tolist() for name, cloud in clouds.items()}}

    @functools.cached_property
    def _loaded(self) -> tuple[Pair, list[str]]:
        return Pair.load(PairSpec(**self.config.data))

    @property
    def _pair(self) -> Pair:
        return self._loaded[0]

    @functools.cached_property
    def _start(self) -> transfer.Earlier | None:
        return transfer.earlier_run(run, _KIND) if (run := self.config.init_from) else None

    @functools.cached_property
    def _frames(self) -> tuple[Frame, Frame]:
        if stored := self.stored_preprocessing:
            return Frame(**stored["source"]), Frame(**stored["target"])
        return Frame.of(self._pair.source), Frame.of(self._pair.target)

    @functools.cached_property
    def _framed(self) -> list[np.ndarray]:
        each = zip(self._frames, self._pair, strict=True)
        return [frame.into(cloud).astype(self.precision.dtype) for frame, cloud in each]

    @functools.cached_property
    def _target_tree(self) -> Any:
        return spatial.KDTree(self._pair.target)

    @property
    def _dimensions(self) -> int:
        return len(self._frames[0].centre)

    def _draw(self, clouds: PyTree, keys: jax.Array, step: jax.Array, rows: jax.Array) -> PyTree:
        """A cloud that fits the batch is there whole, and padded. Of a larger one, a new sample."""
        size, batch = self.config.batch_size, {}
        positions = step.astype(jnp.uint32) * size + rows.astype(jnp.uint32)
        for name, cloud in zip(("input", "target"), clouds, strict=True):
            count = len(cloud)
            chosen = rows if count <= size else shuffling.example_indices(keys, positions, count)
            batch[f"{name}s"] = cloud.at[chosen].get(mode="clip")
            batch[f"{name}_weights"] = (rows < count).astype(cloud.dtype) * max(size / count, 1)
        return batch

    def _moved(self, weights: Weights, points: np.ndarray) -> np.ndarray:
        inputs = self._frames[0].into(points).astype(self.precision.dtype)
        return self._frames[1].out_of(
            self.map_examples(self.outputs, weights, inputs).astype(float)
        )

    def _score(self, moved: np.ndarray) -> dict[str, float]:
        """Of all points, in the target's units. On the host, a k-d tree is the quickest way."""
        if not np.isfinite(moved).all():
            return dict.fromkeys(("chamfer", "hausdorff"), np.nan) | {"count": len(moved)}
        there, _ = self._target_tree.query(moved, workers=-1)
        back, _ = spatial.KDTree(moved).query(self._pair.target, workers=-1)
        chamfer, farthest = np.mean(there**2) + np.mean(back**2), max(there.max(), back.max())
        return {"chamfer": float(chamfer), "hausdorff": float(farthest), "count": len(moved)}
