"""Runs each main job once, briefly, in the current folder, with whatever versions are installed.

--extras adds the environments and the search that the extras bring.
"""

import functools
import http.server
import json
import subprocess
import sys
import threading
from importlib import metadata
from pathlib import Path

import numpy as np
import pandas as pd
import tokenizers
from PIL import Image

import haiku_models as hm
from haiku_models.cli.main import main
from haiku_models.estimators import Classifier, Regressor

SMALL = {"hidden_sizes": (16,), "num_members": 2, "training_steps": 200}
AGENT = (
    "training_steps=4 batch_size=4 rollout_length=8 minibatch_size=16 model.hidden_sizes=8 "
    "validation_interval=4 validation_episodes=1 test_episodes=1"
)
RNG = np.random.default_rng(0)


def command(words: str) -> None:
    """Runs `haiku-models WORDS` in this process."""
    assert main(words.split()) == 0, words


def train(folder: str, recipe: str, settings: str, flags: str = "") -> dict[str, float]:
    """Returns the run's metrics, once the run has written its report too."""
    given = " ".join(f"--config.{word}" for word in f"checkpoint_dir={folder} {settings}".split())
    command(f"train --config={recipe} {given} {flags}")
    assert "<svg" in Path(folder, "report.html").read_text(encoding="utf-8"), folder
    return json.loads(Path(folder, "result.json").read_bytes())["metrics"]


def houses() -> pd.DataFrame:
    """Numbers, text, dates and gaps. The price depends on each, and has noise of size 1."""
    size = RNG.uniform(30, 200, 600).round(1)
    town = RNG.choice(["Ayr", "Köln", None], 600)
    days = RNG.integers(0, 3000, 600)
    price = size / 5 + 20 * (town == "Köln") + 10 * pd.isna(town) + days / 100
    built = pd.Timestamp("2001-01-01") + pd.to_timedelta(days, "D")
    age = np.where(RNG.random(600) < 0.2, np.nan, RNG.integers(0, 80, 600))
    columns = {"size": size, "town": town, "built": built, "age": age}
    return pd.DataFrame(columns | {"price": (price + RNG.normal(size=600)).round(2)})


def tables() -> None:
    """Trains, resumes, predicts, reports and exports, through the command and through Python."""
    frame = houses()
    frame.to_csv("houses.csv", index=False)
    frame.to_parquet("houses.parquet")
    frame.to_excel("houses.xlsx", index=False)
    settings = "data.path=houses.csv data.target=price model.num_members=2 "
    settings += "model.hidden_sizes=16 optimizer.decay_steps=200 validation_interval=50"
    flags = "--devices=2 --deterministic"
    metrics = train("whole", "table_mlp", f"{settings} training_steps=200", flags)
    assert metrics["test/rmse"] < 3, metrics  # Without any one input, it would be over 8.
    for steps in (100, 200):
        resumed = train("resumed", "table_mlp", f"{settings} training_steps={steps}", flags)
    assert resumed == metrics

    executable = Path(sys.executable).with_name("haiku-models")
    subprocess.run([executable, "predict", "whole", "houses.csv", "--output=out.csv"], check=True)
    expected = pd.read_csv("out.csv").prediction
    predictor = hm.load("resumed")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=".")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/houses.csv"
        for given in (frame, "houses.parquet", "houses.xlsx", url):
            np.testing.assert_allclose(predictor.predict(given).prediction, expected, rtol=1e-4)
        server.shutdown()
    command("evaluate whole houses.parquet")
    command("report whole resumed --output=both.html")
    command("export whole --output=exported")
    assert any(Path("exported").iterdir())

    overrides = {"data.target": "price", "training_steps": 200}
    overrides |= {"model.num_members": 2, "model.hidden_sizes": (16,), "optimizer.name": "muon"}
    overrides |= {"optimizer.learning_rate": 0.03}
    result = hm.train("table_mlp", overrides, data=frame)
    assert result["metrics"]["test/rmse"] < 5, result
    assert hm.train("table_mlp", overrides, data=frame.copy(deep=True)).folder == result.folder


def estimators() -> None:
    """Fits both estimators to a DataFrame."""
    inputs = houses()
    price = inputs.pop("price")
    assert Regressor(**SMALL).fit(inputs, price).score(inputs, price) > 0.95
    labels = np.where(price > price.median(), "dear", "cheap")
    assert Classifier(**SMALL).fit(inputs, labels).score(inputs, labels) > 0.9


def images() -> None:
    """Tells red pictures from blue ones."""
    for number in range(60):
        name, colour = [("red", (150, 0, 0)), ("blue", (0, 0, 150))][number % 2]
        Path("photos", name).mkdir(parents=True, exist_ok=True)
        pixels = RNG.integers(0, 99, (16, 16, 3)) + colour
        suffix = ("png", "jpg", "webp")[number % 3]
        Image.fromarray(pixels.astype(np.uint8)).save(f"photos/{name}/{number}.{suffix}")
    settings = "data.path=photos training_steps=60 batch_size=8 model.name=resnet "
    settings += "model.blocks_per_group=1 model.channels_per_group=4 validation_interval=30"
    assert train("images", "image_resnet", settings)["test/accuracy"] == 1


def texts() -> None:
    """Learns a repeating text, through a tokenizer's file, and continues it."""
    words = ["so", "it", "goes", "on"]
    Path("book.txt").write_text(f"{' '.join(words)} " * 500)
    model = tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, unk_token="on")
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save("tokenizer.json")
    settings = "data.path=book.txt data.tokenizer=tokenizer.json training_steps=150 batch_size=8 "
    settings += "model.emb_dim=16 model.num_layers=1 model.dense_dim=16 sequence_length=8 "
    settings += "optimizer.learning_rate=0.01 validation_interval=75"
    train("text", "text_transformer_xl", settings)
    assert "goes on so it" in hm.load("text").sample("so it", length=6, temperature=0)


def agent() -> None:
    """Trains in a Gymnasium environment, and acts."""
    metrics = train("agent", "rl_ppo", f"env.name=gymnasium:CartPole-v1 {AGENT}")
    assert metrics["test/return"] >= 8, metrics  # No pole falls sooner.
    assert hm.load("agent").policy(np.zeros(4, np.float32)) in (0, 1)


def extras() -> None:
    """Trains in an environment of each extra, and searches with Optuna."""
    names = "CartPole-v1", "gymnasium:InvertedPendulum-v5", "gymnasium:LunarLander-v3"
    for number, name in enumerate(names):
        train(f"agent-{number}", "rl_ppo", f"env.name={name} {AGENT}")
    command("sample agent-0 --output=episode.gif")
    train(
        "atari", "rl_ppo", f"env.name=ALE/Pong-v5 env.kwargs.max_num_frames_per_episode=400 {AGENT}"
    )
    search = "--search=optuna --trials=2 --over=optimizer.learning_rate=0.001..0.01"
    command(f"sweep --config=table_gln --config.training_steps=4 {search}")


if __name__ == "__main__":
    for job in (tables, estimators, images, texts, agent, *([extras] if sys.argv[1:] else [])):
        job()
    shown = "jax", "numpy", "pandas", "pyarrow", "scikit-learn", "tokenizers"
    print("The main jobs ran on", ", ".join(f"{name} {metadata.version(name)}" for name in shown))
