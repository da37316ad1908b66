"""Stand-alone scripts: a finding as a program that needs only torch and the kernel."""
