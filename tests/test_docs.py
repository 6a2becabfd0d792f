import json
import re

from helpers import ROOT
from surefoot.training.folder import MAY_CHANGE
from surefoot.training.settings import Section, Settings


def settings_rows(section, prefix=""):
    for name, field in section.model_fields.items():
        if isinstance(field.default, Section):
            yield from settings_rows(type(field.default), f"{name}.")
        else:
            key, unset = prefix + name, field.default in (None, [], {})
            default = "" if unset else f"`{json.dumps(field.default).strip(chr(34))}`"
            changes = "yes" if key.startswith(MAY_CHANGE) else "no"
            yield f"| `{key}` | {default} | {changes} | {field.description} |"


def test_the_settings_table_is_that_of_the_code():
    assert "\n".join(settings_rows(Settings)) in (ROOT / "docs/settings.md").read_text()


def test_every_link_leads_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page, target)
