"""Weights that were trained elsewhere: a safetensors file, on disk or on the Hugging Face hub."""

import contextlib
import hashlib
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401 - it teaches NumPy bfloat16
import numpy as np

from haiku_models import findings, stores
from haiku_models.errors import UsageError
from haiku_models.stores import retries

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


class _AbsentError(UsageError):
    """The hub has answered that it has no such file."""


class Checkpoint(NamedTuple):
    """A file's tensors and hash, the config.json beside it or {}, and whether it is the hub's."""

    tensors: dict[str, np.ndarray]
    digest: str
    config: dict[str, Any]
    from_hub: bool


def load(key: str, name: str) -> Checkpoint:
    """Reads a file, a folder that holds model.safetensors, or `[hub:]OWNER/NAME[@REVISION]`."""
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
        with contextlib.suppress(_AbsentError):
            hub_file(key, commit, _CONFIG)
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
    import huggingface_hub as hub

    name_on_hub, _, revision = repository.partition("@")
    revision = revision or _PINNED.get(name_on_hub, "main")

    def fetch() -> str:
        if not isinstance(hub.try_to_load_from_cache(name_on_hub, name, revision=revision), str):
            # A download would wait six minutes for a silent hub, and hide a busy hub's status.
            url = hub.hf_hub_url(name_on_hub, name, revision=revision)
            hub.get_hf_file_metadata(url, timeout=hub.constants.HF_HUB_ETAG_TIMEOUT)
        return hub.hf_hub_download(name_on_hub, name, revision=revision)

    try:
        return Path(retries.Requester(f"hub:{repository}")("fetched", fetch))
    except (retries.StoreError, FileNotFoundError) as error:
        is_absent = isinstance(error, FileNotFoundError)
        cause = error.cause if isinstance(error, retries.StoreError) else error
        raise (_AbsentError if is_absent else UsageError)(
            f"{key}: {name} of {repository} could not be fetched from the model hub ({cause}). "
            "Check the name and the network, or download the file and give its path."
        ) from None


def read_config(path: Path) -> dict[str, Any]:
    """Reads a model's config.json."""
    try:
        config = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(f"{path}: is no JSON file ({error}). Mend or remove it.") from error
    return config if isinstance(config, dict) else {}
