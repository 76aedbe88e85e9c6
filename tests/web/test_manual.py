"""The examples in the pages on queries, the API, dashboards and Contrail, run as they stand."""

import os
import re
import subprocess
import tomllib

import msgspec

from pbtwist.config.api import ApiSettings
from pbtwist.config.settings import load_config
from testbed.collector import wait_for
from tests.support import ROOT

PAGES = "".join(
    (ROOT / "docs" / f"{name}.md").read_text() for name in ("queries", "api", "dashboards", "from-contrail")
)


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def test_the_commands_give_answers(start):
    collector = start()
    collector.cli("demo", "--to", f"127.0.0.1:{collector.port}", "--count", 0, "--history", 120).check_returncode()
    collector.settle(300)
    wait_for(lambda: collector.query("queues", "COUNT(*)"), "rows")
    env = os.environ | {"PBTWIST_API": collector.api, "PATH": f"{collector.bin}:{os.environ['PATH']}"}
    commands = re.split(r"^(?=pbtwist|curl)", "".join(blocks(PAGES, "sh")), flags=re.MULTILINE)[1:]
    assert len(commands) > 10
    for command in commands:
        script = command.replace("http://127.0.0.1:8081", collector.api)
        result = subprocess.run(["bash", "-ec", script], cwd=collector.folder, env=env, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        assert re.search(r"ams|Wrote [1-9]|demo\.Router|xe-", result.stdout + result.stderr), command


def test_the_settings_are_real(tmp_path):
    (example,) = blocks(PAGES, "toml")
    (tmp_path / "example.toml").write_text(example)
    assert load_config(tmp_path / "example.toml").api.token_file == tmp_path / "api.token"
    documented = {*tomllib.loads(example)["api"], *re.findall(r"\| `(\w+)` \|$", PAGES, re.MULTILINE)}
    assert documented >= {field.name for field in msgspec.structs.fields(ApiSettings)}
