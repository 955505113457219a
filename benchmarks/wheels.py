"""Gathers, in wheels/, what ./run.sh needs to set itself up on a Linux machine with no network.

    ./run.sh wheels [--python=3.12] [--everything=cuda12]

By default it assumes that the machine's python3 has JAX, optax, Orbax, PyTorch and the usual
scientific packages, and gathers about 46 MB. --everything adds those and CUDA: several GB.
"""

import argparse
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
LACKING = """
    dm-haiku jmp jaxline==0.0.8 ml-collections dm-tree tensorboardX google-crc32c
    array-record liac-arff openpyxl et-xmlfile gymnax gymnasium farama-notifications
    tensorflow-datasets tensorflow-metadata googleapis-common-protos immutabledict promise
    simple-parsing docstring-parser termcolor toml
    gemmi pymatgen-core monty orjson palettable ruamel.yaml spglib uncertainties
    brax jaxopt trimesh glfw pyopengl mujoco==3.3.7 mujoco-mjx==3.3.7
"""  # Later releases of MuJoCo are four times as large.
_GLIBC = range(17, 36)  # pip takes a wheel only for a version that it is told of.


def pip(*words: str) -> None:
    """Runs pip, and exits if pip fails."""
    if subprocess.call([sys.executable, "-m", "pip", "--disable-pip-version-check", "-q", *words]):
        sys.exit("wheels: pip failed, and wheels/ is as it was.")


def main() -> None:
    """Replaces wheels/."""
    parser = argparse.ArgumentParser("./run.sh wheels", description=__doc__)
    parser.add_argument("--python", default="3.12", help="that machine's version")
    parser.add_argument("--everything", metavar="EXTRA", help="cuda12, cuda13 or tpu")
    arguments = parser.parse_args()
    platforms = ["manylinux2014", "manylinux2010", *(f"manylinux_2_{n}" for n in _GLIBC)]
    target = [f"--python-version={arguments.python}", "--only-binary=:all:"]
    target += [f"--platform={name}_x86_64" for name in platforms]
    wanted = ["--no-deps", *LACKING.split()]
    if arguments.everything:
        wanted = ["setuptools", f"{ROOT}[crystals,rl,{arguments.everything}]"]
    with tempfile.TemporaryDirectory() as built, tempfile.TemporaryDirectory() as gathered:
        # These are pure Python, but published only as source.
        pip("wheel", "--no-deps", f"--wheel-dir={built}", "jaxline==0.0.8", "liac-arff", "promise")
        pip("download", f"--find-links={built}", f"--dest={gathered}", *target, *wanted)
        folder = ROOT / "wheels"
        folder.mkdir(exist_ok=True)
        for old in folder.glob("*.whl"):
            old.unlink()
        for wheel in Path(gathered).glob("*.whl"):
            shutil.move(wheel, folder)
    (folder / "gathered-on").write_text(platform.node())
    sizes = [wheel.stat().st_size for wheel in folder.glob("*.whl")]
    print(
        f"{folder} has {len(sizes)} wheels, {sum(sizes) / 1e6:,.0f} MB. Copy it with the checkout."
    )


if __name__ == "__main__":
    main()
