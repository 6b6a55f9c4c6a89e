"""Runs command lines through SGLang's own parser, with no torch: `python sglang_parser.py SRT_FOLDER`.

Standard input is a JSON list of argument lists. Standard output is, for each, its values or its error.
The parser's code is executed as it is written; whatever it takes from other modules is an inert stand-in.
"""

import argparse
import ast
import builtins
import json
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock


class RefusingParser(argparse.ArgumentParser):
    def error(self, message):
        raise ValueError(message)


def registered_names(file, table):
    """The keys of a class's table of parsers."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.AnnAssign) and ast.unparse(node.target) == table:
            return SimpleNamespace(**{table: {key.value: None for key in node.value.keys}})
    raise LookupError(table)


def load_server_args(srt):
    def only_standard_library(name, *rest):
        standard = name.partition(".")[0] in sys.stdlib_module_names
        return builtins.__import__(name, *rest) if standard else MagicMock()

    scope = {"__name__": __name__, "__builtins__": {**vars(builtins), "__import__": only_standard_library}}
    exec(compile((srt / "server_args.py").read_text(), "server_args.py", "exec"), scope)
    tools = srt / "function_call/function_call_parser.py"
    scope["FunctionCallParser"] = registered_names(tools, "ToolCallParserEnum")
    scope["ReasoningParser"] = registered_names(srt / "parser/reasoning_parser.py", "DetectorMap")
    return scope["ServerArgs"]


def outcome(parser, arguments):
    try:
        values = vars(parser.parse_args(arguments))
    except (ValueError, argparse.ArgumentError) as error:
        return {"error": str(error)}
    return {name: value for name, value in values.items() if isinstance(value, str | int | float | list)}


if __name__ == "__main__":
    parser = RefusingParser(allow_abbrev=False)
    load_server_args(Path(sys.argv[1])).add_cli_args(parser)
    json.dump([outcome(parser, arguments) for arguments in json.load(sys.stdin)], sys.stdout, default=str)
