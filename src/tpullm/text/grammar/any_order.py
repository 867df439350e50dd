"""Rules for an object's members in any order, whose size is linear in the number of members.

llguidance gives a rule a parameter of 64 bits, and expands the rule only for the values that a text reaches.
Here a bit says that a member has been written, and the last eight count the optional members.
"""

from collections.abc import Sequence

from tpullm.text.grammar.lark import Prerequisite, Rules

MAX_TRACKED = 56

_COUNTER, _MAX_COUNT = f"[{MAX_TRACKED}:64]", 255
# With the condition "true", llguidance may inline a rule and lose what it does to the parameter.
_ALWAYS = f"%if ge({_COUNTER}, 0)"


def any_order(
    rules: Rules,
    comma: str,
    required: Sequence[str],
    optional: Sequence[str],
    repeatable: Sequence[str] = (),
    fewest: int = 0,
    most: int | None = None,
) -> str:
    """A rule for one or more members. `fewest` and `most` bound the number of those that are not required.

    Members after the first MAX_TRACKED may be left out or repeated.
    """
    first, rest, counted = rules.rule(), rules.rule(), rules.rule()
    num_tracked = min(MAX_TRACKED, len(required) + len(optional))
    for bit, member in enumerate([*required, *optional, *repeatable]):
        is_counted = bit >= len(required)
        if bit < num_tracked:
            written, then = 1 << bit, [f"{rest}::set_bit({bit})", f"%if bit_clear({bit})"]
        else:
            written, then = 0, [f"{rest}::_", _ALWAYS]
        rules.branches[first].append([member, f"{rest}::{written + (is_counted << MAX_TRACKED):#x}"])
        rules.branches[counted if is_counted else rest].append([comma, member, *then])

    has_room = _ALWAYS if most is None or most > _MAX_COUNT else f"%if lt({_COUNTER}, {most})"
    is_whole = f"ge({_COUNTER}, {min(fewest, _MAX_COUNT)})"
    if required:
        is_whole = f"and({is_whole}, is_ones([0:{min(len(required), MAX_TRACKED)}]))"
    rules.branches[rest] += [[f"{counted}::incr({_COUNTER})", has_room], ['""', f"%if {is_whole}"]]
    needed = [*required, counted] if fewest else required
    return rules.rule([*map(Prerequisite, needed), first])
