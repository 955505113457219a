"""Finding installed packages that do not fit together, from their metadata alone."""

import collections
import os
import re
from collections.abc import Iterable, Iterator
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from haiku_models.errors import listing

Installed = dict[str, metadata.Distribution]

_SHOWN = re.compile(
    r"haiku-models|jax(lib|line|-(cuda|rocm).*)?|dm-haiku|optax|orbax-checkpoint|numpy|libtpu"
    r"|torch|tensorflow|nvidia-(cudnn|cublas|nccl|cuda-runtime)(-cu\d+)?"
)
_PLUGIN = re.compile(r"jax-(cuda\d+)-(plugin|pjrt)")
_APART = "JAX and PyTorch are safest in separate environments."


class Finding(NamedTuple):
    """What is wrong, and what to do. A finding that is not `serious` is a warning."""

    text: str
    advice: str
    serious: bool = True


def installed(distributions: Iterable[metadata.Distribution] | None = None) -> Installed:
    """Returns packages by name. Of two with one name, the first on the path counts."""
    found: Installed = {}
    for distribution in metadata.distributions() if distributions is None else distributions:
        if name := distribution.metadata.get("Name"):  # type: ignore[attr-defined]
            found.setdefault(canonicalize_name(name), distribution)
    return found


def versions(packages: Installed) -> dict[str, str]:
    """The versions that a bug report needs."""
    return {name: packages[name].version for name in sorted(packages) if _SHOWN.fullmatch(name)}


def plugins(packages: Installed) -> list[str]:
    """The kinds of CUDA plug-in that are installed, such as "cuda12"."""
    return sorted({match[1] for name in packages if (match := _PLUGIN.fullmatch(name))})


def examine(packages: Installed) -> Iterator[Finding]:
    """Yields everything that is wrong among `packages`."""
    yield from _unmet_requirements(packages)
    yield from _mismatched_plugins(packages)
    if plugins(packages):
        yield from _unfit_nvidia_versions(packages)
        yield from _overwritten_libraries(packages)
        yield from _shadowing_libraries(packages)


def _unmet_requirements(packages: Installed) -> Iterator[Finding]:
    for name in sorted(packages.keys() & {"jax", "haiku-models"}):
        for need in _requirements(packages[name]):
            found = packages.get(canonicalize_name(need.name))
            if found is None or not _fits(need, found):
                have = f"{found.version} is installed" if found else "it is not installed"
                to_install = f"jax=={packages[name].version}" if name == "jax" else need
                yield Finding(
                    f"{name} {packages[name].version} needs {need}, but {have}.",
                    f"Run: pip install '{to_install}'",
                )


def _mismatched_plugins(packages: Installed) -> Iterator[Finding]:
    kinds = plugins(packages)
    if len(kinds) > 1:
        yield Finding(
            f"JAX has plug-ins for {' and '.join(kinds)}, and can use only one.",
            f"Run: pip uninstall jax-{kinds[0]}-plugin jax-{kinds[0]}-pjrt",
        )
    if "jaxlib" not in packages:
        return
    version = packages["jaxlib"].version
    for kind in kinds:
        parts = {name: packages.get(name) for name in (f"jax-{kind}-plugin", f"jax-{kind}-pjrt")}
        if wrong := [
            f"{name} is {found.version if found else 'not installed'}"
            for name, found in parts.items()
            if found is None or found.version != version
        ]:
            yield Finding(
                f"jaxlib is {version}, but {' and '.join(wrong)}. They must be the same.",
                f"Run: {_reinstall(packages, kind)}",
            )


def _unfit_nvidia_versions(packages: Installed) -> Iterator[Finding]:
    for kind, need in _plugin_requirements(packages):
        name = canonicalize_name(need.name)
        # A library that pip lacks may come from the machine's CUDA installation.
        if name.startswith("nvidia-") and name in packages and not _fits(need, packages[name]):
            pinning = _pinning(packages, name)
            yield Finding(
                f"JAX needs {name}{need.specifier}, but {packages[name].version} is installed"
                + (f", which {pinning} pins." if pinning else "."),
                f"Run: {_reinstall(packages, kind)}" + (f". {_APART}" if pinning else ""),
            )


def _overwritten_libraries(packages: Installed) -> Iterator[Finding]:
    """NVIDIA's packages for CUDA 12 and 13 install files of the same names, and pip lets them."""
    sizes: dict[Path, dict[str, int | None]] = collections.defaultdict(dict)
    for name, file, size in _nvidia_libraries(packages):
        sizes[file][name] = size
    needed = {canonicalize_name(need.name) for _, need in _plugin_requirements(packages)}
    for name in sorted(needed):
        for file, claims in sizes.items():
            actual = file.stat().st_size if file.exists() else None
            if claims.get(name) in (None, actual):
                continue
            other = next((owner for owner, size in claims.items() if size == actual), None)
            fate = "is missing" if actual is None else f"has been replaced by {other or 'another'}"
            pinning = _pinning(packages, other) if other else ""
            yield Finding(
                f"{file.name} of {name}, which JAX needs, {fate}"
                + (f", which {pinning} brought." if pinning else "."),
                f"Run: pip install --force-reinstall --no-deps '{name}=={packages[name].version}'"
                + (f". {_APART}" if pinning else ""),
            )
            break


def _shadowing_libraries(packages: Installed) -> Iterator[Finding]:
    """A process uses the first cuDNN that it loads, whoever loads it."""
    if "torch" in packages and any("libcudnn" in f.name for f, _ in _libraries(packages["torch"])):
        yield Finding(
            f"torch {packages['torch'].version} carries its own cuDNN, which JAX gets if torch is "
            "imported first.",
            f"Import jax and call jax.devices() before importing torch. {_APART}",
            serious=False,
        )
    of_pip = {file.parent.resolve() for _, file, _ in _nvidia_libraries(packages)}
    if not of_pip:
        return
    folders = filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep))
    for folder in map(Path, folders):
        names = [f.name for stem in ("cudnn", "cublas") for f in folder.glob(f"lib{stem}.so*")]
        if names and folder.resolve() not in of_pip:
            yield Finding(
                f"LD_LIBRARY_PATH puts {listing(sorted(names), 2)} in {folder} before the NVIDIA "
                "libraries that pip installed.",
                "Take that folder out of LD_LIBRARY_PATH.",
                serious=False,
            )


def _requirements(package: metadata.Distribution, extra: str = "") -> Iterator[Requirement]:
    for text in package.requires or ():
        try:
            need = Requirement(text)
        except InvalidRequirement:  # Some old packages have invalid requirements.
            continue
        if need.marker is None or need.marker.evaluate({"extra": extra}):
            need.marker = None
            yield need


def _plugin_requirements(packages: Installed) -> Iterator[tuple[str, Requirement]]:
    for kind in plugins(packages):
        if plugin := packages.get(f"jax-{kind}-plugin"):
            yield from ((kind, need) for need in _requirements(plugin, "with-cuda"))


def _fits(need: Requirement, package: metadata.Distribution) -> bool:
    return need.specifier.contains(package.version, prereleases=True)


def _pinning(packages: Installed, library: str) -> str:
    """Names the packages other than JAX's and NVIDIA's that ask for a library."""
    return " and ".join(
        f"{name} {package.version}"
        for name, package in packages.items()
        if not name.startswith(("jax", "nvidia-"))
        and any(canonicalize_name(need.name) == library for need in _requirements(package))
    )


def _libraries(package: metadata.Distribution) -> Iterator[tuple[Path, int | None]]:
    """The shared libraries that a package installed, with their sizes at the time."""
    # `Distribution.files` would leave out the files that are missing now.
    for line in (package.read_text("RECORD") or "").splitlines():
        name, _, size = [*line.rsplit(",", 2), "", ""][:3]
        if re.search(r"\.so(\.\d+)*$", name):
            yield Path(str(package.locate_file(name))), int(size) if size.isdecimal() else None


def _nvidia_libraries(packages: Installed) -> Iterator[tuple[str, Path, int | None]]:
    for name, package in packages.items():
        if name.startswith("nvidia-"):
            yield from ((name, file, size) for file, size in _libraries(package))


def _reinstall(packages: Installed, kind: str) -> str:
    version = f"=={packages['jax'].version}" if "jax" in packages else ""
    return f"pip install --upgrade 'jax[{kind}]{version}'"
