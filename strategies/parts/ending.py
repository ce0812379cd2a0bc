"""For methods whose sites have work to do while a finished task's images are still there."""

from strategies.continual import ContinualStrategy
from strategies.sites import Exchange

END = Exchange("end", lambda payload: payload, required=True)
"""The learner's ``answer_end`` has the task's final global model."""


class EndingStrategy(ContinualStrategy):
    def after_task(self) -> None:
        self.ask_all(END)
