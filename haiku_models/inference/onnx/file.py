"""`haiku-models export --output=FILE.onnx`: converting, proving, and only then writing."""

import json
import logging
from pathlib import Path

import jax
import onnx

import haiku_models
from haiku_models.errors import HaikuModelsError, UsageError, counted, listing
from haiku_models.inference.onnx import conversion, proof
from haiku_models.runs import files
from haiku_models.training.precision import Precision
from haiku_models.training.servable import Servable

logger = logging.getLogger(__name__)

ABOUT = "haiku_models"
"""The key of the file's metadata, whose value is JSON."""


def write(model: Servable, precision: Precision, path: Path) -> None:
    """Leaves any earlier file as it is, unless the new file agrees with `predict`.

    The `precision` is that of `predict`, and says how closely the two can agree.
    """
    about = {"inputs": {port.name: port.meaning for port in model.ports}, **model.about}
    about |= {"labels": model.labels, "version": haiku_models.__version__}
    try:
        with Precision("float32").scope():
            graph = conversion.converted(model)
            onnx.helper.set_model_props(graph, {ABOUT: json.dumps(files.plain(about))})
            content = graph.SerializeToString()
            count = proof.prove(content, model, precision.coarsest(jax.default_backend()))
    except HaikuModelsError:
        raise
    except Exception as error:  # The converter and the runtime have many kinds.
        cause = str(error).strip().partition("\n")[0][:400]
        raise UsageError(
            f"export: ONNX cannot express this model ({type(error).__name__}: {cause}). Replace "
            "that operation, or export to a folder, which needs only JAX."
        ) from error
    try:
        with files.replacing_bytes(path) as file:
            file.write(content)
    except OSError as error:
        raise UsageError(f"--output: cannot write {path}: {error.strerror}.") from error
    logger.info(
        "It takes %s, gives %s, and agrees with `predict` on %s, %s.",
        listing([each.name for each in graph.graph.input], 12),
        listing([each.name for each in graph.graph.output], 12),
        counted(count, "row"),
        model.trial_rows,
    )
