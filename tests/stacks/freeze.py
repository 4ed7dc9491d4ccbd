"""``python -m tests.stacks.freeze NAME`` saves small models with this Python's libraries, for the other stacks.

The answers beside them come from each model's own library. A stack's folder never changes once it is there.
"""

import json
import sys
import tempfile
from pathlib import Path

import lightgbm
import numpy as np
import torch
import transformers
import xgboost

import zoo_spark_serving as zs
from tests.models.kinds.tiny_transformers import tiny_bert

SAVED = Path(__file__).with_name("saved")
RANDOM = np.random.default_rng(0)


class Sequences(torch.nn.Module):
    """Has parameters, buffers, a constant and a free axis."""

    def __init__(self):
        super().__init__()
        self.convolution, self.norm = torch.nn.Conv1d(2, 3, 1), torch.nn.BatchNorm1d(3)
        self.norm.running_mean += 0.25
        self.scale = torch.tensor([1.0, 2, 3])

    def forward(self, x):
        pooled = self.norm(self.convolution(x)).mean(2) * self.scale
        return {"scores": pooled.softmax(1), "best": pooled.argmax(1)}


@torch.no_grad()
def module():
    model, rows = Sequences().eval(), [RANDOM.normal(size=(2, n)).round(2).tolist() for n in (2, 5, 9)]
    answers = [{name: t[0].tolist() for name, t in model(torch.tensor([row])).items()} for row in rows]
    return zs.Scorer(model, inputs={"x": zs.TensorSpec("float32", (2, None))}), rows, answers


@torch.no_grad()
def text():
    folder, rows = tiny_bert(Path(tempfile.mkdtemp())), ["it was a dull film"]
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(rows, return_tensors="pt")
    return zs.Scorer(folder), rows, transformers.AutoModel.from_pretrained(folder)(**tokens)[0].tolist()


def trees(model):
    x = RANDOM.normal(size=(100, 2)).round(2)
    model.fit(x, x[:, 0] * 3 + x[:, 1])
    return zs.Scorer(getattr(model, "booster_", model)), x[:3].tolist(), model.predict(x[:3]).tolist()


def main(name):
    torch.manual_seed(0)
    made = {
        "module": module(),
        "text": text(),
        "xgboost": trees(xgboost.XGBRegressor(n_estimators=2, max_depth=2)),
        "lightgbm": trees(lightgbm.LGBMRegressor(n_estimators=2, verbose=-1)),
    }
    for kind, (scorer, *_) in made.items():
        scorer.save(SAVED / name / kind)
    answers = {kind: {"rows": rows, "answers": answers} for kind, (_, rows, answers) in made.items()}
    (SAVED / name / "answers.json").write_text(json.dumps(answers) + "\n")


if __name__ == "__main__":
    main(sys.argv[1])
