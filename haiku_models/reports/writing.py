"""`haiku-models report`: which page some paths call for, and where it goes."""

from collections.abc import Sequence
from pathlib import Path

from haiku_models.errors import UsageError
from haiku_models.reports import single
from haiku_models.reports.comparison import Comparison
from haiku_models.runs import files
from haiku_models.runs.folder import RunFolder


def report(paths: Sequence[str], output: str | None = None, metric: str | None = None) -> str:
    """Writes the report of one run, or a comparison of several. Returns what to print."""
    path = None if output is None else files.output_path("--output", output, ".html")
    first, comparison = RunFolder(paths[0]), Comparison(paths, metric)
    is_alone = len(paths) == 1
    path = path or (first.report if is_alone else Path("comparison.html"))
    try:
        if is_alone and first.config.exists():
            single.write(first, path)
        else:
            comparison.write(path, first.path.resolve().name if is_alone else "Comparison of runs")
    except OSError as error:
        raise UsageError(f"{path}: cannot be written: {error.strerror}. Give --output.") from error
    return f"{comparison.text()}\n\nReport: {path}"
