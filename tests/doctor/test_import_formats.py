"""Each kind of file that people keep, and that no flag is lost without a word."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ktctl.backends import BACKEND_NAMES, get_backend
from ktctl.doctor.launch.importing import import_file, import_script
from ktctl.findings import BadInputError
from ktctl.profile import load_profile
from tests.deploy.export.conftest import awkward, project  # noqa: F401
from tests.support.cli import ktctl
from tests.support.fuzzing import fuzzer
from tests.support.machines import make_machine
from tests.support.plans import GRANITE, plan_of

FILES = {
    "compose": """
services:
  web: {image: nginx}
  llm:
    image: ghcr.io/ggml-org/llama.cpp:server-cuda
    command: -m /models/a.gguf --threads ${THREADS:-6}
    environment: {LLAMA_ARG_CTX_SIZE: 16384, CUDA_VISIBLE_DEVICES: 1}
    volumes: ["/srv/gguf:/models:ro"]
""",
    "podman": """DIR=/srv/gguf
podman run --rm --gpus device=1 -v "$DIR":/models -e LLAMA_ARG_THREADS=6 \\
  ghcr.io/ggml-org/llama.cpp:server -m /models/a.gguf -c 16384""",
    "shell": """#!/bin/bash
: "${GPU:=1}"; K=16
args=(-m "${MODEL:-/srv/gguf/a.gguf}" -c $((K * 1024)))
if [ -z "$FAST" ]; then args+=(-t 6); fi
CUDA_VISIBLE_DEVICES=$GPU exec llama-server "${args[@]}"
""",
    "systemd": """[Unit]
Description=LLM
[Service]
Environment="CUDA_VISIBLE_DEVICES=1" CTX=16384
WorkingDirectory=/srv/gguf
ExecStart=/usr/bin/llama-server -m a.gguf \\
    -c ${CTX} -t 6
""",
    "llama-swap": """
macros:
  server: llama-server --port ${PORT} -t 6
models:
  coder:
    env: [CUDA_VISIBLE_DEVICES=1]
    cmd: |
      ${server}
      # the long one
      -m /srv/gguf/a.gguf -c 16384
""",
    "presets": "version = 1\n[*]\nthreads = 6\ndevice = CUDA1\n"
    "[coder]\nmodel = /srv/gguf/a.gguf\nc = 16384\n",
    "batch": "@echo off\r\nset CUDA_VISIBLE_DEVICES=1\r\nset CTX=16384\r\n"
    "llama-server.exe ^\r\n -m /srv/gguf/a.gguf -c %CTX% -t 6\r\n",
    "powershell": '$env:CUDA_VISIBLE_DEVICES = "1"\n$ctx = 16384\n'
    ".\\llama-server.exe `\n -m /srv/gguf/a.gguf -c $ctx -t 6\n",
    "dockerfile": "FROM ubuntu\nENV CUDA_VISIBLE_DEVICES=1\n"
    'CMD ["llama-server", "-m", "/srv/gguf/a.gguf", "-c", "16384", "-t", "6"]\n',
    "page": "Run it:\n\n```sh\nCUDA_VISIBLE_DEVICES=1 llama-server -m /srv/gguf/a.gguf -c 16384 -t 6\n```\n",
}


@pytest.mark.parametrize("kind", FILES)
def test_every_kind_of_file_gives_the_same_settings(kind):
    profile = import_script(FILES[kind]).profile
    found = profile.model, profile.context, profile.placement.threads, list(profile.resources.gpus)
    assert found == ("/srv/gguf/a.gguf", 16384, 6, [1])


def test_a_caret_needs_no_space_before_it():
    assert import_script(".\\llama-server^\n -m .\\models\\a.gguf^\n -t 4").profile.placement.threads == 4


def test_a_modelfile():
    imported = import_script(
        'FROM qwen3-coder:30b\nPARAMETER num_ctx 65536\nPARAMETER temperature 0.7\nSYSTEM "Hi"'
    )
    profile = imported.profile
    assert (profile.model, profile.context, profile.sampling.temperature) == ("qwen3-coder:30b", 65536, 0.7)
    assert "SYSTEM was left out" in imported.findings[0].message


def test_kt_run():
    profile = import_script("kt run m2 --gpu-experts 4 --cpu-threads 32 -p 8000").profile
    assert (profile.model, profile.backend, profile.server.port) == (
        "MiniMaxAI/MiniMax-M2",
        "ktransformers",
        8000,
    )
    assert (profile.placement.gpu_experts, profile.placement.threads) == (4, 32)


def test_a_hub_tag_and_the_whole_context():
    settings = import_script("llama-server -hf owner/model-GGUF:UD-Q4_K_XL --flash-attn -c 0").settings
    assert (settings["model"], settings["context"], "extra_args" in settings) == (
        "owner/model-GGUF:UD-Q4_K_XL",
        "max",
        False,
    )


def test_max_is_the_models_own_context():
    assert plan_of(GRANITE, make_machine(ram_gib=64), context="max").placement.context == 131072


def test_tensor_overrides_become_a_count_and_a_second_cache_type_is_named():
    imported = import_script(
        r"llama-server -m /a.gguf -ot 'blk\.(3|4|5)\.ffn_.*=CUDA0' -ot exps=CPU -ctk q8_0 -ctv q4_0"
    )
    assert imported.profile.placement.gpu_expert_layers == 3
    assert "-ctv q4_0 was left out" in imported.findings[0].message


def test_a_list_of_models_gives_a_profile_for_each_and_overwrites_none(tmp_path):
    (file := tmp_path / "swap.yaml").write_text(
        FILES["llama-swap"] + "  org/chat: {cmd: '${server} -m b.gguf', aliases: [default]}\n"
    )
    assert ktctl("import", file, "-o", tmp_path / "out").status == 0
    coder, chat = (load_profile(tmp_path / "out" / f"{name}.yaml") for name in ("coder", "org-chat"))
    assert (coder.context, chat.model_path) == (16384, tmp_path / "b.gguf")
    assert (chat.server.served_name, chat.server.aliases) == ("org/chat", ("default",))
    coder.file.write_text("mine")
    assert (ktctl("import", file, "-o", tmp_path / "out").status, coder.file.read_text()) == (2, "mine")


def test_pasted_characters_are_named():
    imported = import_script("llama-server -m \u201c/m/a b.gguf\u201d -c\u00a04096\u200b")
    assert (imported.profile.model, imported.profile.context) == ("/m/a b.gguf", 4096)
    assert "U+200B" in str(imported.findings)


_STARTS = {
    "llama.cpp": "llama-server -m /m/a.gguf",
    "ktransformers": "python -m sglang.launch_server --model-path /m/a",
}


@fuzzer(200)
@given(data=st.data(), backend=st.sampled_from(sorted(_STARTS)))
def test_each_flag_changes_the_profile_or_is_named_in_a_finding(data, backend):
    known = sorted(
        flag for flag in get_backend(backend).planned_flags if "model" not in flag and flag != "-m"
    )
    flags = st.sampled_from([*known, "--unheard-of", "--temp", "--seed", "--api-key"])
    options = data.draw(
        st.dictionaries(
            flags, st.sampled_from(["7", "13", "x", "$UNSET", "/p/q.gguf"]), min_size=1, max_size=4
        )
    )

    def imported(chosen):
        return import_script(" ".join([_STARTS[backend], *(f"{flag} {options[flag]}" for flag in chosen)]))

    try:
        whole = imported(options)
        without = {flag: imported(options.keys() - {flag}) for flag in options}
    except BadInputError:  # a flag that names the model has made it unusable
        return
    said = " ".join(f"{each.message} {each.evidence}" for each in whole.findings)
    for flag, rest in without.items():
        is_repeated = sum(value == options[flag] for value in options.values()) > 1
        assert whole.settings != rest.settings or flag in said or is_repeated, flag


@pytest.mark.parametrize("backend", BACKEND_NAMES)
@pytest.mark.parametrize("target", ["shell", "systemd", "compose", "kubernetes"])
def test_an_export_comes_back_as_the_same_plan(project, backend, target):  # noqa: F811
    settings = {
        "backend": backend,
        "context": 8192,
        "concurrency": 3,
        "server": {"port": 8123, "served_name": "mine"},
    }
    if backend != "ktransformers":
        settings["sampling"] = {"temperature": 0.5}
    before = project.run("plan", "--json", **settings).json
    profile = import_file(project.export(target, **settings), project.folder / "exported").profiles[0].profile
    assert (profile.backend, profile.context, profile.concurrency) == (backend, 8192, 3)
    assert (profile.server.port, profile.server.served_name) == (8123, "mine")
    assert profile.sampling.given() == settings.get("sampling", {})
    planned = before["placement"] | {"method": before["placement"]["method"].lower()}
    pins = profile.placement.pins
    if (backend, target) == ("ktransformers", "shell"):
        pins["kv_tokens"] -= 3  # SGLang's pool has a page more for each request
    assert pins == {key: planned[key] for key in pins}


@fuzzer(150)
@given(st.sampled_from(sorted(FILES)), st.data())
def test_a_damaged_file_gives_a_profile_or_a_refusal(kind, data):
    text = FILES[kind]
    start, end = sorted(data.draw(st.tuples(*[st.integers(0, len(text))] * 2)))
    scrap = data.draw(st.sampled_from(["", "$(", "${", '"', "\n", "[", "{a: ", "\0", "%", "`", "- ", "\\"]))
    try:
        assert import_script(text[:start] + scrap + text[min(end, start + 9) :]).to_yaml()
    except BadInputError as error:
        assert error.findings[0].fix  # noqa: PT017


def test_the_file_of_an_mtp_layer_is_not_taken_for_the_kind_of_draft(tmp_path):
    flags = "--model /m/a.gguf --device cuda --draft mtp --mtp-file /m/mtp-a.gguf --resident-experts 0"
    profile = import_file(f"python -m ktctl.engine {flags}\n", tmp_path / "run.sh").profiles[0].profile
    assert (profile.placement.pins, list(profile.extra_args)) == ({"draft": "mtp"}, [])
