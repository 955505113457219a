"""Which way each metric is better, told from its name or by `--metric`."""

import re
from collections.abc import Iterable

from haiku_models.errors import UsageError, suggestion

_HIGHER = """
    accuracy acc roc_auc auc auroc auprc average_precision ap map precision recall f1 mcc kappa
    r2 r_squared explained_variance pearson spearman correlation log_likelihood elbo
    return reward success iou miou dice psnr ssim bleu rouge ndcg
"""
_LOWER = """
    loss error err rmse rmsle mse mae mape smape nll negative_log_likelihood cross_entropy crps
    brier deviance pinball ece kl perplexity ppl bits bpc regret cost chamfer distance wer cer fid
    mase rmsse
"""
KNOWN = dict.fromkeys(_HIGHER.split(), True) | dict.fromkeys(_LOWER.split(), False)


def is_higher_better(metric: str) -> bool | None:
    """Returns None for a name that does not say, such as "score".

    A known word may stand anywhere in it, as in "top5_accuracy". The first counts, since a target's
    name may follow ("rmse_return"), but "dice_loss" is a loss and "neg_mse" is turned round.
    """
    name = re.sub(r"[^a-z0-9]+", "_", metric.rpartition("/")[2].lower())
    matches = {word: re.search(rf"(?<![^_]){word}(e?s|[0-9]+)?(?![^_])", name) for word in KNOWN}
    found = {word: match for word, match in matches.items() if match}
    if not found:
        return None
    first = min(found, key=lambda word: found[word].start())
    if name[found[first].end() :] in ("_loss", "_error"):
        return False
    is_negated = re.search(r"(^|_)(neg|negative|minus)_$", name[: found[first].start()]) is not None
    return KNOWN[first] != is_negated


def short_name(flag: str) -> str:
    """The metric that a `--metric` names, without its section and its direction."""
    return flag.removeprefix("validation/").removeprefix("test/").partition(":")[0]


def check_metric(flag: str, names: Iterable[str]) -> None:
    """Refuses a `--metric` that is not among the validation metrics in the full `names`."""
    known = sorted(name.partition("/")[2] for name in names if name.startswith("validation/"))
    if (short := short_name(flag)) not in known:
        raise UsageError(f"--metric: validation has no {short!r}. {suggestion(short, known)}")


def chosen_metric(flag: str, selection: tuple[str, bool] | None) -> tuple[str, bool]:
    """Reads NAME, NAME:max or NAME:min as a validation metric, and whether higher is better."""
    short = short_name(flag)
    direction = flag.partition(":")[2]
    name = f"validation/{short}"
    if not direction and selection and selection[0] == name:
        return selection
    higher = {"max": True, "min": False, "": is_higher_better(short)}.get(direction)
    if higher is None:
        raise UsageError(f"--metric: say which way is better, as {short}:max or {short}:min.")
    return name, higher
