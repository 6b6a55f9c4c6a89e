import pytest
from jsonschema import Draft202012Validator
from ruamel.yaml import YAML

from ktctl import paths
from ktctl.machine.report import to_json
from tests.support.cli import ktctl
from tests.support.machines import RTX_4090, make_machine


def validator(*options):
    schema = ktctl("schema", *options).json
    Draft202012Validator.check_schema(schema)
    return Draft202012Validator(schema)


@pytest.mark.parametrize(
    ("lines", "is_valid"),
    [
        ("context: 32k\nbackend: auto\nplacement: {threads: auto, method: Q4_K_M}", True),
        ("resources: {gpus: all, numa_nodes: [0], ram_gib: 64 GiB}\nweights: {path: null}\nserver:", True),
        ("env: {A: 1}\nextra_args: [--n, 2]\nruntime: {version: 4524}", True),
        ("contxt: 4096", False),
        ("goal: fast", False),
        ("placement: {threads: 0}", False),
    ],
)
def test_the_schema_judges_profiles_as_people_write_them(lines, is_valid):
    assert validator().is_valid(YAML(typ="safe").load(f"model: a/b\n{lines}")) == is_valid


def test_the_machine_schema_accepts_what_the_probe_prints():
    machines = validator("--machine")
    machines.validate(ktctl("probe", "--root", "/", "--json").json)
    machines.validate(to_json(make_machine(gpus=[RTX_4090])) | {"nodes": None})
    assert not machines.is_valid({"cpu": {"physical_cores": 4}})


def test_the_reference_names_every_key():
    manual = (paths.shipped("docs") / "profile.md").read_text()
    for schema in (ktctl("schema").json, ktctl("schema", "--machine").json):
        for section in (schema, *schema["$defs"].values()):
            assert [key for key in section["properties"] if f"{key}`" not in manual] == []
