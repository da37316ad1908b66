"""The list of kernel families."""

from checksame_kernels.families import sm80, sm90

FAMILIES = (sm80.FAMILY, sm90.FAMILY)  # from the oldest chips and narrowest tiles on
KERNEL_CHOICES = ("auto", *(family.name for family in FAMILIES))
