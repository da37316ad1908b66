"""One module a command. Each has `register(app)`, and imports torch only inside the command."""
