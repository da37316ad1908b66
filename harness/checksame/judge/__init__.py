"""The one verdict on an output, and the explanation of a wrong one."""
