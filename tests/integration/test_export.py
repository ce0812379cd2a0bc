import numpy as np
import onnxruntime
import torch
from torch import nn

from can_flower.config import Preprocessing
from can_flower.models.export import export_onnx
from can_flower.models.predictor import Predictor
from tests.support.stand_ins import without_head


def test_onnx_sees_the_very_pixels_that_predict_sees(tmp_path):
    # Each pixel is a class, so that one level in one pixel changes its probability by 1.5%.
    predictor = Predictor(without_head(nn.Flatten()), [], Preprocessing(image_size=32)).eval()
    export_onnx(predictor, tmp_path / "model.onnx")
    session, random = onnxruntime.InferenceSession(tmp_path / "model.onnx"), np.random.default_rng(0)

    for height, width in [(1, 1), (8, 8), (16, 16), (28, 28), (5, 31), (32, 12), (32, 32), (20, 50), (90, 75)]:
        images = random.integers(0, 256, (2, height, width, 3), dtype=np.uint8)
        (exported,) = session.run(None, {"images": images})

        np.testing.assert_allclose(exported, predictor(torch.from_numpy(images)), rtol=1e-3)
