import pytest
from hypothesis import given
from hypothesis import strategies as st

from rl4llm.errors import UsageError
from rl4llm.trainers.config_values import coerce, read_yaml, show


@pytest.mark.parametrize(
    ("value", "annotation", "expected"),
    [
        ("1e-4", float, 1e-4),
        ("1E-4", float | None, 1e-4),
        (" 0.04 ", float, 0.04),
        (".5", float, 0.5),
        (1, float, 1.0),
        ("8", int, 8),
        (8.0, int | None, 8),
        ("2e3", int, 2000),
        ("True", bool, True),
        ("no", bool, False),
        (0, bool, False),
        ("None", float | None, None),
        (None, str, "none"),
        ("None", str, "none"),
        (False, str, False),
        ("auto", int | str | None, "auto"),
        ("64", int | str | None, 64),
        (["1e-1", 2], list[float] | None, [0.1, 2.0]),
        ("1, 0.5", list[float], [1.0, 0.5]),
        ("[sigmoid,sft]", list[str], ["sigmoid", "sft"]),
        ("ipo", list[str], ["ipo"]),
        ("ipo", str | list[str], "ipo"),
        ((-1, 1), tuple[float, float] | None, [-1.0, 1.0]),
    ],
)
def test_values_take_the_options_type(value, annotation, expected):
    assert repr(coerce("option", value, annotation)) == repr(expected)


@given(st.floats(allow_nan=False, allow_infinity=False), st.sampled_from(["{!r}", "{:.17e}", "{:.17E}"]))
def test_any_spelling_of_a_number_is_that_number(number, spelling):
    assert coerce("beta", spelling.format(number), float) == number


@pytest.mark.parametrize(
    ("value", "annotation", "message"),
    [
        ("0,04", float, "decimals with a point"),
        ("2,048", int, "no thousands separator"),
        ("a lot", float, "must be a number"),
        (float("nan"), float, "must be a number"),
        (True, float, "must be a number"),
        (None, float, "must be a number"),
        ("1_.5", float, "must be a number"),
        (2.5, int, "whole number"),
        ("maybe", bool, "true or false"),
        ([1], float, "must be a number"),
    ],
)
def test_a_wrong_value_names_its_option(value, annotation, message):
    with pytest.raises(UsageError, match=f"beta .*{message}"):
        coerce("beta", value, annotation)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"beta: 0.1\nseed: 1\nbeta: 0.2\n", "line 3.*beta was given another value on line 1"),
        (b"kwargs:\n\ta: 1\n", "line 2.*not tabs"),
        (b"beta: [0.1\n", "not valid YAML"),
        (b"beta: !!python/object/apply:os.getcwd []\n", "line 1"),
        (b"```yaml\nbeta: 0.1\n```\n", "remove the ``` lines"),
        (b"beta:0.1\nseed: 1\n", "space after the colon"),
        (b"seed: 1\nbeta:0.1\nepsilon: 1\n", "space after the colon"),
        (b"beta=0.1\n", "key: value"),
        (b"# nothing\n", "holds no options"),
        (b"run_name: 2026-13-45\n", "not valid YAML"),
    ],
)
def test_a_broken_file_names_the_cause(tmp_path, content, message):
    (tmp_path / "recipe.yaml").write_bytes(content)
    with pytest.raises(UsageError, match=message):
        read_yaml(tmp_path / "recipe.yaml")


def test_a_key_repeated_with_the_same_value_is_no_ambiguity(tmp_path):
    (tmp_path / "recipe.yaml").write_text("beta: 0.1\nbeta: 0.1\n")
    assert read_yaml(tmp_path / "recipe.yaml") == {"beta": 0.1}


def test_credentials_stay_out_of_reports():
    shown = show("hub_token", "hf_x") + show("model_init_kwargs", {"token": "hf_x", "revision": "main"})
    assert "hf_x" not in shown + show("logger.wandb.key", "hf_x")
    assert "main" in shown
