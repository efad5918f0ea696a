"""Runs the command line in this process."""

import json
import shlex

from click.testing import CliRunner

from qpool._cli import main


def qpool_run(line, status=0):
    result = CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def qpool_json(line, status=0):
    return json.loads(qpool_run(f"{line} --json", status).stdout)


def qpool_error(line):
    return qpool_run(line, 2).stderr
