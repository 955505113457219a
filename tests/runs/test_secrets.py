"""Passwords, signatures and keys are in no file and no message."""

import json
from pathlib import Path

import pytest

import buckets
import haiku_models as hm
from haiku_models import redaction
from haiku_models.cli.main import main
from haiku_models.runs import migrate

PASSWORD, SIGNATURE, KEY = "pa55w0rd-1", "5ignature-2", "sk-k3y-3"
ENVIRONMENT = """
import gymnasium
def make(api_key, headers=None, render_mode=None):
    if not api_key.startswith("sk-"):
        raise ValueError(f"The service refuses {api_key}")
    return gymnasium.make("CartPole-v1", render_mode=render_mode)
"""
SETTINGS = {
    **{"training_steps": 1, "batch_size": 2, "rollout_length": 2, "minibatch_size": 2},
    **{"model.hidden_sizes": 2, "env.max_steps": 3, "test_episodes": 2, "validation_episodes": 2},
    "env.name": "service.py:make",
}
AGENT = ["--config=rl_ppo", "--devices=1", *(f"--config.{k}={v}" for k, v in SETTINGS.items())]


def leaks(output, *secrets):
    """Where any of the secrets is: in the output, or in a file's name or content."""
    texts = {"the output": "".join(output).encode()}
    texts |= {p: bytes(p) + p.read_bytes() for p in Path().rglob("*") if p.is_file()}
    return [place for place, text in texts.items() if any(s.encode() in text for s in secrets)]


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("https://ann:p@ss@host/t.csv", "https://ann:***@host/t.csv"),
        ("https://t0ken@host/t.csv", "https://***@host/t.csv"),
        ("s3://id:secret@bucket/run", "s3://id:***@bucket/run"),
        (
            "https://h/t?X-Amz-Credential=a%2Fb&X-Amz-Expires=60&X-Amz-Signature=c: is gone.",
            "https://h/t?X-Amz-Credential=***&X-Amz-Expires=60&X-Amz-Signature=***: is gone.",
        ),
        ("url='https://h/t?sv=1&sig=a.b' failed", "url='https://h/t?sv=1&sig=***' failed"),
        ("https://h/t?access_token=a&keyword=b", "https://h/t?access_token=***&keyword=b"),
        ("az://container@account/t.csv", "az://container@account/t.csv"),
        ("https://host:8080/ann@home.csv", "https://host:8080/ann@home.csv"),
    ],
)
def test_a_urls_secrets_are_hidden_and_the_rest_is_kept(given, shown):
    assert redaction.text(given) == redaction.text(shown) == shown


def test_a_key_is_secret_by_its_name_and_ordinary_settings_are_left_alone():
    secret = {"apiKey": "a", "db.password": "b", "hf_token": "hf_abcdef", "pin_secret": 654321}
    assert redaction.settings(secret) == dict.fromkeys(secret, "***")
    nested = {"headers": {"Authorization": "g", "Accept": "h"}, "auth": {"users": ["i"]}}
    hidden = redaction.settings(nested)
    assert hidden == {
        "headers": {"Authorization": "***", "Accept": "h"},
        "auth": {"users": ["***"]},
    }
    assert redaction.is_hidden(hidden)
    assert not redaction.is_hidden(nested)
    public = {"obs_key": "pixels", "blank_token": "<blank>", "max_tokens": 10**6, "auth": True}
    public |= {"time_signature": "3/4", "token": None, "maze": ["***", "*.*"]}
    public |= {"pool_token": "average", "model": {"cls_token": "Learned-2"}}
    assert redaction.settings(public) == public
    assert not redaction.has_secret(public)


@pytest.mark.slow
def test_a_run_on_a_signed_url_keeps_no_secret_and_resumes_under_a_new_signature(houses, capsys):
    with buckets.serving() as server:
        server.objects["t.csv"] = houses.to_csv(index=False).encode()

        def train(name, signature):
            url = server.url.replace("//", f"//ann:{PASSWORD}@") + f"/bucket/{name}?sig={signature}"
            flags = "--config=table_gln --config.training_steps=2 --config.data.target=price"
            return main(["train", *flags.split(), f"--config.data.path={url}", "--devices=1"])

        assert train("absent.csv", SIGNATURE) == 2
        assert train("t.csv", SIGNATURE) == train("t.csv", SIGNATURE + "new") == 0
    (run,) = Path("runs").iterdir()
    assert "t.csv?sig=***" in (run / "report.html").read_text()
    assert main(["train", f"--resume={run}"]) == 2
    output = capsys.readouterr()
    assert "Give the whole value again, with --config.data.path=" in output.err
    assert not leaks(output, PASSWORD, SIGNATURE)
    assert leaks(output, "sig=***")


@pytest.mark.slow
def test_an_environment_gets_its_key_which_is_in_no_file_and_no_message(capsys, caplog):
    Path("service.py").write_text(ENVIRONMENT)
    key = f"--config.env.kwargs.api_key={KEY}"
    header = f"--config.env.kwargs.headers={{'Authorization': '{PASSWORD}'}}"
    assert main(["train", *AGENT, "--config.env.kwargs.api_key=" + SIGNATURE]) == 2
    assert main(["train", *AGENT, key, header]) == 0
    assert main(["train", *AGENT, key + "new", header]) == 0
    (run,) = map(str, Path("runs").iterdir())
    assert main(["evaluate", run]) == 2
    assert main(["sample", run, key, header]) == 0
    assert main(["train", f"--resume={run}", key, header]) == 0
    whole = f"--config.env.kwargs={{'api_key': '{KEY}'}}"
    assert main(["sweep", *AGENT, whole, "--over=discount=0.9"]) == 0
    assert main(["sweep", *AGENT, f"--over=env.kwargs.api_key={KEY}"]) == 0
    output = capsys.readouterr()
    assert "The service refuses ***" in output.err
    assert "--config.env.kwargs.api_key=VALUE" in output.err
    assert hm.load(run).evaluate(None, {"env.kwargs": {"api_key": KEY}})["test/count"] == 2
    assert not leaks([*output, caplog.text], PASSWORD, SIGNATURE, KEY)


def test_the_secrets_that_format_1_stored_are_dropped_on_reading():
    as_python = json.dumps({"api_key": repr(KEY), "size": "(1, 2)"})
    env = {"kwargs": {"api_key": KEY, "size": [1, 2]}, "kwargs_as_python": as_python}
    stored = {
        "format_version": 1,
        "recipe": "rl_ppo",
        "experiment_kwargs": {"config": {"env": env}},
        "identity": {"env.kwargs.api_key": KEY, "env.kwargs_as_python": as_python},
    }
    upgraded = migrate.config(stored)
    assert KEY not in json.dumps(upgraded)
    assert upgraded["identity"] == {
        "env.kwargs.api_key": "***",
        "env.kwargs_as_python": '{"size": "(1, 2)"}',
    }
