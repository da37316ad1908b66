"""Times backends on the benchmark grid or on any case."""
