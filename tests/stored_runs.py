"""Makes the runs in runs/stored/, and the record of what they give.

    python tests/stored_runs.py FOLDER [NAME]...

It trains a short run of each recipe into FOLDER, on the inputs in runs/stored/format_1, and writes
recorded.json: their identities, losses, metrics and predictions. It calls only `train` and `load`,
so with a release first on PYTHONPATH it makes that release's runs.
"""

import json
import os
import shutil
import sys
from pathlib import Path

import haiku_models

FORMAT_1 = Path(__file__).resolve().parent / "runs" / "stored" / "format_1"
_ROWS_RECORDED = 6

_TABLE = "data.path=table.csv training_steps=20"
_MLP = "model.hidden_sizes=4 model.num_members=2 model.num_frequencies=1"
_GLN = "model.output_sizes=3,2 model.context_dim=1 model.bias_max_mu=1 optimizer.learning_rate=1"
_TEXT = "training_steps=20 batch_size=4 optimizer.learning_rate=0.05"
_TRANSFORMER = (
    f"{_TEXT} model.emb_dim=4 model.num_layers=1 model.num_heads=2 model.dense_dim=4 "
    "model.cutoffs=6 sequence_length=4 memory_length=4 eval_memory_length=8"
)
_PIXELS = "training_steps=20 batch_size=4 eval_batch_size=8"
_RESNET = "data.path=images.npz model.blocks_per_group=1 model.channels_per_group=4"
_HEADS = "heads.hidden_size=4 heads.projection_size=2"
_THREE_STEPS = "training_steps=3 batch_size=4 validation_interval=3"
_PRESET = f"{_THREE_STEPS} {_RESNET} model.name=resnet"
_CRYSTALS = (
    f"{_THREE_STEPS} data.path=crystals.csv graph.step=1 model.num_atom_features=2 "
    "model.num_convs=1 model.num_hidden_features=3"
)
_MOLECULES = (
    f"{_THREE_STEPS} data.path=molecules.csv model.batch_norm=True model.dropout=0.1 "
    "model.hidden_feats=3 model.predicator_dropout=0.1 model.predicator_hidden_feats=3 "
    "optimizer.learning_rate=0.002 regression_loss=mse"
)
_AGENT = (
    "training_steps=3 batch_size=2 env.max_steps=5 minibatch_size=2 model.hidden_sizes=2 "
    "rollout_length=2 test_episodes=2 validation_episodes=2"
)
_REPLAY = f"{_AGENT} replay.capacity=8 replay.start=0 replay.updates=1"

# By folder: the recipe and its flags. These are kept whole in runs/stored/.
STORED = {
    "table_gln": f"table_gln {_TABLE} {_GLN} data.target=price",
    "table_mlp": (
        f"table_mlp {_TABLE} {_MLP} data.target=price ema_decay=0.9 data.target_transform=log"
    ),
    "reread": f"table_mlp {_MLP} data.path=reread.csv data.target=price training_steps=20",
    "text_transformer_xl": f"text_transformer_xl {_TRANSFORMER} data.path=words.txt",
    "text_graph2text": (
        f"text_graph2text {_TRANSFORMER} data.path=triples.jsonl model.gnn_embed_dim=4"
    ),
    "text_cnn_lstm": (
        f"text_cnn_lstm {_TEXT} data.path=texts.csv model.embedding_dim=2 model.num_filters=2 "
        "model.hidden_size=2"
    ),
    "image_resnet": f"image_resnet {_PRESET} model.channels_per_group=2",
    "image_byol": f"image_byol {_PIXELS} {_RESNET} {_HEADS}",
    "image_byol_eval": f"image_byol_eval {_PIXELS} {_RESNET} checkpoint_to_evaluate=image_byol",
    "image_fsvi": f"image_fsvi {_PIXELS} {_RESNET} batch_size=8 context.every=2 num_samples=2",
    "video_s3d": (
        f"video_s3d {_PIXELS} data.path=clips model.final_endpoint=Conv2d_1a_7x7 "
        "model.width_multiplier=0.1 data.frames=2 data.size=8"
    ),
    "points_chamfer": (
        f"points_chamfer {_PIXELS} batch_size=8 data.path=source.xyz data.target_path=target.xyz "
        "model.width=4"
    ),
    "crystal_cgcnn": f"crystal_cgcnn {_CRYSTALS}",
    "molecule_gcn": f"molecule_gcn {_MOLECULES}",
    "rl_ppo": f"rl_ppo {_AGENT} env.name=Pendulum-v1",
    "rl_dqn": f"rl_dqn {_REPLAY}",
    "rl_sac": f"rl_sac {_REPLAY}",
    "bandit_gln": "bandit_gln training_steps=3 model.context_dim=1 model.output_sizes=2",
}
# Of these, only the record is kept.
VARIANTS = {
    "table_classes": f"table_mlp {_TABLE} {_MLP} data.target=town seeds=2 data.time=sold",
    "table_gln_classes": f"table_gln {_TABLE} {_GLN} data.target=town",
    "table_targets": f"table_mlp {_TABLE} {_MLP} data.target=price,size data.folds=4 data.fold=1",
    "text_bow2text": f"text_bow2text {_TRANSFORMER} data.path=triples.jsonl",
    "bandit_table": f"bandit_gln {_TABLE} data.target=town model.output_sizes=2",
    "molecule_matrices": f"molecule_gcn {_MOLECULES} model.name=pad_gcn seeds=2 data.train_size=9",
    "molecule_later": f"molecule_gcn {_MOLECULES} init_from=molecule_gcn freeze_backbone=True",
    "crystal_cgcnn_long": f"crystal_cgcnn_long {_CRYSTALS}",
    "image_finetune": f"image_finetune {_PIXELS} data.path=images.npz init_from=image_resnet",
    "image_cifar10": f"image_cifar10 {_PRESET} augment.mixup=0.4 augment.pad=1 seeds=2",
    "image_cifar10_quick": (
        f"image_cifar10_quick {_PRESET} augment.crop=3 data.validation_fraction=0.1"
    ),
    "image_fashion_mnist": f"image_fashion_mnist {_PRESET} data.validation_fraction=0.1",
    "image_imagenet": f"image_imagenet {_PRESET} data.size=4 precision=float32",
    "image_byol_imagenet": (
        f"image_byol_imagenet {_PRESET} {_HEADS} data.size=8 views.size=8 precision=float32"
    ),
}
RUNS = STORED | VARIANTS
# These are kept whole, and have no record: a new run would read their environments in another way.
_NOISE = "env.name=gymnasium:wrapped_envs:Noise-v0"
AS_FIRST_READ = {
    "rl_dqn_stacked": (f"rl_dqn {_REPLAY} {_NOISE} model.name=rl_conv model.channels=2"),
    "rl_ppo_normalised": (
        f"rl_ppo {_AGENT} {_NOISE} env.kwargs.continuous=True env.kwargs.normalised=True"
    ),
}


def command(name):
    """A run's recipe, and its flags by key."""
    recipe, *words = (RUNS | AS_FIRST_READ)[name].split()
    flags = dict(word.split("=") for word in words)
    return recipe, flags | {"checkpoint_dir": name, "max_checkpoints_to_keep": 1}


def first_defaults(recipe):
    """The flag that a new run needs for them, if its recipe has others by now."""
    return {"defaults_version": 1} if recipe.startswith(("rl_", "table_", "crystal_cgcnn")) else {}


def copy_inputs(folder):
    shutil.copytree(
        FORMAT_1, folder, ignore=lambda *_: [*STORED, *AS_FIRST_READ], dirs_exist_ok=True
    )


def train(name):
    """Trains a run in the working folder, and returns its record."""
    recipe, flags = command(name)
    result = haiku_models.train(recipe, flags | first_defaults(recipe), devices=1)
    rows = map(json.loads, Path(name, "metrics.jsonl").read_text().splitlines())
    record = {
        "identity": json.loads(Path(name, "config.json").read_text())["identity"],
        "training": [row for row in rows if any(key.startswith("train/") for key in row)],
        "metrics": result["metrics"],
        "baselines": result["baselines"],
    }
    if "data.path" in flags:
        predicted = haiku_models.load(name).predict(flags["data.path"])
        record["predictions"] = predicted.head(_ROWS_RECORDED).to_dict("list")
    return record


def main(folder, *names):
    copy_inputs(folder)
    os.chdir(folder)
    lines = [f"{json.dumps(name)}: {json.dumps(train(name))}" for name in names or RUNS]
    Path("recorded.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
