"""Tests the tester: faulty kernels that the fuzzer must catch without being told their faults."""
