"""The loss, membership signal and utility of each prediction task."""

from fedmia.data.table import Table
from fedmia.tasks.base import Task
from fedmia.tasks.classification import Classification
from fedmia.tasks.language_model import LanguageModel
from fedmia.tasks.regression import Regression

__all__ = ["Task", "create_task"]


def create_task(table: Table) -> Task:
    """Return the task of predicting `table`'s label."""
    if table.task == "regression":
        return Regression(table.target_scale)
    if table.task == "language_model":
        return LanguageModel(table.features.shape[1] - 1)
    return Classification(len(table.classes))
