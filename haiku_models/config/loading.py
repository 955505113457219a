"""Loading the Python that a command names: recipes, and experiment classes."""

import ast
import hashlib
import importlib
import inspect
import pkgutil
import sys
import traceback
from pathlib import Path
from types import ModuleType

from ml_collections import ConfigDict

from haiku_models.compat import legacy
from haiku_models.config import sources
from haiku_models.errors import UsageError, suggestion

_SOURCE = "__source__"  # the attribute in which a loaded module keeps its file's bytes


def recipes() -> dict[str, str]:
    """Returns the first line of each bundled recipe's docstring, by the recipe's name."""
    folder = sources.folder_of(sources.RECIPES)
    # The recipes are only parsed, since importing them would import JAX.
    modules = {name: ast.parse((folder / f"{name}.py").read_bytes()) for name in recipe_names()}
    return {name: (ast.get_docstring(m) or "").partition("\n")[0] for name, m in modules.items()}


def load_recipe(recipe: str) -> tuple[str, ConfigDict]:
    """Returns the name and the config of `NAME` or `FILE.py`, each with an optional `:argument`."""
    path, colon, argument = recipe.partition(":")
    if path.endswith(".py"):
        module = _load_file("--config", Path(path))
    elif path in recipe_names():
        module = importlib.import_module(f"{sources.RECIPES}.{path}")
    else:
        raise UsageError(
            f"--config: there is no recipe {path!r}. {suggestion(path, recipe_names())} "
            "For a file of your own, give its path, ending in .py."
        )
    arguments = [argument] if colon else []
    if not hasattr(module, "get_config"):
        raise UsageError(f"{path}: expected a function get_config() that returns the config.")
    try:
        inspect.signature(module.get_config).bind(*arguments)
    except TypeError as error:
        how = f"takes no argument, got {argument!r}" if colon else f"needs one: {path}:ARGUMENT"
        raise UsageError(f"--config: get_config() of {path} {how}.") from error
    try:
        config = module.get_config(*arguments)
    except Exception as error:
        raise error_in_file(Path(str(module.__file__)), error) from error
    if not isinstance(config, ConfigDict):
        raise UsageError(
            f"{path}: expected get_config() to return a ConfigDict, got {type(config).__name__}."
        )
    file, _, name = (config.get("experiment") or "").rpartition(":")
    beside_recipe = Path(path).parent / file
    if file.endswith(".py") and beside_recipe.is_file():
        config.experiment = f"{beside_recipe}:{name}"
    return Path(path).stem, config


def load_class(reference: str) -> type:
    """Returns the class that `FILE.py:CLASS` or `MODULE:CLASS` names."""
    where, _, name = reference.rpartition(":")
    module = load_module("experiment", reference, "CLASS")
    classes = {key: value for key, value in vars(module).items() if isinstance(value, type)}
    if name not in classes:
        raise UsageError(f"experiment: {where} has no class {name!r}. {suggestion(name, classes)}")
    return classes[name]


def load_module(key: str, reference: str, kind: str) -> ModuleType:
    """Returns the module of `FILE.py:NAME` or `MODULE:NAME`. Messages call NAME a `kind`."""
    where = reference.rpartition(":")[0]
    if where.endswith(".py"):
        return _load_file(key, Path(where))
    try:
        return importlib.import_module(where)
    except UsageError:  # The module needs an extra.
        raise
    except (ImportError, TypeError, ValueError) as error:
        raise UsageError(
            legacy.advice(error)
            or f"{key}: expected FILE.py:{kind} or MODULE:{kind}, got {reference!r} ({error})."
        ) from error


def reference_to(cls: type) -> str:
    """Returns what `load_class` needs to find `cls` again, from any working folder."""
    module = sys.modules[cls.__module__]
    file = sources.file_of(module)
    if file and file.parent == sources.folder_of(sources.EXPERIMENTS):  # It may be run as a script.
        return f"{sources.EXPERIMENTS}.{file.stem}:{cls.__name__}"
    in_package = module.__spec__ is not None and "." in module.__spec__.name
    if file and sources.is_users(file) and not in_package:
        return f"{file}:{cls.__name__}"
    return f"{module.__spec__.name if module.__spec__ else module.__name__}:{cls.__name__}"


def recipe_names() -> list[str]:
    """Returns the names of the bundled recipes."""
    folder = sources.folder_of(sources.RECIPES)
    return sorted(module.name for module in pkgutil.iter_modules([str(folder)]))


def _load_file(key: str, path: Path) -> ModuleType:
    file = path.expanduser().resolve()
    if not file.is_file():
        raise UsageError(f"{key}: there is no file {file}.")
    source = file.read_bytes()
    # A file that ran twice, as when a config imports its experiment, would define each enum twice.
    for module in list(sys.modules.values()):
        names = vars(module) if type(module) is ModuleType else {}
        has_same_name = str(names.get("__file__")).endswith(file.name)
        is_unedited = names.get(_SOURCE, source) == source
        if has_same_name and is_unedited and sources.file_of(module) == file:
            return module
    try:
        if sources.is_users(file) and (dotted := prepare_imports(file)):
            return importlib.import_module(dotted)
        # The stem alone could clash: a recipe, its experiment and a library may all share it.
        name = f"{file.stem}_{hashlib.sha256(bytes(file)).hexdigest()[:8]}"
        module = sys.modules[name] = ModuleType(name)
        vars(module).update({"__file__": str(file), _SOURCE: None})
        # Compiled afresh: cached bytecode can miss an edit, which the run's identity would not.
        exec(compile(source, file, "exec"), vars(module))
    except Exception as error:
        raise error_in_file(file, error) from error
    vars(module)[_SOURCE] = source
    return module


def error_in_file(file: Path, error: Exception) -> UsageError:
    """Describes an exception that a user's file raised, with its line."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == str(file)]
    line = frames[-1].lineno if frames else getattr(error, "lineno", "?")
    message = f"{file}, line {line}: {type(error).__name__}: {error}"
    return UsageError("\n".join(filter(None, [message, legacy.advice(error)])))


def prepare_imports(file: Path) -> str | None:
    """Lets a user's file import what it could as a script, or as a module of its package.

    Returns the file's dotted name, if it has relative imports and so must be imported by that name.
    """
    try:
        statements = list(ast.walk(ast.parse(file.read_bytes())))
    except (SyntaxError, ValueError):  # Running the file will report the error.
        return None
    names = {alias.name for s in statements if isinstance(s, ast.Import) for alias in s.names}
    origins = [s for s in statements if isinstance(s, ast.ImportFrom)]
    tops = {
        name.partition(".")[0] for name in names | {s.module or "" for s in origins if not s.level}
    }
    depth = max((s.level for s in origins), default=0)

    def has(folder: Path, name: str) -> bool:
        is_package = (folder / name / "__init__.py").is_file()
        return bool(name) and (is_package or (folder / f"{name}.py").is_file())

    # As for a script, a module beside the file comes before an installed package.
    _add_to_path(file.parent, first=any(has(file.parent, name) for name in tops - {file.stem}))
    for folder in file.parents:  # Research code often has no __init__.py.
        if folder.name in tops and folder.name not in sys.modules:
            _add_to_path(folder.parent)
    _add_to_path(Path.cwd())
    root = file.parents[min(depth, len(file.parents) - 1)]
    while (root / "__init__.py").is_file() and root != root.parent:
        root = root.parent
    _add_to_path(root)
    parts = file.relative_to(root).with_suffix("").parts
    return ".".join(parts) if depth else None


def _add_to_path(folder: Path, *, first: bool = False) -> None:
    if first or str(folder) not in sys.path:
        sys.path.insert(0 if first else len(sys.path), str(folder))
