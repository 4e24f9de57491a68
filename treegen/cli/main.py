"""The `treegen` entry point: command registration, signal handling and exit codes."""

import functools
import gc
import io
import os
import signal
import sys
from typing import Annotated, Any, NoReturn

import typer

import treegen
from treegen.cli import analysis, deployment, editing, training
from treegen.cli.flags import FLAG_METAVAR, CliCommand, CliCommandGroup, add_config_option
from treegen.cli.terminal import install_log_handler, open_progress_bar
from treegen.errors import TreegenError

# The exit code of these commands is a check result, so a closed pipe must not turn it into 0.
_CHECK_COMMANDS = ("build", "verify", "diff", "monitor", "prove")
_SIGPIPE_EXIT_CODE = 141

app = typer.Typer(
    cls=CliCommandGroup,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _wrap_command(name: str, command: Any) -> Any:
    """Return `command` with a progress bar, and with handlers for a closed pipe and Ctrl-C.

    On a closed pipe typer would exit 1, which here means that a check failed. On Ctrl-C it would print nothing.
    """

    @functools.wraps(command)
    def run_command(config: str | None = None, **arguments: Any) -> None:
        try:
            with open_progress_bar(f"Running {name}"):
                command(**arguments)
        except BrokenPipeError:
            _exit_on_broken_pipe(_SIGPIPE_EXIT_CODE if name in _CHECK_COMMANDS else 0)
        except KeyboardInterrupt:
            print("Interrupted. No file was left half-written.", file=sys.stderr)
            raise

    add_config_option(run_command)
    return run_command


_COMMANDS_BY_PANEL: dict[str, dict[str, Any]] = {
    "Learn": {
        "build": training.build_model,
        "train": training.train_model,
        "gains": training.list_gains,
        "sizes": analysis.list_sizes,
        "import": training.import_model,
    },
    "Edit": {"compile": editing.compile_policy, "cutoff": editing.set_cutoff, "refresh": editing.refresh_model},
    "Deploy": {"emit": deployment.emit_code, "verify": deployment.verify_code, "predict": deployment.predict_rows},
    "Audit": {
        "rules": analysis.list_rules,
        "explain": analysis.explain_row,
        "evaluate": analysis.evaluate_model,
        "plot": analysis.plot_model,
        "report": analysis.write_report,
        "diff": analysis.diff_models,
        "monitor": analysis.monitor_drift,
        "bins": analysis.list_bins,
        "prove": analysis.prove_claims,
    },
}
for _panel, _commands in _COMMANDS_BY_PANEL.items():
    for _name, _command in _commands.items():
        app.command(_name, cls=CliCommand, rich_help_panel=_panel)(_wrap_command(_name, _command))


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"treegen {treegen.__version__}")
        raise typer.Exit


@app.callback()
def _initialize_cli(
    version: Annotated[
        bool,
        typer.Option(
            "--version", metavar=FLAG_METAVAR, callback=_print_version, is_eager=True, help="Show the version."
        ),
    ] = False,
) -> None:
    """Train a decision tree or a scorecard, compile it to standalone code, and prove that the two match.

    Example: treegen build penguins.csv --target species -o out/
    """
    install_log_handler()


def main() -> None:
    gc.set_threshold(1_000_000)  # Most of a short run is imports, which make many objects and no garbage.
    for name in ("SIGTERM", "SIGHUP"):  # SystemExit unwinds the stack, which deletes temporary files and copied rows.
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) == signal.SIG_DFL:
            signal.signal(getattr(signal, name), lambda number, frame: sys.exit(128 + number))
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    exit_code: Any = 0
    try:
        try:
            app(prog_name="treegen", windows_expand_args=False)  # treegen expands glob patterns itself.
        except SystemExit as error:
            exit_code = error.code
            raise
        finally:
            gc.freeze()  # Skip the garbage collection of live objects at exit.
            sys.stdout.flush()
    except TreegenError as error:
        _exit_with_error(str(error))
    except MemoryError:
        _exit_with_error("There is not enough memory. Try fewer rows or columns, or train inside a database with --db.")
    except BrokenPipeError:
        _exit_on_broken_pipe(exit_code)
    except OSError as error:
        _exit_with_error(f"{error.strerror or error}{f': {error.filename}' if error.filename else ''}.")


def _exit_with_error(message: str) -> NoReturn:
    from treegen.model.formatting import escape_unprintable

    print(f"Error: {escape_unprintable(message)}", file=sys.stderr)
    sys.exit(2)


def _exit_on_broken_pipe(exit_code: int) -> NoReturn:
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    sys.exit(exit_code)
