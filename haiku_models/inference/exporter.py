"""A run's model as files that need neither this package nor Haiku."""

import importlib.metadata
import logging
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from haiku_models import stores
from haiku_models.errors import UsageError, listing
from haiku_models.runs import files, outputs, trees
from haiku_models.training.experiment import Experiment
from haiku_models.training.selection import Checkpoints
from haiku_models.training.task import Exportable, by_row

logger = logging.getLogger(__name__)

PROGRAM = "model.jax"
WEIGHTS = "weights.safetensors"
PREPROCESSING = "preprocessing.json"
ABOUT = "export.json"
_FILES = (PROGRAM, WEIGHTS, PREPROCESSING, ABOUT)
_PLATFORMS = ("cpu", "cuda", "tpu")
MAX_PROGRAM_BYTES = 2**31 - 2**26  # FlatBuffers holds 2 GiB, and the program holds the weights.


def export(experiment: Experiment, best_checkpoints: Checkpoints, output: str) -> list[Path]:
    """Writes the files into a folder that is new, empty or an earlier export, and returns them."""
    folder = _output_folder(output)
    tensors = _tensors(best_checkpoints)
    program = None
    about: dict[str, Any] = {"steps": [best.step for best in best_checkpoints]}
    about["versions"] = {name: importlib.metadata.version(name) for name in ("haiku-models", "jax")}
    about["needs_jax_enable_x64"] = experiment.precision.name == "float64"
    with experiment.precision.scope():
        model = experiment.task.exportable(best_checkpoints)
        exported = _exported(model, sum(tensor.nbytes for tensor in tensors.values()))
        if model and exported:
            program = bytes(exported.serialize())
            inputs, _ = jax.tree.unflatten(exported.in_tree, map(str, exported.in_avals))
            results = jax.tree.unflatten(exported.out_tree, map(str, exported.out_avals))
            about |= {"inputs": list(inputs), "outputs": results, **model.about}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        files.write_json(folder / ABOUT, about)  # First: it marks the folder as an export.
        files.write_json(folder / PREPROCESSING, experiment.stored_preprocessing or {})
        (folder / PROGRAM).unlink(missing_ok=True)
        for name, content in {WEIGHTS: safetensors.numpy.save(tensors), PROGRAM: program}.items():
            if content is not None:
                with files.replacing_bytes(folder / name) as file:
                    file.write(content)
    except OSError as error:
        raise UsageError(f"--output: cannot write to {folder}: {error.strerror}.") from error
    return [folder / name for name in _FILES if (folder / name).exists()]


def _output_folder(output: str) -> Path:
    stores.require_local("--output", output)
    folder = Path(output).expanduser()
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"--output: expected a folder, but {folder} is a file.")
    outputs.check(folder / PREPROCESSING)
    clashing = [name for name in _FILES if (folder / name).exists()]
    if clashing and ABOUT not in clashing:
        raise UsageError(f"--output: {folder} has {listing(clashing)}, which would be lost.")
    return folder


def _tensors(best_checkpoints: Checkpoints) -> dict[str, np.ndarray]:
    """Returns arrays named "params/MODULE/NAME" or "state/…", after "seed_K/" for several seeds."""
    tensors = {}
    for index, best in enumerate(best_checkpoints):
        prefix = f"seed_{index}/" if len(best_checkpoints) > 1 else ""
        for path, leaf in trees.items(trees.to_nested(best.weights)):
            tensors[prefix + "/".join(path)] = np.array(leaf, order="C")
    return tensors


def _exported(model: Exportable | None, weight_bytes: int) -> Any:
    """Returns the program, or logs why there is none."""
    if model is None:
        why = "This model's inputs have no fixed shape"
    elif weight_bytes > MAX_PROGRAM_BYTES:
        why = "These weights are over 2 GB"
    else:
        try:
            return _traced(model)
        except (TypeError, jax.errors.InconclusiveDimensionOperation) as error:
            if model.shapes is None:
                raise
            why = f"This model needs to know its inputs' sizes ({str(error).splitlines()[0]})"
    logger.warning("%s, so no %s is made.", why, PROGRAM)
    return None


def _traced(model: Exportable) -> Any:
    shapes = jax.export.symbolic_args_specs(
        jax.tree.map(jnp.asarray, model.inputs), model.shapes or "batch, ..."
    )
    return jax.export.export(jax.jit(by_row(model.function)), platforms=_PLATFORMS)(*shapes)
