"""Methods and features go together, or do not, as they did in the release that verdicts.json names.

A case is a method with no feature, with one, or with two. Where two features set one key, the second wins. The file
lists the refused cases under the message that they got, and all others were accepted.
"""

import json
from itertools import combinations

import pytest

from can_flower.errors import InputError
from server_app.settings.reading import load_settings
from tests.support import ROOT

RECORD = json.loads((ROOT / "tests/stored/verdicts.json").read_text())
ALLOWED_SINCE = ("but federation.defence compares them.", "but only among at least 3 sites in a round.")
"""The two refusals that the changelog lifts: masks go with the defence, and two sites mask their sum."""


def cases(method):
    """Return the method's cases, each as the names of its features with + between them."""
    sizes = (0, 1, 2) if method in RECORD["methods_with_pairs"] else (0, 1)
    return ["+".join(names) for size in sizes for names in combinations(RECORD["features"], size)]


def recorded(verdict, method):
    """Return the method's cases that got this verdict, each with its message."""
    return {case: message for message, each in RECORD[verdict].items() for case in each.get(method, "").split()}


def refusal(file, method, case):
    """Return the message with which today's code refuses to read these settings, or None."""
    features = [RECORD["features"][name] for name in case.split("+") if name]
    words = " ".join([RECORD["base"], f"method.name={method}", *features]).split()
    overrides = {word.partition("=")[0]: word for word in words}
    try:
        load_settings(str(file), list(overrides.values()), file.parent)
    except InputError as error:
        return str(error)
    return None


@pytest.mark.parametrize("method", RECORD["methods"])
def test_the_same_settings_are_accepted_and_refused(method, tmp_path):
    pytest.importorskip("opendp")
    file = tmp_path / "defaults.yaml"
    file.write_text("{}")
    refused_then = recorded("refused", method)
    # These were refused later than on reading. To refuse them sooner would change no verdict.
    refused_later = recorded("refused_as_the_run_starts", method)
    judged = [case for case in cases(method) if case not in refused_later]

    refused_now = {case: message for case in judged if (message := refusal(file, method, case))}

    assert {case: refused_now[case] for case in refused_now.keys() - refused_then.keys()} == {}, "were accepted"
    accepted_since = {case: refused_then[case] for case in refused_then.keys() - refused_now.keys()}
    unexplained = {case: why for case, why in accepted_since.items() if not any(each in why for each in ALLOWED_SINCE)}
    assert unexplained == {}, "were refused"


def test_no_recorded_case_is_left_out():
    unaccepted = [
        recorded(verdict, method)
        for verdict in ("refused", "refused_as_the_run_starts")
        for method in RECORD["methods"]
    ]

    assert sum(len(cases(method)) for method in RECORD["methods"]) == RECORD["accepted"] + sum(map(len, unaccepted))
