"""Which rule is in force, among the hand-written, the inherited and an implementation's own."""

import pytest

from adbridge import DuplicateError
from adbridge._calls.rule import Rule
from adbridge._calls.rule_table import RuleTable

OWN, HIGHER, WRITTEN = (Rule.of(lambda x, out: None, "a test") for _ in range(3))


def with_defaults():
    return RuleTable("m.f", {("pullback",): OWN, ("pullback", "pullback"): HIGHER})


def test_nothing_is_derived_from_a_hand_written_rule():
    rules = with_defaults()
    of_vjp = rules.of_derivative("pullback")
    assert (rules.find("pullback"), of_vjp.find("pullback")) == (OWN, HIGHER)
    assert rules.has_higher_rules()
    rules.attach("pullback", WRITTEN)
    assert (rules.find("pullback"), of_vjp.find("pullback")) == (WRITTEN, None)
    assert not rules.has_higher_rules()


def test_an_heir_sees_later_rules_and_keeps_its_own():
    parent = with_defaults()
    heir = RuleTable("m.f", inherited=parent)
    before = heir.revision()
    parent.of_derivative("pullback").attach("batching", WRITTEN)
    assert heir.revision() != before
    assert heir.has_batching_rules()
    assert heir.of_derivative("pullback").find("batching") is WRITTEN
    heir.attach("pullback", WRITTEN)
    assert (heir.find("pullback"), parent.find("pullback")) == (WRITTEN, OWN)


def test_messages_name_the_attribute():
    rules = RuleTable("m.f").of_derivative("pushforward")
    assert rules.missing("pushforward").endswith("@f.jvp_op.pushforward.")
    assert rules.missing("pullback").endswith("@f.vjp_op.pullback.")
    rules.attach("pullback", WRITTEN)
    with pytest.raises(DuplicateError, match=r"m\.f\.jvp_op already has a pullback"):
        rules.attach("pullback", OWN)
