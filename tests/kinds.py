"""A small run of each kind whose state differs in nature, on generated data."""

from pathlib import Path

import numpy as np

import pictures

_KINDS = {
    "table": (
        "table_mlp training_steps=6000 model.name=mlp_regression_small model.dropout_rate=0.1 "
        "log_train_data_interval=50 validation_interval=500"
    ),
    "streamed images": (
        "image_resnet training_steps=120 data.path=photos data.stream=True data.workers=2 "
        "model.name=resnet model.blocks_per_group=1 model.channels_per_group=4 batch_size=8 "
        "augment.pad=1 augment.flip=True log_train_data_interval=5"
    ),
    "graphs": (
        "molecule_gcn training_steps=1000 data.path=molecules.csv data.target=y data.split=random "
        "model.hidden_feats=8 model.predicator_hidden_feats=8 model.dropout=0.1 batch_size=8"
    ),
    "memory": (
        "text_transformer_xl training_steps=400 data.path=book.txt model.emb_dim=16 batch_size=8 "
        "model.num_layers=1 model.dense_dim=16 model.dropout_prob=0.1 sequence_length=8 "
        "log_train_data_interval=10"
    ),
    "replay": (
        "rl_dqn training_steps=200 model.hidden_sizes=16 batch_size=4 rollout_length=8 "
        "minibatch_size=16 replay.capacity=1024 replay.start=64 validation_interval=50 "
        "validation_episodes=4 test_episodes=4"
    ),
    "agent with memory": (
        "rl_ppo training_steps=300 env.name=MemoryChain-bsuite model.memory=transformer_xl "
        "model.memory_size=8 model.memory_steps=8 model.memory_layers=1 model.hidden_sizes=16 "
        "batch_size=4 rollout_length=8 minibatch_size=16 validation_interval=50 "
        "validation_episodes=4 test_episodes=4"
    ),
}
NAMES = tuple(_KINDS)


def command(kind, *settings):
    recipe, *own = _KINDS[kind].split()
    return ["train", f"--config={recipe}", *(f"--config.{word}" for word in (*own, *settings))]


def steps(kind):
    return int(_KINDS[kind].split()[1].removeprefix("training_steps="))


def write_data():
    rng = np.random.default_rng(0)
    pictures.class_folders("photos", 60)
    smiles = ["".join(rng.choice([*"CCCNO"], rng.integers(2, 6))) for _ in range(80)]
    Path("molecules.csv").write_text("smiles,y\n" + "".join(f"{s},{len(s) / 3}\n" for s in smiles))
    Path("book.txt").write_text("".join(f"{c * 5}\n" for c in rng.choice([*"abcd"], 500)))


def outcome(folder):
    """All that an interruption must not change."""
    from support import saved, saved_experiment

    files = {name: Path(folder, name).read_bytes() for name in ("metrics.jsonl", "result.json")}
    return {"latest": saved_experiment(folder), "best": saved(folder, "best"), **files}
