"""Says what a kernel did instead of attention: by hypotheses on its output, and by running it again."""

from checksame.judge.explain.evidence import Evidence, Explanation, Paging, SeenKeys
from checksame.judge.explain.finding import explain
from checksame.judge.explain.search import explain_tensors

__all__ = ["Evidence", "Explanation", "Paging", "SeenKeys", "explain", "explain_tensors"]
