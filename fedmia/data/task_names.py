"""The values of `data.task`."""

from typing import Literal, get_args

TaskName = Literal["classification", "regression", "language_model"]
ALL_TASKS: tuple[TaskName, ...] = get_args(TaskName)
LABELED_TASKS: tuple[TaskName, ...] = ("classification", "regression")
