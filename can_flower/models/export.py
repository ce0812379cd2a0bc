"""A predictor as an ONNX file that runs without this package."""

import json
import logging
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor, nn

from can_flower.errors import InputError
from can_flower.models.predictor import Predictor


def export_onnx(predictor: Predictor, path: Path, *, unknown: bool = False) -> list[Path]:
    """Write the predictor as ONNX, and return the files.

    Its input ``images`` is uint8, images × height × width × 3, of any size. Its output is ``probabilities``, and with
    ``unknown`` also ``novelty`` and ``unknown``. Weights too large for one ONNX file go beside it, into ``NAME.data``.
    """
    exported = ExportedPredictor(predictor, predictor.threshold if unknown else None).eval()
    example = torch.zeros(2, predictor.image_size + 3, predictor.image_size + 5, 3, dtype=torch.uint8)
    for logger in ("torch.onnx", "onnxscript"):
        logging.getLogger(logger).setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            program = torch.onnx.export(
                exported,
                (example,),
                input_names=["images"],
                output_names=["probabilities", "novelty", "unknown"][: 3 if unknown else 1],
                dynamic_shapes=[{0: "images", 1: "height", 2: "width"}],
                opset_version=18,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise InputError(f"torch cannot write this backbone (model.name) as ONNX: {cause[:300]}") from None
    assert program
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, with the paths of the exporting machine.
    program.model.metadata_props["classes"] = json.dumps(predictor.classes, ensure_ascii=False)
    program.model.metadata_props["image_size"] = str(predictor.image_size)
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=path.parent, prefix=".") as folder:
        program.save(Path(folder, path.name))
        written = [path.with_name(file.name) for file in sorted(Path(folder).iterdir(), reverse=True)]
        for file in written:
            Path(folder, file.name).replace(file)
    return written


class ExportedPredictor(nn.Module):
    """The predictor, with a resize that ONNX can express."""

    def __init__(self, predictor: Predictor, threshold: float | None) -> None:
        super().__init__()
        self.predictor, self.threshold = predictor, threshold

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        probabilities, novelty = self.predictor.answers(resize_by_products(images, self.predictor.image_size))
        return (probabilities,) if self.threshold is None else (probabilities, novelty, novelty > self.threshold)


def resize_by_products(pixels: Tensor, size: int) -> Tensor:
    """Resize 8-bit images as ``pictures.resize`` does, by matrix products. ONNX's own resize is often off by one.

    This is exact unless a side shrinks more than fourfold. Then a few pixels in 10,000 are off by one.
    """
    levels = pixels.permute(0, 3, 1, 2).float()
    levels = (levels @ _resize_weights(levels.shape[3], size) + 0.5).floor()
    levels = (_resize_weights(levels.shape[2], size).T @ levels + 0.5).floor()
    return levels.permute(0, 2, 3, 1)


def _resize_weights(length: int, size: int) -> Tensor:
    """Triangular weights, length × size, rounded as torch rounds them: to the finest step that fits 15 bits."""
    sources, targets = (torch.arange(count, dtype=torch.float64) + 0.5 for count in (length, size))
    scale = (sources[-1] + 0.5) / size
    weights = (1 - (sources[:, None] - targets * scale).abs() / scale.clamp(min=1)).clamp(min=0)
    weights = weights / weights.sum(0)
    steps = 2.0 ** torch.arange(1, 23, dtype=torch.float64)
    finest = (steps * (weights.max() * steps + 0.5 < 2**15)).max()
    return ((weights * finest + 0.5).floor() / finest).float()
