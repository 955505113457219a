"""The task of moving one cloud onto another.

Axes: B rows of the batch, N points of a cloud, D coordinates.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import spatial

from haiku_models import findings
from haiku_models.data.points import reading
from haiku_models.data.points.pair import Frame, Pair, PairSpec
from haiku_models.errors import require
from haiku_models.nets import registry
from haiku_models.runs.predictions import Predictions
from haiku_models.tasks import answers
from haiku_models.training import shuffling
from haiku_models.training.batches import TrainingSet
from haiku_models.training.program import Sampler
from haiku_models.training.selection import Checkpoint, Checkpoints
from haiku_models.training.servable import TRIAL_ROWS, Port, Servable, Serving, require_float32
from haiku_models.training.state import PyTree, Weights
from haiku_models.training.task import Exportable, Task

logger = findings.logger(__name__)

_POINTS_SHOWN = 1200
_COARSE = 1e-4  # of a cloud's radius
_LEAST_POINTS_PER_DEVICE = 4096


class PointClouds(Task):
    """The two clouds that `config.data` names, each normalised by a `Frame`.

    A batch is a dict of "inputs" and "targets" [B, D], which are not paired, and of their weights
    "input_weights" and "target_weights" [B]. The weights have a mean of 1, and are 0 for padding.
    """

    REQUIRED_HOOKS = ("loss",)
    kind = "points"

    def check_config(self) -> None:
        registry.check_fits(self.config.model.name, "points", "regression")
        steps = self.config.accumulation_steps
        require(steps == 1, "accumulation_steps", "1, as each point meets all the others", steps)
        self.precision.require_full("distances between points")

    def check_model(self, weight_shapes: Callable[[], Weights]) -> None:
        shapes = weight_shapes()  # A model that cannot be built is refused too.
        super().check_model(lambda: shapes)

    def build_model(self) -> Any:
        return registry.build(data_info={"num_outputs": self._dimensions}, **self.config.model)

    # The training data.

    def load_training_set(self) -> TrainingSet:
        sizes = map(len, self._pair)
        logger.info(
            "Moving {:,} points onto {:,}, in {} dimensions.".format(*sizes, self._dimensions)
        )
        return TrainingSet(sampler=Sampler(max(map(len, self._pair)), self._framed, self._draw))

    def least_rows_per_device(self) -> int:
        return _LEAST_POINTS_PER_DEVICE

    def example_inputs(self) -> np.ndarray:
        return np.zeros((2, self._dimensions), self.precision.dtype)

    def fingerprints(self) -> dict[str, str]:
        return self._pair.fingerprints()

    def preprocessing(self) -> Any:
        source, target = self._frames
        frames = {"source": source._asdict(), "target": target._asdict()}
        return {"kind": self.kind, "columns": self._loaded[1], **frames}

    # Judging and using weights.

    def validate(self, weights: Weights) -> Mapping[str, float]:
        return self._score(self._moved(weights, self._pair.source))

    def test(self, best: Checkpoint) -> Mapping[str, float]:
        """Nothing is held out, so only `evaluate` has a test: on the config's clouds."""
        return self.validate(best.weights) if self.runner.mode == "evaluate" else {}

    def test_on(self, best_checkpoints: Checkpoints, path: str) -> Sequence[Mapping[str, float]]:
        """Moves another sample of the source, and compares it with the run's target."""
        self.require_stored()
        rows, _ = reading.read("", path, self.stored["columns"])
        points = np.delete(rows.values, list(rows.unreadable), axis=0)
        return [self._score(self._moved(best.weights, points)) for best in best_checkpoints]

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

    def predict(self, best_checkpoints: Checkpoints, path: str, keep: Sequence[str]) -> Predictions:
        """Seeds may send a point to different places, so only the best seed predicts."""
        self.require_stored()
        rows, _ = reading.read("", path, self.stored["columns"], keep_rows=True)
        rows = rows._replace(kept=rows.table.columns_named("--keep", keep))
        moved = self._moved(self.best_weights(best_checkpoints), rows.values)
        named = zip(reading.AXES, moved.T, strict=False)
        return answers.of_numbers(
            rows, {f"prediction_{axis}": values.tolist() for axis, values in named}
        )

    def exportable(self, best_checkpoints: Checkpoints) -> Exportable:
        self.require_stored()
        source, target = self._frames
        weights = self.best_weights(best_checkpoints)
        farthest = max(np.abs(frame.centre).max() / frame.radius for frame in self._frames)
        if farthest * np.finfo(self.precision.dtype).eps > _COARSE:
            logger.warning(
                "These clouds lie so far from the origin that float32 blurs them, which `predict` "
                "avoids and an exported program cannot. Train with --config.precision=float64."
            )
        return Exportable(
            lambda x: {"prediction": target.out_of(self.runner.outputs(weights, source.into(x)))},
            (self.example_inputs(),),
            {"points": "in the source file's units"},
        )

    def servable(self, best_checkpoints: Checkpoints, serving: Serving) -> Servable:
        source, _ = self._frames
        for frame in self._frames:
            require_float32("a cloud", np.abs(frame.centre).max(), frame.radius)
        move = self.exportable(best_checkpoints).function
        noise = np.random.default_rng(0).normal(0, 0.5, (TRIAL_ROWS, self._dimensions))
        points = np.asarray(source.out_of(noise), np.float32)

        def function(given: Mapping[str, Any]) -> dict[str, jax.Array]:
            moved = move(given["points"])["prediction"]
            named = zip(reading.AXES, moved.T, strict=False)
            return {"prediction": moved} | {f"prediction_{axis}": x for axis, x in named}

        moved = self._moved(self.best_weights(best_checkpoints), points)
        port = Port("points", points, "in the source file's units")
        return Servable(function, [port], {"prediction": moved})

    def illustrations(self, best_checkpoints: Checkpoints) -> Mapping[str, Any]:
        rng = np.random.default_rng(0)
        source, target = (rng.permutation(cloud)[:_POINTS_SHOWN] for cloud in self._pair)
        moved = self._moved(self.best_weights(best_checkpoints), source)
        clouds = {"source": source, "moved": moved, "target": target}
        return {"clouds": {name: cloud.tolist() for name, cloud in clouds.items()}}

    @functools.cached_property
    def _loaded(self) -> tuple[Pair, list[str]]:
        return Pair.load(PairSpec(**self.config.data))

    @property
    def _pair(self) -> Pair:
        return self._loaded[0]

    @functools.cached_property
    def _frames(self) -> tuple[Frame, Frame]:
        stored = self.stored
        if stored:
            return Frame(**stored["source"]), Frame(**stored["target"])
        return Frame.of(self._pair.source), Frame.of(self._pair.target)

    @functools.cached_property
    def _framed(self) -> list[np.ndarray]:
        pairs = zip(self._frames, self._pair, strict=True)
        return [frame.into(cloud).astype(self.precision.dtype) for frame, cloud in pairs]

    @functools.cached_property
    def _target_tree(self) -> Any:
        return spatial.KDTree(self._pair.target)

    @property
    def _dimensions(self) -> int:
        return len(self._frames[0].centre)

    def _draw(self, clouds: PyTree, keys: jax.Array, step: jax.Array, rows: jax.Array) -> PyTree:
        """Pads a cloud that fits the batch, and draws a new sample from a larger cloud."""
        size = self.config.batch_size
        batch = {}
        positions = step.astype(jnp.uint32) * size + rows.astype(jnp.uint32)
        for name, cloud in zip(("input", "target"), clouds, strict=True):
            count = len(cloud)
            chosen = rows if count <= size else shuffling.example_indices(keys, positions, count)
            batch[f"{name}s"] = cloud.at[chosen].get(mode="clip")
            batch[f"{name}_weights"] = (rows < count).astype(cloud.dtype) * max(size / count, 1)
        return batch

    def _moved(self, weights: Weights, points: np.ndarray) -> np.ndarray:
        source, target = self._frames
        inputs = source.into(points).astype(self.precision.dtype)
        outputs = self.runner.mapper.map(self.runner.outputs, weights, inputs)
        return target.out_of(outputs.astype(float))

    def _score(self, moved: np.ndarray) -> dict[str, float]:
        """Distances over all points, in the target's units. On the host, a k-d tree is fastest."""
        if not np.isfinite(moved).all():
            return dict.fromkeys(("chamfer", "hausdorff"), np.nan) | {"count": len(moved)}
        to_target, _ = self._target_tree.query(moved, workers=-1)
        to_moved, _ = spatial.KDTree(moved).query(self._pair.target, workers=-1)
        chamfer = np.mean(to_target**2) + np.mean(to_moved**2)
        farthest = max(to_target.max(), to_moved.max())
        return {"chamfer": float(chamfer), "hausdorff": float(farthest), "count": len(moved)}
