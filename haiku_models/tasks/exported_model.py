"""A supervised model as `export` writes it: a JAX program, or an ONNX file with its trial.

Axes: B batch.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from haiku_models.tasks.encoder import Encoder
from haiku_models.tasks.heads.head import Head
from haiku_models.tasks.heads.regression import level_of
from haiku_models.tasks.scorer import Scorer
from haiku_models.training.selection import Checkpoints
from haiku_models.training.servable import GENERATED, Inputs, Port, Servable, Serving
from haiku_models.training.state import PyTree
from haiku_models.training.task import Exportable


@dataclasses.dataclass
class ExportedModel:
    """A task's parts, with the weights to export and the name of any `exposure` column."""

    scorer: Scorer
    encoder: Encoder
    head: Head
    best_checkpoints: Checkpoints
    exposure: str | None

    def exportable(self) -> Exportable | None:
        """As `Task.exportable`. Any exposure [B] is the program's second argument."""
        inputs = self.encoder.export_inputs()
        if inputs is None:
            return None

        def function(given: PyTree, exposures: jax.Array | None = None) -> dict[str, jax.Array]:
            batch = self.encoder.from_export(given)
            return self.head.exported(self.scorer.traced(self.best_checkpoints, batch, exposures))

        example, about = inputs
        about |= self.head.about(level_of(self.best_checkpoints))
        examples = [example]
        if self.exposure:
            examples.append(np.ones(1, self.encoder.precision.dtype))
            about["second_argument"] = f"each row's exposure, {self.exposure}"
        return Exportable(function, tuple(examples), about, self.encoder.export_shapes())

    def servable(self, serving: Serving) -> Servable:
        """As `Task.servable`."""
        inputs, trial_rows = served_inputs(self.encoder, serving)
        name = self.exposure
        ports = [
            port for port in inputs.ports if port.name != name
        ]  # An exposure may be a feature.
        trial = None
        if name:
            trial = np.linspace(0.1, 2, len(inputs.ports[0].trial))
            ports.append(Port(name, trial.astype(np.float32), "the exposure"))

        def function(given: Mapping[str, Any]) -> Mapping[str, jax.Array]:
            exposures = jnp.where(given[name] < 0, np.nan, given[name]) if name else None
            batch = inputs.joined(given)
            return self.head.served(self.scorer.traced(self.best_checkpoints, batch, exposures))

        if inputs.frame is None:
            predicted = self.scorer.predicted(self.best_checkpoints, inputs.encoded, exposure=trial)
            columns = self.head.columns(predicted)
        else:
            columns = serving.predict(inputs.frame.assign(**{name: trial} if name else {}))
        about = self.head.about(level_of(self.best_checkpoints))
        return Servable(function, ports, columns, trial_rows, self.head.labels(), about=about)


def served_inputs(encoder: Encoder, serving: Serving) -> tuple[Inputs, str]:
    """Also says what the trial's rows are: held-out examples, if the run's data is at hand."""
    encoder.check_servable()
    task = serving.with_data()
    parts = task.loaded.parts if task else {}
    part = parts.get("test") or parts.get("validation")
    held_out = part.sample(encoder.TRIAL_EXAMPLES) if part else None
    source = f"{len(held_out)} held out from training" if held_out else GENERATED
    return encoder.served_inputs(held_out), source
