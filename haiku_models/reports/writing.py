"""`haiku-models report`: which page some paths call for, and where it goes."""

from collections.abc import Sequence
from pathlib import Path

from haiku_models.errors import UsageError
from haiku_models.reports import single
from haiku_models.reports.comparison import NO_SUITE, Comparison
from haiku_models.runs import files, outputs
from haiku_models.runs.folder import TRIAL_FILE, WINNER_FILE, RunFolder
from haiku_models.templates import markup


def write_study(comparison: Comparison, folder: Path, path: Path) -> None:
    """Writes the page of a folder of runs. A sweep's has the winner and the failed trials too."""
    failed = [
        (file.parent.name, error)
        for file in sorted(folder.glob(f"trial-*/{TRIAL_FILE}"))
        if (error := files.read_json(file)["error"]) and not RunFolder(file.parent).result.exists()
    ]
    repeat = (folder / WINNER_FILE).read_text("utf-8") if (folder / WINNER_FILE).exists() else ""
    comparison.write(
        path,
        folder.resolve().name,
        markup.section("To repeat the winner", repeat and markup.tag("pre", repeat)),
        markup.section("Failed trials", failed and markup.table([("trial", "error"), *failed])),
    )


def report(
    paths: Sequence[str],
    output: str | None = None,
    metric: str | None = None,
    reference: str | None = None,
) -> str:
    """Writes the report of one run, or a comparison of several. Returns what to print."""
    suffix = ".csv" if str(output).lower().endswith(".csv") else ".html"
    path = None if output is None else files.output_path("--output", output, suffix)
    if path and suffix == ".csv":
        outputs.check(path, inputs=[reference] if reference else [])
    first = RunFolder(paths[0])
    comparison = Comparison(paths, metric, reference)
    is_alone = len(paths) == 1
    path = path or (first.report if is_alone else Path("comparison.html"))
    try:
        if suffix == ".csv":
            if not comparison.suite:
                raise UsageError(f"--output={output}: for a table by task, {NO_SUITE}")
            comparison.suite.write_csv(path)
        elif is_alone and first.config.exists():
            single.write(first, path)
        elif is_alone:
            write_study(comparison, first.path, path)
        else:
            comparison.write(path, "Comparison of runs")
    except OSError as error:
        raise UsageError(f"{path}: cannot be written: {error.strerror}. Give --output.") from error
    return f"{comparison.text()}\n\nReport: {path}"
