"""`checksame backends`"""

import typer

from checksame.cli.exits import errors_reported
from checksame.cli.options import (
    Device,
    Json,
)
from checksame.report.files import write_json


def backends(device: Device = None, json_path: Json = None) -> None:
    """List the backends, each with its version or the reason why it cannot run here."""
    with errors_reported(json_path, {"backends": []}):
        from checksame.backends.registry import choose_device, load_all, registered
        from checksame.report.findings import aligned

        table = registered()
        roster = load_all(table, choose_device(device))
        loaded = {backend.name: backend for backend in roster.backends}
        rows, entries = [["backend", "what", "here"]], []
        for name, entry in table.items():
            backend, reason = loaded.get(name), roster.unavailable.get(name)
            emulated = backend is not None and backend.contract.emulated
            state = f"unavailable: {reason}" if backend is None else backend.version or "available"
            shown = name if entry.default else f"{name}*"
            rows.append([shown, entry.summary, f"{state} (emulated)" if emulated else state])
            facts = {
                "available": backend is not None,
                "version": backend and backend.version,
                "reason": reason,
            }
            entries.append({"name": name, "default": entry.default, "emulated": emulated, **facts})
        print("\n".join([*aligned(rows), "", "*: runs only when asked for by name"]))
        if json_path is not None:
            write_json(json_path, "pass", {"backends": entries})


def register(app: typer.Typer) -> None:
    app.command()(backends)
