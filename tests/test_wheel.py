import shutil
import zipfile
from pathlib import Path

import pytest

from haiku_models.config import loading
from support import ROOT, python


@pytest.mark.slow
def test_the_wheel_is_one_typed_package_with_every_recipe_and_the_licence():
    for name in ("haiku_models", "configs", "experiments", "benchmarks"):
        shutil.copytree(ROOT / name, Path("source", name), ignore=lambda *_: ["__pycache__"])
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, "source")
    done = python(
        "-m", "pip", "wheel", "--no-deps", "--no-index", "--no-build-isolation", "./source"
    )
    assert done.returncode == 0, done.stdout + done.stderr
    (wheel,) = Path().glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    about = wheel.name.removesuffix("-py3-none-any.whl") + ".dist-info"
    assert {name.partition("/")[0] for name in names} == {"haiku_models", about}
    modules = {str(file.relative_to(ROOT)) for file in (ROOT / "haiku_models").rglob("*.py")}
    modules |= {f"haiku_models/experiments/{file.name}" for file in ROOT.glob("experiments/*.py")}
    modules |= {f"haiku_models/configs/{recipe}.py" for recipe in loading.recipes()}
    assert modules | {"haiku_models/py.typed", f"{about}/licenses/LICENSE"} <= names
