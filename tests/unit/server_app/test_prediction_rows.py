import csv
import io

from torch import nn

from can_flower.config import Preprocessing
from can_flower.models.predictor import Predictor
from server_app.reports.predictions import write_predictions
from tests import support
from tests.support.stand_ins import without_head


def test_a_line_break_in_a_name_stays_in_its_row(tmp_path):
    names = ["a\nb", "a\r\nb", "a\rb", 'a"b', "ab\r"]
    for name in names:
        support.write_class(tmp_path / name, support.pictures("red", 1))
    brightest_channel = without_head(nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()))
    predictor, output = Predictor(brightest_channel, ["r\red", "green", "blue"], Preprocessing()), io.StringIO()

    write_predictions(predictor, [tmp_path], output)

    _, *rows = csv.reader(io.StringIO(output.getvalue(), newline=""))
    assert [row[:2] for row in rows] == [[f"{tmp_path}/{name}/000.png", "r\red"] for name in names]
    assert output.getvalue().startswith("path,class,probability\n")
