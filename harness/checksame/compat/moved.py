"""Where the modules and names of earlier releases are now."""

# Old path: new path, or the path of a stand-in in this package.
MODULES = {
    "checksame.backends.adapters.flashinfer_decode": "checksame.compat.flashinfer_decode",
    "checksame.checks.crew": "checksame.running.pool",
    "checksame.checks.known": "checksame.running.known",
    "checksame.dumps.error_map": "checksame.dumps.compare.error_map",
    "checksame.dumps.formats": "checksame.dumps.read.formats",
    "checksame.dumps.pairing": "checksame.dumps.pair.pairing",
    "checksame.dumps.producers": "checksame.dumps.read.producers",
    "checksame.dumps.producers.general": "checksame.dumps.read.producers.general",
    "checksame.dumps.shapes": "checksame.dumps.pair.shapes",
    "checksame.explain": "checksame.compat.explain",
    "checksame.explain.script": "checksame.compat.script",
    "checksame.fuzz.extremes": "checksame.fuzz.draw.extremes",
    "checksame.problem.tensors": "checksame.basics.tensors",
    "checksame.report.bench_table": "checksame.report.bench.table",
    "checksame.report.diff_terminal": "checksame.report.diff.terminal",
    "checksame.report.html_diff": "checksame.report.diff.page",
}

# For a module that exists today, under today's path: each name that has left it, and its "module:name" now.
NAMES: dict[str, dict[str, str]] = {
    "checksame.problem.case": {
        "FEATURES": "checksame.compat.first_features:FEATURES",
        "OPTIONS": "checksame.compat.first_features:OPTIONS",
    },
    "checksame.reference": {
        "Options": "checksame.compat.options:Options",
        "attend": "checksame.compat.options:attend",
    },
    "checksame.checks": {
        "IsolatedRunner": "checksame.running.isolation:IsolatedRunner",
        "Runner": "checksame.running.runner:Runner",
    },
}
