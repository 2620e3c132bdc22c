import codecs
import runpy
from pathlib import Path

import pytest

from affseg.errors import InputError
from affseg.settings.choices import FIELDS, format_value, parse_choices, read_settings_file

FILE = '[training]\nbatch = 8\noptimiser = "sgd"\npatch = [64, 64]\n\n[augment]\nelastic = false\n'
CURLY = FILE.replace('"sgd"', "\N{LEFT DOUBLE QUOTATION MARK}sgd\N{RIGHT DOUBLE QUOTATION MARK}")
CHOICES = {"training.batch": 8, "training.optimiser": "sgd", "training.patch": (64, 64), "augment.elastic": False}


@pytest.mark.parametrize(
    "content",
    [
        FILE.encode(),
        FILE.encode("utf-8-sig"),
        FILE.encode("utf-16"),
        codecs.BOM_UTF16_BE + FILE.encode("utf-16-be"),
        ("# 0.2 µm\n" + FILE).encode("cp1252"),
        ("# 0.2 µm\n" + CURLY).encode("cp1252"),
        ("# 細胞、核\n" + FILE).encode("shift_jis"),
        ("# veľkosť\n" + CURLY).encode("cp1250"),
        ("# →\n" + FILE.replace(" ", "\N{NO-BREAK SPACE}")).encode(),
        ("# coding: cp1252\n" + CURLY).encode(),
        FILE.replace("\n", "\r\n").encode(),
        FILE.replace("\n", "\r").encode(),
        FILE.upper().encode(),
        FILE.title().encode(),
        FILE.replace(" ", "\N{NO-BREAK SPACE}").encode(),
        CURLY.encode(),
        FILE.replace("[64, 64]", '"64 x 64"').replace("8", '"8"').encode(),
    ],
)
def test_a_file_means_the_same_however_it_was_typed_and_saved(tmp_path, content):
    (tmp_path / "s.toml").write_bytes(content)
    assert read_settings_file(tmp_path / "s.toml") == CHOICES


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("training.bacth = 8", "Did you mean 'training.batch'"),
        ("batch = 8", "Did you mean 'training.batch'"),
        ("[training]\noptimizer = 'sgd'", "Did you mean 'training.optimiser'"),
        ("training.optimiser = 'adamm'", "Did you mean 'adam'"),
        ("augment.elastic = 'flase'", "Did you mean 'false'"),
        ("training.batch = 0", "training.batch cannot be 0"),
        ("training.batch = true", "training.batch cannot be"),
        ("training.batch = 2.5", "training.batch cannot be"),
        ("training.learning_rate = nan", "training.learning_rate cannot be"),
        ("training.patch = 64", "Write it like this"),
        ("training.decay_steps = 8\ntraining.decay-steps = 9", "twice"),
        ("training.batch = 8\ntraining.optimiser = sgd", "training.optimiser = sgd"),
        ("training.learning_rate = 0,001", "0,001"),
    ],
)
def test_a_wrong_key_or_value_is_named_with_a_way_out(tmp_path, text, message):
    (tmp_path / "s.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        read_settings_file(tmp_path / "s.toml")


def test_every_default_can_be_typed_as_it_is_shown():
    defaults = {key: field.default for key, field in FIELDS.items()}
    assert parse_choices({key: format_value(value) for key, value in defaults.items()}) == defaults


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("training.patch", "8X96x96", (8, 96, 96)),
        ("training.patch", "8 96 96", (8, 96, 96)),
        ("training.patch", "[8, 96, 96]", (8, 96, 96)),
        ("network.pooling", "2, 2", ((2, 2),)),
        ("network.pooling", "", ()),
        ("Training.Learning-Rate", "1E-3", 0.001),
        ("augment.zoom", "Off", False),
    ],
)
def test_typed_text_becomes_a_value(key, text, value):
    assert list(parse_choices({key: text}).values()) == [value]


def test_the_reference_page_is_current():
    script = runpy.run_path(Path(__file__).parents[2] / "scripts" / "settings_reference.py")
    page = script["PAGE"].read_text(encoding="utf-8")
    assert page == script["reference"](), "Run: python scripts/settings_reference.py"
