import json

import pytest

from helpers import cli, flags

pytestmark = pytest.mark.cuda


def test_the_tagger_trains_resumes_and_scores_alike_on_gpu_and_cpu(corpus, tmp_path):
    command = ["train", "--train", corpus / "train.jsonl", "--dev", corpus / "dev.jsonl"]
    for steps in 100, 300:
        done = cli(
            *command, "--out", tmp_path, *flags({"device": "cuda", "train.steps": steps}), "--json"
        )
    f1 = json.loads(done.stdout)["dev"]["f1"]
    assert f1 > 90
    for device, dtype in ("cpu", "fp32"), ("cuda", "fp16"):
        scored = cli(
            "eval", tmp_path, corpus / "dev.jsonl", "--device", device, "--dtype", dtype, "--json"
        )
        assert json.loads(scored.stdout)["f1"] == pytest.approx(f1, abs=0.5)
