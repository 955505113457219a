"""Editing the code or the data behind an environment makes another run."""

import contextlib
import sys
from pathlib import Path

import gymnasium
import pytest

import haiku_models as hm
import stored_runs
from agents import config
from haiku_models.launch import job

pytestmark = pytest.mark.filterwarnings("ignore:.*Overriding environment")

SHOP = """
from pathlib import Path
import gymnasium, numpy as np
PRICE = 1.0
class Shop(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)
    def __init__(self, diary=None, **files):
        self.diary = diary
    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(1, "f"), {}
    def step(self, action):
        self.time += 1
        if self.diary and self.time == 50:
            with Path(self.diary).open("a") as file:
                file.write("closed")
        return np.zeros(1, "f"), PRICE, self.time == 50, False, {}
"""


@pytest.fixture(autouse=True)
def package(monkeypatch):
    """The package registers its environment by a text, and so does not import its module."""
    monkeypatch.syspath_prepend(Path.cwd())
    Path("market").mkdir()
    Path("market/shop.py").write_text(SHOP)
    Path("market/__init__.py").write_text(
        "import gymnasium\ngymnasium.register('Shop-v0', 'market.shop:Shop')\n"
    )
    yield
    for name in ("market", "market.shop", "wrapped_envs"):
        sys.modules.pop(name, None)
    for name in ("Shop-v0", "Noise-v0"):
        gymnasium.registry.pop(name, None)


def prepared(name="gymnasium:market:Shop-v0", **arguments):
    settings = config("rl_ppo", "", arguments, env__name=name, checkpoint_dir=None)
    with contextlib.closing(job.prepare(settings, device_count=1)) as made:
        return made


def edit(path, old, new):
    Path(path).write_text(Path(path).read_text().replace(old, new))


@pytest.mark.parametrize("name", ["gymnasium:market:Shop-v0", "market.shop:Shop"])
def test_an_edited_module_makes_another_run_and_is_what_then_runs(name):
    first = prepared(name).folder.path
    assert prepared(name).folder.path == first
    edit("market/shop.py", "PRICE = 1.0", "PRICE = 2.0")
    second = prepared(name)
    assert second.folder.path != first
    assert second.experiment.task.environment.world.probe_rollout().reward.min() == 2
    edit("market/__init__.py", "Shop')", "Shop', max_episode_steps=9)")
    assert prepared(name).folder.path not in (first, second.folder.path)


@pytest.mark.parametrize("value", ["data/a.csv", "data", {"train": ["none", "data/a.csv"]}])
def test_edited_data_makes_another_run(value):
    Path("data").mkdir()
    Path("data/a.csv").write_text("1")
    first = prepared(prices=value).folder.path
    Path("data/a.csv").write_text("1")
    assert prepared(prices=value).folder.path == first
    Path("data/a.csv").write_text("2")
    assert prepared(prices=value).folder.path != first


def test_files_that_the_environment_writes_and_secrets_make_no_other_run():
    arguments = {"diary": "a.txt", "log_file": "b.txt", "api_key": "key-file.txt", "root": "."}
    first = prepared(**arguments, text="x" * 5000).folder.path
    for name in ("a.txt", "b.txt", "key-file.txt"):
        Path(name).write_text("more")
    assert prepared(**arguments, text="x" * 5000).folder.path == first


@pytest.mark.slow
def test_a_stored_run_with_no_hash_of_its_module_is_found_and_then_has_one():
    stored_runs.copy_inputs()
    folder = Path("runs/rl_dqn-0123456789")
    stored_runs.copy_run("rl_dqn_pictures")
    folder.parent.mkdir()
    Path("rl_dqn_pictures").rename(folder)
    edit(folder / "config.json", '"rl_dqn_pictures"', f'"{folder}"')
    recipe, flags = stored_runs.command("rl_dqn_pictures")
    del flags["checkpoint_dir"]
    assert hm.train(recipe, flags, devices=1).folder == folder
    edit("wrapped_envs.py", "3 * action", "4 * action")
    assert hm.train(recipe, flags, devices=1).folder != folder
