"""Every rule of ktctl. A rule is listed once its module is imported, so these import such modules."""

import importlib
from pathlib import Path

import ktctl
from ktctl.findings import RULES, Rule


def all_rules() -> list[Rule]:
    _import_modules_with(" = Rule(")
    return sorted(RULES.values(), key=lambda rule: rule.id)


def find_rule(rule_id: str) -> Rule | None:
    if rule_id not in RULES:
        _import_modules_with(" = Rule(", f'"{rule_id}"')
    return RULES.get(rule_id)


def _import_modules_with(*texts: str) -> None:
    package = Path(ktctl.__file__).parent
    for file in sorted(package.rglob("*.py")):
        source = file.read_text(encoding="utf-8")
        if all(text in source for text in texts):
            parts = file.relative_to(package.parent).with_suffix("").parts
            importlib.import_module(".".join(part for part in parts if part != "__init__"))
