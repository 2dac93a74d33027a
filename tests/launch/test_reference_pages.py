"""The reference tables in docs/ are the ones that the code declares."""

import pytest

from hpcdl.common import settings
from hpcdl.horovodrun import variables

from support import ROOT


def settings_table():
    rows = ["| Variable | Takes | Default | Meaning |", "|---|---|---|---|"]
    for setting in settings.ALL:
        names = ", ".join(f"`{name}`" for name in setting.variables)
        rows.append(f"| {names} | {setting.kind.takes} | {setting.default} | {setting.meaning} |")
    return "\n".join(rows)


def horovod_table():
    rows = ["| `HOROVOD_` + | Flags | Config key | In hpcdl |", "|---|---|---|---|"]
    for verdict, group in variables.GROUPS.items():
        for variable in group:
            flags = ", ".join(f"`{flag}`" for flag in variable.flags + variable.off_flags)
            key = f"`{variable.config_key}`" if variable.config_key else ""
            said = verdict if variable is group[0] else "Likewise."
            rows.append(f"| `{variable.name}` | {flags} | {key} | {said} |")
    return "\n".join(rows)


@pytest.mark.parametrize(
    ("page", "make_table"), [("settings", settings_table), ("horovodrun", horovod_table)]
)
def test_the_page_has_the_current_table(page, make_table):
    table = make_table()
    text = (ROOT / "docs" / f"{page}.md").read_text()
    assert f"\n\n{table}\n\n" in text + "\n", f"put this into docs/{page}.md:\n{table}"


def test_every_horovod_alias_is_listed_as_used():
    aliased = {setting for setting in settings.ALL if setting.horovod_name}
    assert aliased == {variable.setting for variable in variables.ALL if variable.setting}
