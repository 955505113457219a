"""The runs that releases wrote, in runs/stored/, and the record of what each run gives.

    python tests/stored_runs.py FOLDER [NAME]...

trains the named runs, or all, into FOLDER, and prints where each differs from the record. FOLDER
also gets its own recorded.json. Only `train` and `load` are called, so a release's Python makes
that release's runs. To store those:

    python tests/stored_runs.py FOLDER --pack=tests/runs/stored/COMMIT.tar.xz

An archive holds the inputs, a folder for each run, and recorded.json. Never edit an archive.
"""

import argparse
import atexit
import contextlib
import functools
import hashlib
import json
import math
import shutil
import tarfile
import tempfile
from pathlib import Path

import haiku_models

FIRST, LATEST = "742a917", "f9cea68"  # the releases' commits
_ARCHIVES = Path(__file__).resolve().parent / "runs" / "stored"
_ROWS_RECORDED = 6
# These describe the machine that wrote them, or are large. A run opens without them.
_NOT_PACKED = {"environment.json", "report.html", "tensorboard", "__pycache__"}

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
_NOISE = "env.name=gymnasium:wrapped_envs:Noise-v0"

_IN_BOTH = {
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
_IN_LATEST = {
    "table_classes": f"table_mlp {_TABLE} {_MLP} data.target=town seeds=2 data.time=sold",
    "table_gln_classes": f"table_gln {_TABLE} {_GLN} data.target=town",
    "table_targets": f"table_mlp {_TABLE} {_MLP} data.target=price,size data.folds=4 data.fold=1",
    "text_bow2text": f"text_bow2text {_TRANSFORMER} data.path=triples.jsonl",
    "bandit_table": f"bandit_gln {_TABLE} data.target=town model.output_sizes=2",
    "molecule_matrices": f"molecule_gcn {_MOLECULES} model.name=pad_gcn seeds=2 data.train_size=9",
    "molecule_scaffolds": (
        f"molecule_gcn {_THREE_STEPS} data.path=rings.csv data.split=scaffold "
        "model.hidden_feats=3 model.predicator_hidden_feats=3"
    ),
    "molecule_later": f"molecule_gcn {_MOLECULES} init_from=molecule_gcn freeze_backbone=True",
    "crystal_cgcnn_long": f"crystal_cgcnn_long {_CRYSTALS} data.path=supercells.csv",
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
    "image_regression": f"image_resnet {_PRESET} data.path=levels.csv data.target=level",
    "crystal_schnet": (
        f"crystal_schnet {_THREE_STEPS} data.path=supercells.csv graph.step=1 "
        "model.num_atom_features=2 model.num_interactions=1"
    ),
    "rl_pqn": f"rl_pqn {_AGENT} model.memory=gru model.memory_size=2",
    "rl_crossq": f"rl_crossq {_REPLAY} replay.updates=3 env.name=gymnasium:Pendulum-v1",
    "rl_ppo_hosted": (
        f"rl_ppo {_AGENT} env.name=gymnasium:CartPole-v1 model.memory=transformer_xl "
        "model.memory_size=4 model.memory_steps=2 model.memory_layers=1 model.memory_heads=2"
    ),
    "rl_dqn_pictures": f"rl_dqn {_REPLAY} {_NOISE}",
}
# A new run would read these environments in another way.
_IN_FIRST = {
    "rl_dqn_stacked": f"rl_dqn {_REPLAY} {_NOISE} model.name=rl_conv model.channels=2",
    "rl_ppo_normalised": (
        f"rl_ppo {_AGENT} {_NOISE} env.kwargs.continuous=True env.kwargs.normalised=True"
    ),
}
# By release, and then by folder: the recipe and its flags. The latest release's runs stop short of
# their schedule's end, so that the steps which follow depend on the optimiser's stored state.
RUNS = {
    FIRST: _IN_BOTH | _IN_FIRST,
    LATEST: {
        name: f"{words} optimizer.decay_steps=40" for name, words in (_IN_BOTH | _IN_LATEST).items()
    },
}
# What a run with no `data.path` predicts for.
_OBSERVATIONS = {
    **dict.fromkeys(("rl_ppo", "rl_sac", "rl_crossq"), "pendulum.csv"),
    **dict.fromkeys(("rl_dqn", "rl_pqn", "rl_ppo_hosted"), "cartpole.csv"),
    **dict.fromkeys(("rl_dqn_pictures", *_IN_FIRST), "frames.npy"),
    "bandit_gln": "wheel.csv",
}


def command(name, release=LATEST):
    """A run's recipe, and its flags by key."""
    recipe, *words = RUNS[release][name].split()
    flags = dict(word.split("=") for word in words)
    return recipe, flags | {"checkpoint_dir": name, "max_checkpoints_to_keep": 1}


def input_of(name, release=LATEST):
    """The file to predict for. The latest release's archive has every such file."""
    return command(name, release)[1].get("data.path") or _OBSERVATIONS[name]


@functools.cache
def unpacked(release=LATEST):
    """The folder with a release's inputs and runs. Tests share the folder, so only read there."""
    folder = Path(tempfile.mkdtemp(prefix=f"stored-{release}-"))
    atexit.register(shutil.rmtree, folder)
    with tarfile.open(_ARCHIVES / f"{release}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@functools.cache
def recorded():
    """What the latest release gave for each run, by the release that began the run and by name."""
    return json.loads((unpacked() / "recorded.json").read_text())


def copy_inputs(folder="."):
    """The latest release's inputs include the first's, unchanged."""
    runs = shutil.ignore_patterns(*RUNS[LATEST], "recorded.json")
    shutil.copytree(unpacked(), folder, ignore=runs, dirs_exist_ok=True)


def copy_run(name, release=LATEST, folder="."):
    """Copies a stored run, and any run that the run started from."""
    for run in (name, *earlier_runs(name, release)):
        shutil.copytree(unpacked(release) / run, Path(folder, run), dirs_exist_ok=True)


def earlier_runs(name, release=LATEST):
    flags = command(name, release)[1]
    return [flags[key] for key in ("init_from", "checkpoint_to_evaluate") if key in flags]


def _rows(name):
    return [json.loads(line) for line in Path(name, "metrics.jsonl").read_text().splitlines()]


def train(name, settings=()):
    """Trains a new run in the working folder, and returns the run's identity and scores."""
    recipe, flags = command(name)
    result = haiku_models.train(recipe, flags | dict(settings), devices=1)
    return {
        "identity": json.loads(Path(name, "config.json").read_text())["identity"],
        "training": [row for row in _rows(name) if any(key.startswith("train/") for key in row)],
        "metrics": result["metrics"],
        "baselines": result["baselines"],
    }


def predict(model, name, release=LATEST):
    """The first rows of a loaded run's predictions, by column."""
    return model.predict(input_of(name, release)).head(_ROWS_RECORDED).to_dict("list")


def go_on(name, release=LATEST):
    """Makes a run in the working folder longer, and returns the new rows of metrics.jsonl."""
    recipe, flags = command(name, release)
    steps = int(flags["training_steps"])
    haiku_models.train(recipe, flags | {"training_steps": steps + min(steps, 10)}, devices=1)
    return [row for row in _rows(name) if row["step"] > steps]


def _leaves(value, path=()):
    if isinstance(value, dict | list):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(child, (*path, key))
    else:
        yield path, value


def differences(found, expected, rel=2e-3, absolute=1e-5):
    """Describes each recorded value that `found` lacks, or has otherwise."""
    found = dict(_leaves(json.loads(json.dumps(found))))
    lines = []
    for path, wanted in _leaves(expected):
        if "coverage" in str(path[-1]) and "validation" in str(path[-1]):
            continue  # Of so few rows, one lies exactly on the interval's edge.
        value = found.get(path, "nothing")
        if isinstance(wanted, float) and isinstance(value, int | float):
            is_same = abs(value - wanted) <= max(rel * abs(wanted), absolute)
            is_same = is_same or value == wanted or (math.isnan(value) and math.isnan(wanted))
        else:
            is_same = value == wanted
        if not is_same:
            lines.append(f"{'/'.join(map(str, path))}: recorded {wanted!r}, got {value!r}")
    return lines


def _use(name, release, source):
    """Predicts with a copy of a finished run, and then goes on with the copy."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        copy_inputs()
        for run in (name, *earlier_runs(name, release)):
            shutil.copytree(source / run, run)
        predictions = predict(haiku_models.load(name), name, release)
        return {"predictions": predictions, "going_on": go_on(name, release)}


def _remove_paths(folder):
    """Orbax writes a checkpoint's absolute path into a marker file, and never reads the text."""
    for marker in folder.rglob("commit_success.txt"):
        marker.write_bytes(b"")
        listing = marker.parents[1] / "checksums.json"
        checksums = json.loads(listing.read_text())
        checksums[f"arrays/{marker.name}"] = hashlib.sha256(b"").hexdigest()
        listing.write_text(json.dumps(checksums, indent=2))


def _pack(folder, archive):
    def anonymous(member):
        if _NOT_PACKED.intersection(Path(member.name).parts):
            return None
        return member.replace(mtime=0, uid=0, gid=0, uname="", gname="", deep=False)

    with tarfile.open(archive, "w:xz") as packed:
        for path in sorted(folder.iterdir()):
            packed.add(path, path.name, filter=anonymous)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--pack", type=Path)
    arguments = parser.parse_args()
    folder = arguments.folder.absolute()
    copy_inputs(folder)
    record = {FIRST: {}, LATEST: {}}
    for name in arguments.names or RUNS[LATEST] | RUNS[FIRST]:
        if name in RUNS[LATEST]:
            for earlier in earlier_runs(name):
                if not (folder / earlier).exists():
                    copy_run(earlier, LATEST, folder)
            shutil.rmtree(folder / name, ignore_errors=True)
            with contextlib.chdir(folder):
                record[LATEST][name] = train(name) | _use(name, LATEST, folder)
        if name in RUNS[FIRST]:
            record[FIRST][name] = _use(name, FIRST, unpacked(FIRST))
        for release in (release for release in record if name in record[release]):
            lines = differences(record[release][name], recorded()[release].get(name, {}))
            print(f"{name} of {release}: {len(lines)} differences", *lines, sep="\n  ", flush=True)
    (folder / "recorded.json").write_text(json.dumps(record, indent=1) + "\n")
    if arguments.pack:
        _remove_paths(folder)
        _pack(folder, arguments.pack)


if __name__ == "__main__":
    main()
