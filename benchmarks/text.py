"""What text costs in memory and time, apart from the training step's speed.

    .venv/bin/python benchmarks/text.py large_model
    .venv/bin/python benchmarks/text.py corpus TEXT --copies=N
    .venv/bin/python benchmarks/text.py sampling

Each benchmark needs a separate process, since peak memory cannot be reset.
"""

import argparse
import os
import resource
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

from haiku_models import nets
from haiku_models.config.resolve import resolve
from haiku_models.data import cache
from haiku_models.data.text import corpus, reading
from haiku_models.data.text.spec import CorpusSpec
from haiku_models.launch import job


def peak() -> str:
    """The most memory that this process has held."""
    return f"a peak of {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.2f} GB"


def large_settings(scratch: Path) -> dict[str, Any]:
    """Writes words that follow Zipf's law, and returns settings with WikiText-103's sizes."""
    count, rng = 267_732, np.random.default_rng(0)
    words = np.r_[np.arange(count - 1), np.exp(rng.uniform(0, np.log(count - 1), 10**6)) - 1]
    words = np.r_[rng.permutation(words), words[-(10**6) : -800_000]].astype(int)
    (scratch / "words.txt").write_text(" ".join(map(str, words)) + "\n")
    (scratch / "few.txt").write_text("1 2 3\n")
    sizes = {"emb_dim": 210, "num_layers": 2, "num_heads": 10, "dense_dim": 2100}
    settings: dict[str, Any] = {f"model.{key}": size for key, size in sizes.items()}
    settings |= {"model.cutoffs": (20_000, 40_000, 200_000), "batch_size": 4}
    settings |= {"sequence_length": 128, "memory_length": 128, "data.tokenizer": "words"}
    settings |= {"data.min_count": 1, "data.max_vocabulary": 10**6, "data.test_fraction": 0}
    settings |= {"data.path": f"{scratch}/words.txt", "data.validation_path": f"{scratch}/few.txt"}
    return settings


def large_model(scratch: Path, arguments: argparse.Namespace) -> None:
    """Steps of AdamW, through the harness."""
    experiment: Any = job.prepare(
        resolve("text_transformer_xl", large_settings(scratch))
    ).experiment
    for step in range(3):
        began = time.perf_counter()
        experiment.trainer.run_steps(step, step + 1)
        experiment.trainer.program.metrics()
    size = sum(leaf.size for leaf in jax.tree.leaves(experiment.weight_shapes().params))
    print(f"{size:,} parameters: {time.perf_counter() - began:.2f} s a step, {peak()}")


def large_corpus(scratch: Path, arguments: argparse.Namespace) -> None:
    """Tokenises copies of a text by words, and then opens them from the cache."""
    documents = reading.documents([arguments.text], None)
    text, file = "".join(block for _, blocks in documents for block in blocks), scratch / "a.txt"
    with file.open("w") as opened:
        opened.writelines(text for _ in range(arguments.copies))
    for when in ("first", "again"):
        began = time.perf_counter()
        tokens = sum(map(len, corpus.load(CorpusSpec(str(file), tokenizer="words")).parts.values()))
        seconds, size = time.perf_counter() - began, file.stat().st_size / 1e6
        print(f"{when}: {size:,.0f} MB, {tokens:,} tokens, {seconds:.1f} s, {peak()}")


def sampling(scratch: Path, arguments: argparse.Namespace) -> None:
    """The time for each token, with the sizes of the recipe for characters."""

    def model(x: jax.Array) -> jax.Array:
        network = nets.TransformerXL(68, 128, 4, 4, dense_dim=448, cutoffs=())
        return network(x, is_training=False, cache_steps=128)

    sampler = nets.TransformerXLSampler(model, top_k=20)
    for length in (500, 5000):
        for _ in range(2):
            began = time.perf_counter()
            sampler.sample(None, [[1] + [-1] * length]).block_until_ready()
        print(f"{length:,} tokens: {1000 * (time.perf_counter() - began) / length:.2f} ms each")


def main() -> None:
    """Runs the chosen benchmark."""
    benchmarks = {"large_model": large_model, "corpus": large_corpus, "sampling": sampling}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=benchmarks)
    parser.add_argument("text", nargs="?")
    parser.add_argument("--copies", type=int, default=10)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ[cache.VARIABLE] = scratch
        benchmarks[arguments.name](Path(scratch), arguments)


if __name__ == "__main__":
    main()
