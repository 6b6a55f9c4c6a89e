import sys
from dataclasses import replace

import pytest

from ktctl.backends.children import ChildError
from ktctl.backends.llamacpp import building
from ktctl.backends.llamacpp.encoder import GgufEncoder
from ktctl.backends.llamacpp.quants import find_quant
from ktctl.findings import KtctlError
from ktctl.model.describe import describe_model
from ktctl.progress import Progress
from ktctl.weights.store import Store
from tests.support.checkpoints import write_checkpoint

# Its "GGUF" says whether it could have run the model's code.
CONVERTER = """
import pathlib, sys
source = pathlib.Path(sys.argv[1])
saw_code = (source / "modeling.py").exists(), "auto_map" in (source / "config.json").read_text()
pathlib.Path(sys.argv[-1]).write_text(str(saw_code))
"""


@pytest.fixture
def convert(tmp_path, monkeypatch):
    monkeypatch.setattr(building, "converter_command", lambda: [sys.executable, "-c", CONVERTER])
    folder = write_checkpoint(tmp_path / "model", auto_map={"AutoModel": "modeling.Model"})
    (folder / "modeling.py").touch()
    model = describe_model(str(folder))

    def run(name, quantizer="", trust=False):
        (tmp_path / "quantize").write_text(f"#!/bin/sh\n{quantizer}\n")
        (tmp_path / "quantize").chmod(0o755)
        encoder = GgufEncoder(model, find_quant(name), folder, tmp_path / "quantize", 1, trust)
        return Store().convert(model.source, encoder, Progress())

    return run


@pytest.mark.parametrize("trust", [False, True])
def test_the_converter_sees_a_models_code_only_if_it_is_trusted(convert, trust):
    assert convert("Q8_0", trust=trust).file("model.gguf").read_text() == str((trust, trust))


def test_a_failed_quantizer_costs_only_its_own_step(convert, monkeypatch):
    with pytest.raises(ChildError, match="Quantizing to Q4_K_M failed"):
        convert("Q4_K_M", 'echo half > "$2"; exit 1')
    monkeypatch.setattr(building, "converter_command", lambda: ["false"])
    conversion = convert("Q4_K_M", 'cat "$1" > "$2"; echo " $3" >> "$2"')
    assert conversion.file("model.gguf").read_text() == "(False, False) Q4_K_M\n"
    assert [path.name for path in conversion.folder.glob("*.gguf")] == ["model.gguf"]


def test_an_architecture_that_the_converter_lacks_is_refused(tmp_path):
    model = describe_model(str(write_checkpoint(tmp_path / "model")))
    table = building.converter_command()[-1].parent / "conversion/__init__.py"
    table.parent.mkdir(parents=True)
    table.write_text(f'TEXT_MODEL_MAP = {{"{model.architecture}": "qwen"}}')
    building.check_convertible(model)
    with pytest.raises(KtctlError, match="does not know NovelForCausalLM"):
        building.check_convertible(replace(model, architecture="NovelForCausalLM"))
