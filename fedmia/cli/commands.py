"""The CLI commands. Each imports the API lazily, so that `--help` starts quickly."""

import atexit
import gc
import os
import shlex
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum, StrEnum
from importlib import import_module
from pathlib import Path
from typing import Annotated

import typer

from fedmia.cli import bound
from fedmia.core.errors import (
    ExecutorError,
    InputError,
    TrainingError,
    escape_control_characters,
    format_suggestion,
)

app = typer.Typer(
    help="Membership inference against federated learning, measured against the DP bounds.",
    no_args_is_help=True,
    add_completion=False,
    # A traceback's local variables could contain sensitive records.
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
data_app = typer.Typer(help="The built-in data sets.", no_args_is_help=True, rich_markup_mode=None)
app.add_typer(data_app, name="data")


class ExitCode(IntEnum):
    """The nonzero exit codes."""

    FAILED = 1
    BAD_INPUT = 2
    BOUND_EXCEEDED = 3


class Device(StrEnum):
    """The values of `--device`."""

    AUTO = "auto"
    CPU = "cpu"
    CUDA = "cuda"


class Engine(StrEnum):
    """The values of `--engine`."""

    STACKED = "stacked"
    FLOWER = "flower"


ScenarioFile = Annotated[
    Path, typer.Argument(help="A TOML file, or a shipped scenario such as quickstart.")
]
Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a key, as in game.kind=iid."),
]
Workers = Annotated[
    int | None,
    typer.Option(min=1, help="The number of training processes; by default one per core."),
]


@app.command("run")
def run_study(
    scenario: ScenarioFile,
    out: Annotated[
        Path, typer.Option(help="The output directory. A rerun resumes from its cache.")
    ],
    assignments: Assignments = None,
    workers: Workers = None,
    device: Annotated[Device, typer.Option(help="The training device.")] = Device.AUTO,
    engine: Annotated[
        Engine, typer.Option(help="The engine that runs the rounds.")
    ] = Engine.STACKED,
    ray_address: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run on this Ray cluster.")
    ] = None,
    table: Annotated[
        bool, typer.Option("--table", help="Also print each attack's advantage as a table.")
    ] = False,
) -> None:
    """Run a study and write its report.

    Exit status: 0 success; 1 failure; 2 invalid input; 3 an applicable bound was exceeded.
    """
    # SIGTERM from a scheduler publishes the finished cells, as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    _import_api()
    from fedmia import api
    from fedmia.config.overrides import parse_assignments
    from fedmia.report.terminal import print_results

    with _exit_on_error():
        loaded_scenario = api.Scenario.from_file(scenario, parse_assignments(assignments or []))
        try:
            results = api.run(
                loaded_scenario,
                out,
                workers=workers,
                device=device.value,
                engine=engine.value,
                ray_address=ray_address,
                progress=True,
            )
        except api.StudyError as error:
            results = error.results
    print_results(results, show_table=table)
    if results.failures:
        raise typer.Exit(ExitCode.FAILED)
    if results.has_alarm:
        raise typer.Exit(ExitCode.BOUND_EXCEEDED)


@app.command(
    "flwr",
    context_settings={"allow_extra_args": True, "ignore_unknown_options": True},
    options_metavar="ARGUMENTS...",
)
def run_flwr(context: typer.Context) -> None:
    """Run Flower's `flwr` command offline, in this environment, on a private SuperLink.

    It waits for the run to finish. Example: fedmia flwr run . --stream
    """
    from fedmia.execution.executors.choice import require_ray
    from fedmia.federation.flower.runtime import open_flower_runtime

    with _exit_on_error():
        require_ray("flwr")
        with open_flower_runtime(None) as runtime:
            runtime.execute_command(context.args)


@app.command("plan")
def plan_study(
    scenario: ScenarioFile,
    assignments: Assignments = None,
    workers: Workers = None,
    device: Annotated[Device, typer.Option(help="The training device.")] = Device.AUTO,
) -> None:
    """Show a study's cells, noise, bounds and estimated duration, without running it."""
    _import_api()
    from fedmia import api
    from fedmia.config.overrides import parse_assignments
    from fedmia.report.terminal import print_plan_summary

    with _exit_on_error():
        loaded_scenario = api.Scenario.from_file(scenario, parse_assignments(assignments or []))
        print_plan_summary(api.plan(loaded_scenario, workers=workers, device=device.value))


@app.command("report")
def rebuild_report(
    directory: Annotated[Path, typer.Argument(help="The output directory of an earlier run.")],
) -> None:
    """Rebuild the HTML report, the figures and the tables, without training."""
    _import_api()
    from fedmia import api

    with _exit_on_error():
        api.write_report(directory)
    typer.echo(f"Report: {directory / 'report.html'}")


@app.command("init")
def init_scenario(
    tables: Annotated[
        list[Path], typer.Argument(metavar="TABLE...", help="A table, or one table per site.")
    ],
    label: Annotated[str | None, typer.Option(help="The column to predict.")] = None,
    group: Annotated[str | None, typer.Option(help="The column of hospitals or regions.")] = None,
    subject: Annotated[
        str | None, typer.Option(help="The column that identifies a person.")
    ] = None,
    out: Annotated[Path, typer.Option(help="The scenario file to write.")] = Path("scenario.toml"),
    assignments: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Set a data key, as in data.decimal=,"),
    ] = None,
) -> None:
    """Summarize a table and write an initial scenario for it."""
    from fedmia.cli.init import write_initial_scenario
    from fedmia.config.overrides import parse_assignments

    with _exit_on_error():
        columns = {"data.label": label, "data.subject": subject}
        options = {key: value for key, value in columns.items() if value}
        findings = write_initial_scenario(
            tables, group, options | parse_assignments(assignments or []), out
        )
    command = shlex.join(["fedmia", "run", str(out), "--out", "results"])
    typer.echo(escape_control_characters("\n".join([*findings, "", f"Next: {command}"])))


@app.command("score")
def evaluate_scores(
    scores: Annotated[
        Path, typer.Argument(help="Columns: score, member, and optionally group, trial, record.")
    ],
    epsilon: Annotated[float, typer.Option(help="The model's ε.")] = float("inf"),
    delta: Annotated[float, typer.Option(help="The model's δ.")] = 1e-5,
    adjacency: Annotated[
        str | None,
        typer.Option(
            metavar="add_remove|replace_one",
            help="The neighbors for which ε holds. Opacus and Flower report add_remove.",
        ),
    ] = None,
    group: Annotated[
        str | None, typer.Option(help="The column of subpopulations, if not named group.")
    ] = None,
    decimal: Annotated[
        str | None, typer.Option(help="The decimal mark, if it is ambiguous.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="Also write the estimates to this new CSV file.")
    ] = None,
    assignments: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Set a data key, as in data.drop=['role']"),
    ] = None,
) -> None:
    """Estimate an attack's advantage from the scores of a model that was trained elsewhere."""
    from fedmia.config.overrides import apply_overrides, parse_assignments
    from fedmia.data.settings import DataSettings
    from fedmia.evaluation import external_scores

    with _exit_on_error():
        _require_input(
            not (out and out.exists()), f"--out: {out} already exists. Choose another path."
        )
        options = apply_overrides(
            {"data": {"decimal": decimal}}, parse_assignments(assignments or [])
        )
        data_options = options.pop("data")
        is_valid = (
            isinstance(data_options, dict)
            and data_options.keys() <= DataSettings.model_fields.keys()
        )
        _require_input(
            is_valid and not options,
            f"--set: only keys of data are accepted, such as data.drop, got {assignments}.",
        )
        report = external_scores.score(
            scores, epsilon=epsilon, delta=delta, adjacency=adjacency, group=group, **data_options
        )
        if out:
            report.summary.to_csv(out, index=False)
    formatted_summary = report.summary.map(
        lambda value: f"{value:z.3f}".replace("nan", "") if isinstance(value, float) else value
    )
    typer.echo(formatted_summary.set_index("against").T.to_string())
    typer.echo(escape_control_characters("\n" + "\n".join(report.notes)))
    raise typer.Exit(ExitCode.BOUND_EXCEEDED if report.summary["alarm"].any() else 0)


@data_app.command("list")
def list_datasets() -> None:
    """Show the built-in data sets, and whether their files are available locally."""
    from fedmia.data.datasets import DATASETS

    for dataset in DATASETS.values():
        availability = " (not here)" if dataset.missing_files else ""
        groups = ", ".join(dataset.groups) or "none of its own; k-means by default"
        typer.echo(f"{dataset.name}{availability}: {dataset.description}")
        typer.echo(f"  groups:  {groups}")
        typer.echo(f"  credit:  {dataset.credit}\n  licence: {dataset.licence}")


@data_app.command("fetch")
def fetch_datasets(names: Annotated[list[str], typer.Argument(metavar="NAME...")]) -> None:
    """Download built-in data sets into the user's cache, and verify their checksums."""
    from fedmia.data.datasets import DATASETS
    from fedmia.data.datasets.fetch import fetch_file

    with _exit_on_error():
        for name in names:
            _require_input(
                name in DATASETS,
                f"no built-in data set '{name}'; {format_suggestion(name, DATASETS)}",
            )
    has_failed = False
    for dataset in (DATASETS[name] for name in names):
        for file in dataset.missing_files:
            try:
                fetch_file(file)
            except OSError as error:
                typer.echo(f"error: {error}", err=True)
                has_failed = True
        if not dataset.missing_files:
            typer.echo(f"{dataset.name} is ready. {dataset.credit}; licence: {dataset.licence}")
    raise typer.Exit(ExitCode.FAILED if has_failed else 0)


@app.command("bound")
@app.command("bounds", hidden=True)
def print_bounds(
    epsilon: Annotated[float | None, typer.Option(help="ε, for replace-one neighbors.")] = None,
    delta: Annotated[float, typer.Option(help="δ.")] = 1e-5,
    noise_multiplier: Annotated[
        float | None, typer.Option(help="Instead of ε, the noise multiplier of DP-SGD.")
    ] = None,
    max_advantage: Annotated[
        float | None,
        typer.Option(help="Instead of ε, a target: print the largest ε that meets it."),
    ] = None,
    members: Annotated[
        int | None, typer.Option(min=1, help="The number of members, for the group bound.")
    ] = None,
    sampling_rate: Annotated[
        float | None, typer.Option(help="Batch size / members, for the bounds of DP-SGD.")
    ] = None,
    steps: Annotated[
        int | None,
        typer.Option(help="The number of steps, for the bounds of DP-SGD."),
    ] = None,
    shift: Annotated[
        float | None,
        typer.Option(help="The distance between the members' and non-members' weights, 0 to 1."),
    ] = None,
    member_weights: Annotated[
        str | None,
        typer.Option(metavar="W,...", help="The members' share in each group, as in 0.8,0.2."),
    ] = None,
    non_member_weights: Annotated[
        str | None, typer.Option(metavar="W,...", help="The non-members' share in each group.")
    ] = None,
) -> None:
    """Print the bounds on an attacker's advantage, or the largest ε that meets a target."""
    from fedmia.privacy.calculator import compute_bounds

    with _exit_on_error():
        try:
            values = compute_bounds(
                epsilon,
                delta,
                noise_multiplier=noise_multiplier,
                sampling_rate=sampling_rate,
                steps=steps,
                members=members,
                shift=shift,
                member_weights=bound.parse_weights("member_weights", member_weights),
                non_member_weights=bound.parse_weights("non_member_weights", non_member_weights),
                max_advantage=max_advantage,
            )
        except InputError as error:
            raise InputError(*map(bound.format_option_names, error.errors)) from None
    typer.echo("\n".join(bound.format_values(values)))
    for note in bound.list_notes(values):
        typer.echo(f"note: {note}", err=True)


def _import_api() -> None:
    """Import `fedmia.api`, and keep the garbage collector from scanning its long-lived objects."""
    # fedmia works in processes. Each BLAS thread would spin for a while in every one of them.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.disable()
    try:
        import_module("fedmia.api")
        gc.freeze()
    finally:
        gc.enable()
    # It must still run often, because Flower's records form cycles that each hold a model.
    gc.set_threshold(5000)
    atexit.register(_skip_final_collection)


def _skip_final_collection() -> None:
    # Triton would report its frozen objects as leaks.
    if "triton" not in sys.modules:
        gc.freeze()


def _require_input(condition: bool, message: str) -> None:
    if not condition:
        raise InputError(message)


@contextmanager
def _exit_on_error() -> Iterator[None]:
    """Print expected exceptions to stderr without a traceback, and exit with their exit code."""
    try:
        yield
    except InputError as error:
        for message in error.errors:
            typer.echo(f"error: {escape_control_characters(message)}", err=True)
        raise typer.Exit(ExitCode.BAD_INPUT) from None
    except (OSError, TrainingError, ExecutorError) as error:
        typer.echo(f"error: {escape_control_characters(str(error))}", err=True)
        raise typer.Exit(ExitCode.FAILED) from None
