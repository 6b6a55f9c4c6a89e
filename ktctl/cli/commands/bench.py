"""`ktctl bench`"""

from typing import TYPE_CHECKING, Annotated

import typer

from ktctl.cli import options, output
from ktctl.units import format_duration

if TYPE_CHECKING:
    from ktctl.deploy.bench import Benchmark, Row


def register(app: typer.Typer) -> None:
    app.command(rich_help_panel=options.CHECK, epilog="Example: ktctl bench coder -p 512 -p 8192")(bench)


def bench(
    name: options.OptionalNameArgument = None,
    url: options.UrlOption = None,
    model: options.ModelOption = None,
    prompt_tokens: Annotated[
        list[int] | None,
        typer.Option(
            "--prompt-tokens",
            "-p",
            min=16,
            metavar="N",
            help="A prompt length; repeat it for more.",
            show_default="128, 512 and 2048",
        ),
    ] = None,
    reply_tokens: Annotated[
        int, typer.Option("--reply-tokens", "-n", min=8, metavar="N", help="Tokens to generate.")
    ] = 128,
    runs: Annotated[int, typer.Option(min=1, metavar="N", help="Requests of each length.")] = 3,
    as_json: options.JsonOption = False,
) -> None:
    """Measure a running server's speed, beside its plan's prediction."""
    from ktctl.cli.progress import reporting
    from ktctl.deploy.bench import bench as measure
    from ktctl.deploy.bench import bench_target
    from ktctl.deploy.remote import remote_target
    from ktctl.deploy.server import find_ready_server

    options.require_name_or_url(name, url, model)
    settings = reporting(), prompt_tokens or (), reply_tokens, runs
    if url:
        result = bench_target(url, remote_target(url, model), *settings)
    else:
        result = measure(find_ready_server(name or ""), *settings)
    if as_json:
        output.print_json(result.to_json())
    else:
        _show(result, runs)


def _show(result: "Benchmark", runs: int) -> None:
    console = output.stdout()
    headers = ("Prompt", "First token", "planned", "Prefill tok/s", "planned", "Decode tok/s", "planned")
    shown = [header for header in headers if header != "planned" or result.rows[0].predicted]
    rows = list(map(_cells, result.rows))
    for header, key in (("Experts in VRAM", "expert_hit_rate"), ("Drafts accepted", "draft_acceptance")):
        shares = [getattr(row.measured, key) for row in result.rows]
        if any(share is not None for share in shares):
            shown.append(header)
            for cells, share in zip(rows, shares, strict=True):
                cells.append("" if share is None else f"{share:.0%}")
    output.print_table(shown, rows, console)
    spread = f"Medians of {runs} requests, ± half their range" if runs > 1 else "One request each"
    console.print(f"{spread}; replies of {result.reply_tokens} tokens.", style="dim")
    output.print_findings(result.findings, console)


def _cells(row: "Row") -> list[str]:
    measured, predicted = row.measured, row.predicted
    cells = [
        str(measured.prompt_tokens),
        format_duration(measured.first_token_s),
        predicted and format_duration(predicted.first_token_s),
        f"{measured.prefill_tok_s:.0f}{_spread([run.prefill_tok_s for run in row.runs])}",
        predicted and f"{predicted.prefill_tok_s:.0f}",
        f"{measured.decode_tok_s:.1f}{_spread([run.decode_tok_s for run in row.runs])}",
        predicted and f"{predicted.decode_tok_s:.1f}",
    ]
    return [cell for cell in cells if cell]


def _spread(values: list[float]) -> str:
    return f" ±{(max(values) - min(values)) / (max(values) + min(values)):.0%}" if len(values) > 1 else ""
