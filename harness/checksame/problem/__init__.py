"""Cases, and the tensors that they stand for."""

from checksame.problem.batch import Batch
from checksame.problem.case import Case, CaseError, Request, Rope, Serving, Step
from checksame.problem.values import Tokens

__all__ = ["Batch", "Case", "CaseError", "Request", "Rope", "Serving", "Step", "Tokens"]
