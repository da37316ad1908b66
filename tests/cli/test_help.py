import typer

from checksame.cli.main import app


def options(command=None):
    command = command or typer.main.get_command(app)
    for inner in getattr(command, "commands", {}).values():
        yield from options(inner)
    yield from ((command.name, each) for each in command.params if each.param_type_name == "option")


def test_every_option_has_a_group_and_names_its_value():
    bare = [
        (name, o.opts)
        for name, o in options()
        if not (o.help and o.rich_help_panel and (o.is_flag or o.metavar))
    ]
    assert bare == []


def test_an_option_is_spelt_alike_in_every_command():
    spellings = {}
    for _, option in options():
        short = tuple(flag for flag in option.opts if not flag.startswith("--"))
        spellings.setdefault(option.opts[0], set()).add((short, option.metavar))
    assert {flag: ways for flag, ways in spellings.items() if len(ways) > 1} == {}
    assert spellings["--backend"] == {(("-b",), "NAME")}


def test_no_value_is_named_like_its_option():
    """typer 0.27 would then spell the option as the value: --DEVICE."""
    assert [(name, o.opts) for name, o in options() if str(o.metavar).lower() == o.name] == []
