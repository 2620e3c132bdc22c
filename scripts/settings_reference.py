"""Write docs/settings.md from the declarations in `affseg.settings.schema`."""

import itertools
from pathlib import Path
from typing import Literal, get_args, get_origin

from affseg.settings.choices import FIELDS, format_value, has_trait, title_of, unit_of
from affseg.settings.schema import Settings

PAGE = Path(__file__).resolve().parent.parent / "docs" / "settings.md"

INTRODUCTION = """\
<!-- Written by `python scripts/settings_reference.py`. Change the declarations, and run it again. -->
# Settings

Each setting has one key, which is the same in the panel's forms, on the command line, in Python and in a file.

```sh
affseg train project --set training.batch=8 --set training.patch=128x128
affseg train project --settings settings.toml
```

```toml
[training]
batch = 8
patch = [128, 128]

[augment]
elastic = false
```

Later sources win: the defaults, what the project remembers, the file, then `--set` and `--seed`. Letter case does not
matter. Lists have one number for each spatial axis, in the order (z,) y, x. What the window shows as 25% is 0.25
here. The window's [settings](inspector.md#settings) save and load the same file.

A default **from the data** follows from the size of the objects and voxels, or is tuned on the validation data;
`affseg inspect RAW --labels LABELS` shows where it starts. A **fixed** setting cannot change once the network has been
trained: the window then begins a [new run](inspector.md#runs), and the command line refuses.
`predict` and `segment` take only `data.objects_fill` and the `segment.` settings.
"""
TABLE_HEAD = "| Key | In the window | Default | Values | Meaning |\n|---|---|---|---|---|\n"


def reference() -> str:
    parts = [INTRODUCTION]
    for section, keys in itertools.groupby(FIELDS, lambda key: key.partition(".")[0]):
        heading = f"## {Settings.model_fields[section].title}\n\n"
        parts.append(heading + TABLE_HEAD + "".join(map(row, keys)))
    return "\n".join(parts)


def row(key: str) -> str:
    field = FIELDS[key]
    default = "from the data" if has_trait(key, "derived") else f"`{format_value(field.default)}`"
    title = f"{title_of(key)} ({unit_of(key)})" if unit_of(key) else title_of(key)
    meaning = f"{field.description}{' Fixed.' * has_trait(key, 'fixed')}"
    return f"| `{key}` | {title} | {default} | {allowed_values(key)} | {meaning} |\n"


def allowed_values(key: str) -> str:
    field = FIELDS[key]
    if field.annotation is bool:
        return "`true`, `false`"
    if get_origin(field.annotation) is Literal:
        return ", ".join(f"`{option}`" for option in get_args(field.annotation))
    limits = {
        name: getattr(rule, name) for rule in field.metadata for name in ("ge", "gt", "le") if hasattr(rule, name)
    }
    if {"ge", "le"} <= limits.keys():
        return f"{limits['ge']:,.10g} to {limits['le']:,.10g}"
    words = {"ge": "at least", "gt": "above", "le": "at most"}
    stated = ", ".join(f"{words[name]} {limit:,.10g}" for name, limit in limits.items())
    return stated or f"such as `{format_value(field.default)}`"


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8", newline="\n")
