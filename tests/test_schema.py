from dataclasses import dataclass

import pytest

from checksame import ChecksameError
from checksame.schema import Schema, read_toml


@dataclass(frozen=True)
class Inner:
    size: int = 1


@dataclass(frozen=True)
class Outer:
    shape: bool | tuple[int, ...] | tuple[tuple[int, int], ...] = False
    slopes: bool | tuple[float, ...] = False
    inner: Inner | None = None
    many: tuple[Inner, ...] = ()


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        ("shape", True, True),
        ("shape", [-1, 0], (-1, 0)),
        ("shape", [[1, 2], [3, 4]], ((1, 2), (3, 4))),
        ("slopes", [1, 0.5], (1.0, 0.5)),
        ("slopes", 0.5, (0.5,)),
        ("inner", True, Inner()),
        ("inner", False, None),
        ("many", [{}, {"Size": 2}], (Inner(), Inner(2))),
    ],
)
def test_a_value_takes_the_first_type_that_fits(key, written, value):
    assert repr(Schema().fields(Outer, {key: written})) == repr({key: value})


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (
            {"shape": [[1, 2, 3]]},
            "whole numbers, or a list of lists of 2 whole numbers, not",
        ),
        ({"slopes": [True]}, "slopes must be true or false, or a list of numbers"),
        ({"slopes": [10**400]}, r"slopes\[0\] is too large"),
        ({"many": [{}, {"size": "2"}]}, r"many\[1\].size must be a whole number, not '2'"),
        ({"inner": {"sise": 2}}, "inner has no key 'sise'; did you mean 'size'"),
    ],
)
def test_a_mistake_is_named_with_its_path(table, message):
    with pytest.raises(ChecksameError, match=message):
        Schema().fields(Outer, table)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a = " + "[" * 5000, "32 deep"),
        ("a." * 5000 + "a = 1", "32 deep"),
        ("a = " + "1" * 5000, "not valid TOML"),
    ],
    ids=["lists", "tables", "digits"],
)
def test_what_is_too_deep_or_too_long_is_refused(tmp_path, text, message):
    (tmp_path / "a.toml").write_text(text)
    with pytest.raises(ChecksameError, match=message):
        read_toml(tmp_path / "a.toml")
