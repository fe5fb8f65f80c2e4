"""Times the shipped scenarios on each device, and checks what `device = "auto"` selects."""

import argparse
import re
import shutil
from dataclasses import replace
from pathlib import Path

import torch

import fedmia
from benchmarks.timing import time_process
from benchmarks.workloads import WORKLOADS
from fedmia.core.process_pool import count_available_cores
from fedmia.execution.executors.choice import ExecutorOptions
from fedmia.planning.plan import plan_study

_SCENARIO_DIRECTORY = Path(__file__).parents[1] / "scenarios"


def time_scenarios(temp_directory: Path, options: argparse.Namespace) -> None:
    """Print the seconds and the peak memory of each scenario that matches `options.only`."""
    paths = {
        str(path.relative_to(_SCENARIO_DIRECTORY).with_suffix("")): path
        for path in sorted(_SCENARIO_DIRECTORY.rglob("*.toml"))
    }
    for count in (256, 1024):
        paths[f"silos-{count}"] = temp_directory / f"silos-{count}.toml"
        text = replace(WORKLOADS["silos"], federations=count).format_scenario()
        paths[f"silos-{count}"].write_text(text)
    devices = options.devices or ["cpu", "cuda"][: 1 + bool(torch.cuda.device_count())]
    overrides = {"trials": options.trials} if options.trials else {}
    core_count = count_available_cores()
    print(f"Whole processes on {core_count} cores: seconds, and GB of all processes together")
    for name, path in paths.items():
        if not re.search(options.only, name):
            continue
        usages = {device: _time_run(path, device, overrides, temp_directory) for device in devices}
        columns = ["{} {:6.1f} s {:4.1f} GB".format(name, *usage) for name, usage in usages.items()]
        if len(devices) > 1:
            plan = plan_study(fedmia.Scenario.from_file(path, overrides), core_count)
            gpus = ExecutorOptions("stacked", "auto", core_count, None).select_gpus(plan)
            selected = "cuda" if gpus else "cpu"
            ratio = usages[selected][0] / min(usages.values())[0]
            columns.append(f"auto selects {selected}: {ratio:.2f}× the faster")
        print(f"{name:28}", *columns, sep="   ", flush=True)


def _time_run(
    path: Path, device: str, overrides: dict[str, int], temp_directory: Path
) -> tuple[float, float]:
    output_directory = temp_directory / "scenario"
    shutil.rmtree(output_directory, ignore_errors=True)
    arguments = ["-m", "fedmia", "run", path, "--out", output_directory, "--device", device]
    arguments += [f"--set={key}={value}" for key, value in overrides.items()]
    return time_process(arguments, temp_directory, measures_memory=True)
