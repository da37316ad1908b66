"""Plants each fault of examples/real_model.py in each layer's real calls, and counts what replay says.

    python benchmarks/replay_faults.py [--repeat N]

Also runs a right kernel with 16-bit scores, which must never be called wrong. Needs transformers.
"""

import argparse
import runpy
import tempfile
from collections import Counter
from pathlib import Path

import torch

import checksame

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples/real_model.py"))
CAUSES = {
    "dropped_key": "leaves out the newest key",
    "wrong_scale": "used scale",
    "swapped_page": "swaps page",
}


def narrow_scores(batch: checksame.Batch) -> torch.Tensor:
    """Rounds where transformers' eager attention does."""
    q = batch.q.transpose(0, 1).float()
    k, v = (x.repeat_interleave(batch.case.group, 1).transpose(0, 1).float() for x in batch.unpaged())
    scores = ((q @ k.mT).to(batch.dtype) * batch.sm_scale).float()
    hidden = torch.ones(scores.shape[1:], dtype=torch.bool).triu(k.shape[1] - q.shape[1] + 1)
    weights = scores.masked_fill(hidden, -torch.inf).softmax(-1).to(batch.dtype)
    return (weights.float() @ v).to(batch.dtype).transpose(0, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeat", type=int, default=1, help="the prompt, so many times over")
    repeat = parser.parse_args().repeat
    model, ids = EXAMPLE["load"]()
    kernels = [narrow_scores, *EXAMPLE["FAULTS"].values()]
    with tempfile.TemporaryDirectory() as folder:
        EXAMPLE["run"](model, ids.repeat(1, repeat), Path(folder), "torch")
        report = checksame.replay(folder, backends=kernels, details=1000)
    print(f"{len(report.calls)} calls; the last is {report.calls[-1].judgements['dumped'].call}")
    for name in ("dumped", *report.backends):
        judged = [call.judgements[name] for call in report.calls]
        others = Counter(
            found.cause for found in judged if found.faulty and CAUSES.get(name, "?") not in found.cause
        )
        print(f"{name}: {report.counts(name)}; named otherwise: {dict(others)}")


if __name__ == "__main__":
    main()
