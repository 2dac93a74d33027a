"""The reference tables in docs/ are the ones that the code declares."""

import pytest

from hpcdl.common import settings
from hpcdl.horovodrun import variables

from support import ROOT


@pytest.mark.parametrize(("page", "module"), [("settings", settings), ("horovodrun", variables)])
def test_the_page_has_the_current_table(page, module):
    table = module.reference_table()
    text = (ROOT / "docs" / f"{page}.md").read_text()
    assert f"\n\n{table}\n\n" in text + "\n", f"put this into docs/{page}.md:\n{table}"


def test_every_horovod_alias_is_listed_as_used():
    aliased = {setting for setting in settings.ALL if setting.horovod_name}
    assert aliased == {variable.setting for variable in variables.ALL if variable.setting}
