"""The `entail-logic` program.

Each command imports the library modules that it needs when it runs, so that `--help` is fast and
no command loads another's dependencies.
"""

import os
import signal
import sys
from typing import Annotated, Any

import typer

from entail_logic import __version__
from entail_logic.cli.console import print_message, redirect_library_output, set_command_flags
from entail_logic.cli.correct import correct
from entail_logic.cli.flags import collect_flags
from entail_logic.cli.label_commands import audit_labels, write_report
from entail_logic.cli.model_commands import (
    evaluate_model,
    export_model_rules,
    fit_model,
    predict_labels,
    refit_model,
)
from entail_logic.cli.options import Command
from entail_logic.cli.reconcile import reconcile
from entail_logic.cli.rule_commands import (
    check_rules,
    explain_label,
    export_onnx_model,
    mine_rules,
    show_demo,
)
from entail_logic.utils.errors import EntailError, ParameterError

_COMMANDS_BY_PANEL: dict[str, dict[str, Command]] = {
    "Rules": {
        "demo": show_demo,
        "mine": mine_rules,
        "check": check_rules,
        "correct": correct,
        "reconcile": reconcile,
        "explain": explain_label,
        "export": export_onnx_model,
    },
    "Models": {
        "fit": fit_model,
        "predict": predict_labels,
        "rules": export_model_rules,
        "refit": refit_model,
        "evaluate": evaluate_model,
    },
    "Labels": {"audit": audit_labels, "report": write_report},
}

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for _panel, _commands in _COMMANDS_BY_PANEL.items():
    for _name, _command in _commands.items():
        app.command(_name, rich_help_panel=_panel)(_command)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"entail-logic {__version__}")
        raise typer.Exit


@app.callback()
def _prepare_command(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Make multi-label predictions obey the logic among their labels."""
    group: Any = context.command
    set_command_flags(collect_flags(group.commands[context.invoked_subcommand].params))


def main() -> None:
    """Exit with 0 on success, 1 on invalid input, 2 on invalid arguments and 130 on Ctrl-C."""
    # Raising SystemExit unwinds the stack, which removes a partial output and stops the compiler.
    signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(128 + signal_number))
    try:
        with redirect_library_output():
            _run_app()
    except EntailError as error:
        print_message(f"Error: {error}")
        sys.exit(2 if isinstance(error, ParameterError) else 1)


def _run_app() -> None:
    """Run the command, and report a failure to write standard output."""
    try:
        try:
            app(prog_name="entail-logic")
        finally:
            sys.stdout.flush()
    except OSError as error:  # the library reports the errors of the files that it opens
        # Python flushes again at exit, which would print the same failure.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            sys.exit(1)
        target = error.filename or "standard output"
        raise EntailError(f"Cannot use {target}: {error.strerror or error}.") from error
