"""Glob matching in a single pass over the text.

Agents supply patterns as well as text, so a backtracking matcher would let them stall the broker. A pattern is
compiled to a sequence of steps, and the set of reachable steps is a bit mask.
"""

import re

_PATTERN_TOKEN = re.compile(r"(?P<folders>(?<![^/])(?:\*{2,}/)+)|(?P<name>(?<![^/])\*(?![^/]))|\*+|.", re.DOTALL)


class GlobMatcher:
    """A compiled glob. `?` matches one character and `*` any sequence, neither crossing `/`; `**` matches anything.

    As a whole component, `*` requires a character (otherwise `*/*` would match `/etc`), and `**/` may match no
    directory.
    """

    __slots__ = ("_any_char_mask", "_directory_mask", "_end_bit", "_globstar_mask", "_literal_masks", "_star_mask")

    def __init__(self, pattern: str) -> None:
        self._literal_masks: dict[str, int] = {}
        self._any_char_mask = self._star_mask = self._globstar_mask = self._directory_mask = 0
        self._end_bit = 1
        for piece in _PATTERN_TOKEN.finditer(pattern):
            if piece["folders"]:
                self._directory_mask |= self._end_bit
                self._end_bit <<= 1
                steps = ["**", "/"]
            else:
                steps = ["?", "*"] if piece["name"] else [piece[0]]
            for step in steps:
                self._add_step(step)

    def _add_step(self, step: str) -> None:
        if step == "?":
            self._any_char_mask |= self._end_bit
        elif step.startswith("*"):
            self._star_mask |= self._end_bit
            if step != "*":
                self._globstar_mask |= self._end_bit
        else:
            self._literal_masks[step] = self._literal_masks.get(step, 0) | self._end_bit
        self._end_bit <<= 1

    def _skip_optional(self, reached: int) -> int:
        # `**/` is three steps: a fork, which leads both to the `**` and past the `/`.
        forks = reached & self._directory_mask
        reached |= forks << 1 | forks << 3
        return reached | (reached & self._star_mask) << 1

    def matches(self, text: str) -> bool:
        reached = self._skip_optional(1)
        for char in text:
            advance, stay = self._literal_masks.get(char, 0), self._globstar_mask
            if char != "/":
                advance, stay = advance | self._any_char_mask, self._star_mask
            reached = self._skip_optional((reached & advance) << 1 | reached & stay)
            if not reached:
                return False
        return bool(reached & self._end_bit)
