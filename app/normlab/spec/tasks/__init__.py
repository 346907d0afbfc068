"""What a network's outputs mean. A task owns its loss, its scores, its baseline and its predictions."""

from normlab.spec.tasks.base import TASKS, Task, task_of
from normlab.spec.tasks.classification import Classification
from normlab.spec.tasks.regression import Regression
from normlab.spec.tasks.sequences import Forecast, Text

__all__ = ["TASKS", "Classification", "Forecast", "Regression", "Task", "Text", "task_of"]
