"""Weights that were trained elsewhere: a safetensors file, on disk or on the Hugging Face hub."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401 - it teaches NumPy bfloat16
import numpy as np

from haiku_models import findings, stores
from haiku_models.errors import UsageError

logger = findings.logger(__name__)

HUB_PREFIX = "hub:"
_REPOSITORY = re.compile(r"[\w.-]+/[\w.-]+(@[\w./-]+)?")
# The commits that this project's figures were measured with. NAME@main asks for the newest.
_PINNED = {
    "timm/resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "timm/resnet50.a1_in1k": "767268603ca0cb0bfe326fa87277f19c419566ef",
    "microsoft/resnet-50": "34c2154c194f829b11125337b98c8f5f9965ff19",
}
_PICKLES = (".pth", ".pt", ".bin", ".ckpt", ".pkl", ".tar")
_WEIGHTS, _CONFIG = "model.safetensors", "config.json"


class Checkpoint(NamedTuple):
    """A file's tensors and hash, the config.json beside it or {}, and whether it is the hub's."""

    tensors: dict[str, np.ndarray]
    digest: str
    config: dict[str, Any]
    from_hub: bool


def load(key: str, name: str) -> Checkpoint:
    """Reads a file, a folder that holds model.safetensors, or `[hub:]OWNER/NAME[@REVISION]`."""
    import huggingface_hub.errors
    import safetensors.numpy

    path, repository = stores.local(name), name.removeprefix(HUB_PREFIX)
    if path.suffix.lower() in _PICKLES:
        raise UsageError(
            f"{key}: {name} is a pickle, which could run code when it is read. Convert it where "
            "PyTorch is installed:\n  safetensors.torch.save_file(torch.load(FILE, "
            "weights_only=True), 'model.safetensors')"
        )
    looks_local = path.exists() or path.suffix.lower() == ".safetensors" or name.startswith(".")
    from_hub = not looks_local and bool(_REPOSITORY.fullmatch(repository))
    if from_hub:
        file = hub_file(key, repository, _WEIGHTS)
        commit = f"{repository.partition('@')[0]}@{file.parent.name}"
        logger.info("%s: the hub's %s.", key, commit)
        try:
            hub_file(key, commit, _CONFIG)
        except UsageError as error:
            if not isinstance(error.__cause__, huggingface_hub.errors.RemoteEntryNotFoundError):
                raise
    else:
        file = path / _WEIGHTS if path.is_dir() else path
    is_single_file = not from_hub and file == path
    config = stores.beside(name, _CONFIG) if is_single_file else file.with_name(_CONFIG)
    if not file.is_file():
        raise UsageError(
            f"{key}: there is no file {file}. Expected a .safetensors file, or a name on the "
            "Hugging Face hub such as timm/resnet18.a1_in1k."
        )
    try:
        tensors = safetensors.numpy.load_file(file)
        with file.open("rb") as opened:
            digest = hashlib.file_digest(opened, "sha256").hexdigest()
    except (safetensors.SafetensorError, OSError, TypeError, AttributeError) as error:
        raise UsageError(f"{key}: {file} is no whole safetensors file: {error}.") from error
    return Checkpoint(tensors, digest, read_config(config) if config.is_file() else {}, from_hub)


def hub_file(key: str, repository: str, name: str) -> Path:
    """Fetches a file of the hub into its client's cache, which also serves it offline."""
    import huggingface_hub

    name_on_hub, _, revision = repository.partition("@")
    try:
        revision = revision or _PINNED.get(name_on_hub, "main")
        return Path(huggingface_hub.hf_hub_download(name_on_hub, name, revision=revision))
    except Exception as error:  # The client's errors come from several HTTP libraries.
        cause = str(error).partition("\n")[0].partition(" (Request ID")[0]
        raise UsageError(
            f"{key}: {name} of {repository} could not be fetched from the model hub: {cause} "
            "Check the name and the network, or download the file and give its path."
        ) from error


def read_config(path: Path) -> dict[str, Any]:
    """Reads a model's config.json."""
    try:
        config = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(f"{path}: is no JSON file ({error}). Mend or remove it.") from error
    return config if isinstance(config, dict) else {}
