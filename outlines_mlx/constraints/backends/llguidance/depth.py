"""How deep llguidance recurses to compile a Lark grammar.

It follows each rule into the rules that it uses. A few thousand deep, the stack overflows and the
process dies.
"""

import re

# Strings, comments and regexes.
QUOTED = re.compile(r'"(?:[^"\\\n]|\\.)*"|(?://|#).*|/(?:[^/\\]|\\.)+/')
_HEAD = re.compile(r"^[ \t]*[?!]?([\w-]+)[^:|\n]*:", re.MULTILINE)
_NAME = re.compile(r"[\w-]+")


def depth_of(lark: str) -> int:
    _, *parts = _HEAD.split(QUOTED.sub("", lark))
    unseen = dict(zip(parts[::2], parts[1::2], strict=True))
    path, deepest = [iter(["start"])], 0
    while path:
        if name := next((each for each in path[-1] if each in unseen), None):
            deepest = max(deepest, len(path))
            path.append(iter(_NAME.findall(unseen.pop(name))))
        else:
            path.pop()
    return deepest
