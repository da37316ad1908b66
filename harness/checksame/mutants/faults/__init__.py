"""The mutants. Each is a class that changes one step of a right kernel; its docstring says how."""
