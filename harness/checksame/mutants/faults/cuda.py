"""Edits of our CUDA source, which run emulated on a CPU."""

from checksame.mutants.edited import Edit, Edited
from checksame.mutants.kinds import Kind, mutant


@mutant(Kind.EMPTY)
class CudaMinusInfinityPeak(Edited):
    """Subtracts a row maximum of -inf from scores of -inf."""

    edits = (Edit("common/softmax.cuh", "peak == minus_infinity() ? 0.f : peak", "peak"),)


@mutant(Kind.MASK)
class CudaWindowOneWider(Edited):
    """The window is one key too wide for all but the first query of a tile."""

    edits = (Edit("common/work.cuh", "position - p.window_left", "position - p.window_left - 1"),)


@mutant(Kind.MASK)
class CudaMaskSkippedOneEarly(Edited):
    """Skips the mask for a block of keys in which only the last is hidden."""

    edits = (Edit("sm80/masks.cuh", "kWarpKeys - 1 > ranges[0].last", "kWarpKeys - 2 > ranges[0].last"),)


@mutant(Kind.CAPACITY)
class CudaPageIdIn16Bits(Edited):
    """Keeps page ids in 16 bits."""

    edits = (Edit("common/work.cuh", "high << 32 | low", "high ? high << 32 | low : low & 0xffff"),)


@mutant(Kind.EXTREME)
class CudaPeakStartsAtZero(Edited):
    """The running maximum starts at 0, not at -inf."""

    edits = (
        Edit("common/softmax.cuh", "peak[2] = {minus_infinity(), minus_infinity()}", "peak[2] = {0.f, 0.f}"),
    )


@mutant(Kind.STALE)
class CudaCounterNotReset(Edited):
    """The counter of finished splits does not wrap to 0 for the next run."""

    edits = (
        Edit(
            "common/partials.cuh",
            "count_arrival(counter, work.splits - 1)",
            "count_arrival(counter, work.splits)",
        ),
    )


@mutant(Kind.STALE)
class CudaReplayHasCapturedGrid(Edited):
    """A block runs only its first work item, so a replay drops work beyond the captured grid."""

    edits = (Edit("sm80/attention.cu", "ticket += gridDim.x", "ticket = tickets"),)


@mutant(Kind.UNUSED)
class CudaLoadsWholeLastPage(Edited):
    """Loads the unused slots of the last page, and relies on their weight of 0."""

    edits = (
        Edit(
            "sm80/loads.cuh", ": key < work.key_end", ": key - key % p.paging.page_size.value < work.key_end"
        ),
    )


@mutant(Kind.SHAPE)
class CudaTileStartsWithGroup(Edited):
    """Takes each tile to start with the first head of a group."""

    edits = (
        Edit(
            "common/work.cuh", "work.first_row + row", "work.first_row - work.first_row % p.group.value + row"
        ),
    )


@mutant(Kind.DROPPED)
class CudaOutScaleIgnored(Edited):
    """Ignores the scale of an fp8 output."""

    edits = (Edit("common/partials.cuh", " * p.out_scale", ""),)


@mutant(Kind.RACE)
class CudaMissingWait(Edited):
    """From the seventh step on, does not wait for the step's copies."""

    edits = (
        Edit(
            "sm80/attention.cu",
            "wait_copies<kStages - 2>();",
            "step < 6 ? wait_copies<kStages - 2>() : wait_copies<kStages - 1>();",
        ),
    )


@mutant(Kind.SPLIT)
class CudaMergesFourSplits(Edited):
    """Merges no more than four splits."""

    edits = (Edit("common/partials.cuh", "begin + i >= splits", "begin + i >= min(splits, 4)"),)


@mutant(Kind.STRIDE)
class CudaAppendAssumesDenseRows(Edited):
    """The append takes the new tokens to be contiguous."""

    edits = (Edit("sm80/append.cu", "token * rows.token_stride", "token * p.heads * dim * 2"),)


@mutant(Kind.STRIDE)
class CudaRopeTakesKeysStrideFromQueries(Edited):
    """RoPE in place steps from token to token of K as far as in Q."""

    # It wraps round at K's end. Emulated, a write past that would corrupt the heap of the harness itself.
    _token = "blockIdx.x * p.q.token_stride / (rows.token_stride ? rows.token_stride : 1) % gridDim.x"
    edits = (Edit("sm80/rope.cu", "blockIdx.x * rows.token_stride", f"{_token} * rows.token_stride"),)


@mutant(Kind.LSE)
class CudaMergeWeighsInBase2(Edited):
    """The public merge takes natural logarithms for those of base 2."""

    edits = (Edit("sm80/merge.cu", "(lses[i] - base) * kLog2E", "lses[i] - base"),)
