"""What the kernels raise, beside a plain ValueError for a bad argument."""


class PageTableError(ValueError):
    """A page table contradicts itself or the pool."""


class PlanError(ValueError):
    """A run has no valid plan, or a plan does not suit a captured graph."""


class CapacityError(PlanError):
    """A batch does not fit buffers that cannot grow."""


class BuildError(RuntimeError):
    """A compiler is missing, or refused a kernel."""


class LaunchError(RuntimeError):
    """The driver or the emulator refused a launch."""
