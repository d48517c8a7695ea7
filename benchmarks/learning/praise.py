"""A reward that needs no model: 1 for a continuation with a word of praise, else 0."""

import re

PRAISE = re.compile(r"\b(good|great|best|beautiful|wonderful|fun|love|nice|interesting|amazing|well|very)\b", re.I)


def praises(completions, **_):
    return [float(bool(PRAISE.search(completion))) for completion in completions]
