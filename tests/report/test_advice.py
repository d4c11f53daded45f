"""Every kind of advice has a sentence, which takes the facts that the source gives it."""

import ast
import inspect
import string

import pytest

from llamafit.advice import Offer, Suggest, Warn
from llamafit.report.offers import OFFERS, SUGGESTIONS
from llamafit.report.warnings import SENTENCES
from tests import support


@pytest.mark.parametrize(
    ("kinds", "sentences"), [(Warn, SENTENCES), (Offer, OFFERS), (Suggest, SUGGESTIONS)]
)
def test_every_kind_has_a_sentence(kinds, sentences):
    assert set(sentences) == set(kinds) and all(sentences.values())


def facts_taken_by(sentence):
    if callable(sentence):
        return set(inspect.signature(sentence).parameters)
    return {field for _, field, _, _ in string.Formatter().parse(sentence) if field}


def kinds_in(node):
    return [
        Warn[each.attr]
        for each in ast.walk(node)
        if isinstance(each, ast.Attribute) and ast.unparse(each.value) == "Warn"
    ]


def warnings_made_in(function):
    """The kind and the names of the facts of each `Advice(Warn.X, ...)`.

    The kind may be one of several, and may come from a local variable."""
    nodes = list(ast.walk(function))
    assigned = {ast.unparse(n.targets[0]): n.value for n in nodes if isinstance(n, ast.Assign)}
    for call in nodes:
        if isinstance(call, ast.Call) and ast.unparse(call.func) == "Advice":
            for kind in kinds_in(assigned.get(ast.unparse(call.args[0]), call.args[0])):
                yield kind, {keyword.arg for keyword in call.keywords} - {"changes", "options"}


def test_every_warning_is_made_with_the_facts_that_its_sentence_takes():
    sources = (path.read_text("utf-8") for path in (support.ROOT / "llamafit").rglob("*.py"))
    statements = [s for text in sources if "Advice(" in text for s in ast.parse(text).body]
    made = [warning for statement in statements for warning in warnings_made_in(statement)]
    assert [(kind, facts) for kind, facts in made if facts != facts_taken_by(SENTENCES[kind])] == []
    assert {kind for kind, _ in made} == set(Warn)
