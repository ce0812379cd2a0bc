"""What a run knows of its model beyond the model file. Importing this does not import torch."""

from pydantic import BaseModel

from can_flower.config import DataSettings
from can_flower.messages.envelope import Digest

MODEL_FILE = "model.safetensors"


class Edition(BaseModel):
    """When a model was made, and how its classes relate to the labels in the sites' folders and ledgers."""

    time: str
    """In ISO 8601."""
    run: str = ""
    data: DataSettings = DataSettings(source="folders")
    """How the run reads a folder."""
    aliases: dict[str, str] = {}
    """Each name that a class once had, and its name now."""
    labels: list[str] = []
    """The class that each label in a ledger stands for now."""
    ledgers: list[Digest] = []
    """The revisions of the sites' ledgers that the model agrees with."""
