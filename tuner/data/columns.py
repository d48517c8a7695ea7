"""Work out which of a row's columns hold what."""

import re
from difflib import get_close_matches
from functools import lru_cache

from tuner.data.rows import BadRow
from tuner.errors import InputError
from tuner.recipe.schema import Columns

# Our name for a column, and the names that it is recognised by. Those with none are read only when mapped.
ALIASES: dict[str, tuple[str, ...]] = {
    "messages": ("messages", "conversations", "conversation", "chat", "dialogue", "dialog"),
    "prompt": ("prompt", "instruction", "question", "query", "problem", "user", "human"),
    "completion": ("completion", "output", "response", "answer", "solution", "target", "assistant"),
    "chosen": ("chosen", "chosenresponse", "responsechosen", "preferred"),
    "rejected": ("rejected", "rejectedresponse", "responserejected", "dispreferred"),
    "text": ("text", "content", "document", "sentence"),
    "input": ("input", "context"),
    "system": ("system", "systemprompt"),
    "history": ("history",),
    "tools": ("tools", "functions"),
    "label": ("label", "ktotag"),
    "margin": ("margin",),
    "score_chosen": (),
    "score_rejected": (),
}
OPTIONAL = ("input", "system", "history", "tools", "margin")

Layout = dict[str, str]  # our names to the file's


def fold_name(name: str) -> str:
    """Make `System Prompt`, `systemPrompt` and `system_prompt` one name."""
    return re.sub(r"[\s_\ufeff-]", "", name).casefold()


def is_known(name: str) -> bool:
    return any(fold_name(name) in aliases for aliases in ALIASES.values())


def check_mapping(mapping: Columns) -> None:
    for ours, theirs in mapping.items():
        if ours not in ALIASES:
            near = get_close_matches(ours, ALIASES, n=1)
            hint = f"Did you mean `{near[0]}`?" if near else f"Ours are {', '.join(ALIASES)}."
            if theirs in ALIASES:
                hint = f"Our name comes first: `{{{theirs}: {ours}}}`."
            raise InputError(f"data.columns: `{ours}` is not one of our column names. {hint}")
    if ("score_chosen" in mapping) != ("score_rejected" in mapping):
        raise InputError("data.columns: map `score_chosen` and `score_rejected` together, or neither.")


def detect(names: tuple[str, ...], mapping: Columns, stage: str) -> Layout:
    """Return the columns that `stage` reads from a row with these names."""
    return _detect(names, tuple(mapping.items()), stage)


def advice(names: tuple[str, ...], *wanted: str) -> str:
    """List the columns found, and show the mapping that would name them."""
    headerless = all(name == positional_name(index) for index, name in enumerate(names))
    free = [str(index) for index in range(len(names))] if headerless else [n for n in names if not is_known(n)]
    known = {ours: name for ours in wanted for name in names if fold_name(name) in ALIASES[ours]}
    pairs = [f"{ours}: {known.get(ours) or (free.pop(0) if free else 'COLUMN')}" for ours in wanted]
    found = f"no header row that we recognise, and {len(names)} columns" if headerless else f"columns {_listing(names)}"
    return f"Found {found}. Say which is which, as in `data.columns: {{{', '.join(pairs)}}}`"


def positional_name(index: int) -> str:
    return f"column_{index}"


def _listing(names: tuple[str, ...] | list[str]) -> str:
    return ", ".join(f"`{name[:60]}`" for name in names[:30]) or "(none)"


@lru_cache(maxsize=1024)
def _detect(names: tuple[str, ...], mapping: tuple[tuple[str, str | int], ...], stage: str) -> Layout:
    layout = _mapped(names, dict(mapping))

    def find(ours: str, aliases: tuple[str, ...] | None = None, *, needed: bool = True) -> bool:
        taken = layout.values()
        found = [name for name in names if fold_name(name) in (aliases or ALIASES[ours]) and name not in taken]
        if ours not in layout and found:
            exact = [name for name in found if fold_name(name) == ours]
            if needed and len(found) > 1 and (len(exact) != 1 or ours == "prompt"):
                raise BadRow(
                    f"{_listing(found)} could each be the {ours}. Choose one, as in `data.columns: {{{ours}: {found[0]}}}`"
                )
            layout[ours] = (exact or found)[0]
        return ours in layout

    if "text" not in layout:
        paired = "completion" not in layout and find("chosen") | find("rejected")
        if "prompt" in layout or not find("messages"):
            if not (find("prompt") or find("prompt", ("input",)) or paired):
                find("text")
            elif "prompt" in layout:
                find("input")
                find("history")
        if not paired and "text" not in layout:
            find("completion", needed=stage not in ("ppo", "grpo") and "messages" not in layout)
    if "text" not in layout:
        find("system")
        find("tools")
        if stage in ("sft", "kto") and "chosen" not in layout:
            find("label")
    if stage == "reward":
        find("margin")
    else:
        layout = {ours: name for ours, name in layout.items() if ours != "margin" and not ours.startswith("score_")}
    _check_fit(layout, names, stage)
    return layout


def _mapped(names: tuple[str, ...], mapping: Columns) -> Layout:
    layout = {}
    for ours, theirs in mapping.items():
        if isinstance(theirs, int):
            found = [names[theirs]] if 0 <= theirs < len(names) else []
        else:
            found = [theirs] if theirs in names else [name for name in names if fold_name(name) == fold_name(theirs)]
        if found:
            layout[ours] = found[0]
        elif ours not in OPTIONAL:
            raise BadRow(f"`data.columns` takes {ours} from `{theirs}`, which is not there. {advice(names, ours)}")
    return layout


def _check_fit(layout: Layout, names: tuple[str, ...], stage: str) -> None:
    paired = "chosen" in layout and "rejected" in layout
    answered = "messages" in layout or ("prompt" in layout and "completion" in layout)
    if stage in ("reward", "dpo"):
        fits, needs, wanted = paired, "a chosen and a rejected answer", ("prompt", "chosen", "rejected")
    elif stage == "kto":
        fits = paired or (answered and "label" in layout)
        needs, wanted = "a prompt, an answer and a label, or a pair of answers", ("prompt", "completion", "label")
    elif stage == "sft":
        fits = answered or "chosen" in layout or "text" in layout
        needs, wanted = "a conversation, a prompt and its answer, or text", ("prompt", "completion")
    else:
        fits = any(ours in layout for ours in ("messages", "prompt", "chosen", "text"))
        needs, wanted = "a prompt", ("prompt",)
    if not fits:
        raise BadRow(
            f"the {stage} stage needs {needs}. {advice(names, *(('text',) if len(names) == 1 and stage == 'sft' and not layout else wanted))}"
        )
