"""The quickstart profile, on the real model, through the real commands.

It is one test, so that the model is converted once however the tests are shared among workers.
"""

import json
import shlex
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import openai
import pytest
from ruamel.yaml import YAML

from ktctl import paths
from ktctl.model.safetensors import read_header
from ktctl.progress import Stage
from ktctl.weights.manifest import checksum, open_conversion
from tests.support.cli import ktctl
from tests.support.deployments import Site, finding_ids, spawn_ktctl, stop_everything

KEY = "sk-granite-0123456789"


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setenv("GRANITE_KEY", KEY)
    site = Site(
        tmp_path, "quickstart", **YAML(typ="safe").load(paths.shipped("profiles") / "quickstart.yaml")
    )
    site.edit(placement={"chunk_size": 256})  # keeps the long prompts of `verify` short
    site.edit(server={"port": site.port, "api_key_env": "GRANITE_KEY"})
    yield site
    stop_everything()
    shutil.rmtree(paths.weights_dir(), ignore_errors=True)


def scramble_experts(folder):
    """Give each expert its neighbour's down projection, with checksums to match: a converter's bug."""
    conversion = open_conversion(folder)
    parts = dict(conversion.parts)
    for path in folder.glob("experts-*.safetensors"):
        tensor = read_header(path).tensors["down"]
        down = np.memmap(path, np.uint8, "r+", tensor.offset, tuple(tensor.shape))
        down[:] = np.roll(down, 1, axis=0)
        down.flush()
        parts[path.name] = replace(parts[path.name], crc32=checksum(path, Stage()))
    replace(conversion, parts=parts).save()


def assert_openai_client_works(site):
    direct = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=site.server.url, api_key=KEY, http_client=direct) as client:
        assert [model.id for model in client.models.list()] == ["quickstart"]
        question = [{"role": "user", "content": "What is the capital of Italy? Answer in one word."}]
        request = {"model": "quickstart", "messages": question, "temperature": 0, "max_tokens": 16}
        answer = client.chat.completions.create(**request).choices[0].message.content
        assert "Rome" in answer
        chunks = client.chat.completions.create(**request, stream=True)
        assert "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices) == answer
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="wrong").chat.completions.create(**request)


@pytest.mark.granite
@pytest.mark.timeout(1200)
def test_granite_is_served_and_verified_and_scrambled_experts_are_caught(site):
    up = spawn_ktctl("up", site.profile, "-d")
    welcome, progress = up.communicate()
    assert up.returncode == 0, progress
    hints = dict(line.strip().split(":  ") for line in welcome.splitlines() if ":  " in line)
    chat = [*shlex.split(hints["Chat"]), "What is the capital of Japan?", "--temperature", "0"]
    assert "Tokyo" in subprocess.run(chat, capture_output=True, text=True, check=True).stdout
    assert_openai_client_works(site)

    report = ktctl("verify", "quickstart", "--runs", 2, "--json").json
    assert report["findings"] == []
    assert {check["status"] for check in report["checks"]} == {"passed"}
    memory = ktctl("status", "--json").json["deployments"][0]["memory"]
    assert memory["peak_ram_bytes"] == pytest.approx(memory["predicted_ram_bytes"], rel=0.1)
    subprocess.run(shlex.split(hints["Stop"]), check=True)
    assert not site.processes()

    scramble_experts(paths.weights_dir() / json.loads(site.lock.read_text())["conversion"])
    refused = ktctl("up", site.profile, "-d", "--json")
    assert (refused.status, finding_ids(refused)[0]) == (1, "wrong-answer"), refused.stdout
    assert not site.processes()
