"""A method that trains nothing: it takes each task's backbone from a finished run, and solves a Gaussian head.

The head never feeds back into training, so this gives the very model of the same run with
``method.head=gaussian``, in seconds. The accuracy benchmark uses it to compare heads.
"""

from pathlib import Path

from can_flower import load_model
from can_flower.methods.table import METHODS
from server_app.methods import Method
from strategies.continual import ContinualStrategy
from strategies.methods.can import CanOptions


class Reheaded(ContinualStrategy):
    class Options(CanOptions):
        source: Path = Path()

    options: Options

    @property
    def rounds(self) -> int:
        return 0

    def before_task(self) -> None:
        trained = load_model(self.options.source / "tasks" / str(self.task.index + 1))
        self.model.load(trained.model.state_dict())


METHOD = Method(strategy=Reheaded, defaults=METHODS["can-plus"].defaults)
