"""Turn rows into the token sequences of a stage, within the length limits."""

import re
from dataclasses import dataclass, field, replace

from tuner.data.chat import Chat
from tuner.data.cutting import fit_prompt, prompt_length
from tuner.data.examples import Example, Tokens
from tuner.data.rows import Message, Row, Unusable, turn
from tuner.data.templates import Rendered
from tuner.recipe.schema import RL_STAGES, Data


@dataclass
class Draft:
    """A row that is rendered and waits for the tokenizer, which is called on many rows at once."""

    row: Row
    texts: list[Rendered]


@dataclass
class Outcome:
    examples: list[Example] = field(default_factory=list)
    shortened: list[str] = field(default_factory=list)


class Overlong(Exception):
    """A row over the limits that `data.overlong` says not to cut."""


class Encoder:
    def __init__(self, chat: Chat, data: Data, stage: str) -> None:
        assert data.max_length and data.max_prompt_length, "with_lengths fills these"
        self.chat, self.data, self.stage = chat, data, stage
        self.max_length, self.max_prompt_length = data.max_length, data.max_prompt_length
        self.is_rl = stage in RL_STAGES
        self.overlong = 0  # rows that had to be cut, whether or not that worked
        self.folded: set[str] = set()  # what the template had no form for

    def draft(self, row: Row) -> Draft:
        row = self._as_prompt(row) if self.is_rl else self._as_answered(row)
        if row.text is not None:
            text = row.text.removesuffix(self.chat.tokenizer.eos_token) + self.chat.tokenizer.eos_token
            return Draft(row, [Rendered(text, [(0, len(text))])])
        if self.chat.form:
            if self.data.system is not None and not (row.prompt and row.prompt[0]["role"] == "system"):
                row = replace(row, prompt=[turn("system", self.data.system), *row.prompt])
            self.folded.update(self.chat.form.lacks(row.prompt + (row.answers or [[]])[0], row.tools))
        return Draft(row, self._render(row))

    def tokenize(self, drafts: list[Draft]) -> list[list[Tokens]]:
        batches = {
            raw: iter(
                self.chat.encode([t for d in drafts if (d.row.text is not None) == raw for t in d.texts], raw=raw)
            )
            for raw in (False, True)
        }
        return [[next(batches[draft.row.text is not None]) for _ in draft.texts] for draft in drafts]

    def finish(self, row: Row, sequences: list[Tokens], origin: str) -> Outcome:
        outcome = Outcome()
        if self.stage in ("dpo", "kto"):
            sequences = [_through_last_target(sequence) for sequence in sequences]
        if excess := self._excess(row, sequences):
            if self.data.overlong in ("drop", "error"):
                raise Overlong(excess)
            if row.text is not None and self.data.overlong is None:
                pieces = self._pieces(sequences[0])
                return Outcome([Example((piece,), origin) for piece in pieces], ["split into pieces, nothing lost"])
            self.overlong += 1
            row, sequences = self._shorten(row, sequences, outcome.shortened)
        outcome.examples = self._examples(row, sequences, origin)
        return outcome

    def _as_prompt(self, row: Row) -> Row:
        prompt = row.prompt if row.text is None else [turn("user", row.text)]
        if not any(message["content"].strip() for message in prompt if message["role"] != "system"):
            raise Unusable("no prompt")
        if words := self.data.prompt_words:
            start = re.match(rf"(\s*\S+){{0,{words}}}", prompt[-1]["content"])
            prompt = [*prompt[:-1], {**prompt[-1], "content": start.group() if start else ""}]
        return Row(prompt, tools=row.tools, columns=row.columns)

    def _as_answered(self, row: Row) -> Row:
        if row.text is not None:
            if not row.text.strip():
                raise Unusable("empty text")
            return row
        if self.stage == "sft":
            if row.label is False:
                raise Unusable("labelled as a bad answer")
            row = _through_last_answer(row)
        if not row.answers or any(answer[-1]["role"] != "assistant" for answer in row.answers):
            raise Unusable("does not end with an answer")
        if any(not answer[-1]["content"].strip() and "tool_calls" not in answer[-1] for answer in row.answers):
            raise Unusable("empty answer")
        if len(row.answers) == 2 and row.answers[0] == row.answers[1]:
            raise Unusable("chosen and rejected are the same")
        parts_early = any(answer[0]["role"] != "assistant" for answer in row.answers)
        if parts_early and self.stage != "reward":
            raise Unusable("chosen and rejected have different prompts")
        if self.stage != "reward" and not any(message["content"].strip() for message in row.prompt):
            raise Unusable("no prompt")
        if not row.prompt and not parts_early:  # a reward model can score answers alone
            return replace(row, prompt=[turn("user", "")])
        return row

    def _render(self, row: Row) -> list[Rendered]:
        if self.is_rl:
            return [Rendered(self.chat.render_prompt(row.prompt, row.tools), [])]
        texts = []
        for answer in row.answers:
            trained = [m for m in (row.prompt + answer if self.stage == "sft" else answer) if m["role"] == "assistant"]
            text = self.chat.render_answers(row.prompt + answer, row.tools, len(trained))
            spans = [span for span, message in zip(text.spans[::-1], trained[::-1], strict=False) if _counts(message)]
            texts.append(Rendered(text.text, spans[::-1]))
        return texts

    def _excess(self, row: Row, sequences: list[Tokens]) -> str | None:
        length, prompt = max(len(sequence.ids) for sequence in sequences), _prompt_size(sequences[0])
        if not self.is_rl and length > self.max_length:
            return f"{length:,} tokens, over data.max_length {self.max_length}"
        if row.text is None and prompt > self.max_prompt_length and (self.is_rl or any(sequences[0].targets)):
            return f"a prompt of {prompt:,} tokens, over data.max_prompt_length {self.max_prompt_length}"
        return None

    def _pieces(self, sequence: Tokens) -> list[Tokens]:
        """Each piece starts with a BOS, or else with the token before it, so that every token is predicted once."""
        opening = list(self.chat.opening_ids[:1])
        starts = range(1, len(sequence.ids), self.max_length - 1)
        return [
            Tokens.answer(opening or sequence.ids[start - 1 : start], sequence.ids[start : start + self.max_length - 1])
            for start in starts
        ]

    def _shorten(self, row: Row, sequences: list[Tokens], reasons: list[str]) -> tuple[Row, list[Tokens]]:
        if row.text is None and (shorter := self._with_shorter_prompt(row, sequences)):
            row, sequences = shorter, self.chat.encode(self._render(shorter))
            if self.stage in ("dpo", "kto"):
                sequences = [_through_last_target(sequence) for sequence in sequences]
            reasons.append("prompt cut")
        if not self.is_rl and any(len(sequence.ids) > self.max_length for sequence in sequences):
            sequences = [self._cut_end(sequence) for sequence in sequences]
            reasons.append("end cut")
            if len(sequences) == 2 and sequences[0].ids == sequences[1].ids:
                raise Unusable("too long: chosen and rejected differ only past the limit")
        if not self.is_rl and not all(any(sequence.targets) for sequence in sequences):
            raise Unusable("too long: no room for the answer")
        return row, sequences

    def _with_shorter_prompt(self, row: Row, sequences: list[Tokens]) -> Row | None:
        """The prompt gives way to the answer, but keeps half of the room if both are long."""
        limits = [self.max_prompt_length]
        if not self.is_rl:
            answer = max(self._first_answer_size(sequence) for sequence in sequences)
            fair = max(self.max_length - answer, self.max_length // 2)
            limits = [min(self.max_prompt_length, limit) for limit in (fair, self.max_length - 1)]
        size = len(row.prompt)
        if self.stage == "sft":  # every answer is trained, so the prompt is what comes before the first
            size = next((i for i, m in enumerate(row.prompt) if m["role"] == "assistant" and _counts(m)), size)
        if size == 0:
            return None
        for limit in limits:
            if prompt_length(self.chat, row.prompt[:size], row.tools) <= limit:
                return None
            if fitted := fit_prompt(self.chat, row.prompt[:size], row.tools, limit):
                return replace(row, prompt=fitted + row.prompt[size:])
        raise Unusable("too long: no room for the prompt's framing")

    def _first_answer_size(self, sequence: Tokens) -> int:
        rest = sequence.targets[_prompt_size(sequence) :]
        if self.stage == "sft" and False in rest and any(rest[rest.index(False) :]):
            return rest.index(False)
        return len(rest)

    def _cut_end(self, sequence: Tokens) -> Tokens:
        """A cut answer must not teach the model to stop there. A reward model, though, always reads a closed turn."""
        if len(sequence.ids) <= self.max_length:
            return sequence
        closing = list(self.chat.closing_ids) if self.stage == "reward" else []
        kept = max(self.max_length - len(closing), 0)
        return Tokens(sequence.ids[:kept] + closing, sequence.targets[:kept] + [False] * len(closing))

    def _examples(self, row: Row, sequences: list[Tokens], origin: str) -> list[Example]:
        if self.is_rl:
            prompt = row.prompt if self.chat.form else self.chat.render_prompt(row.prompt)
            if not sequences[0].ids:
                raise Unusable("no prompt")
            return [Example(tuple(sequences), origin, prompt=prompt, columns=row.columns)]
        if not all(any(sequence.targets) for sequence in sequences):
            raise Unusable("nothing to train on")
        if len(sequences) == 2 and sequences[0].ids == sequences[1].ids:
            raise Unusable("chosen and rejected are the same")
        if self.stage == "kto":
            labels = [True, False] if len(sequences) == 2 else [row.label]
            return [Example((sequence,), origin, label) for sequence, label in zip(sequences, labels, strict=True)]
        return [Example(tuple(sequences), origin, margin=row.margin)]


def _counts(message: Message) -> bool:
    return message.get("weight") != 0


def _prompt_size(sequence: Tokens) -> int:
    return sequence.targets.index(True) if True in sequence.targets else len(sequence.ids)


def _through_last_target(sequence: Tokens) -> Tokens:
    end = len(sequence.ids) - (sequence.targets[::-1].index(True) if True in sequence.targets else 0)
    return Tokens(sequence.ids[:end], sequence.targets[:end])


def _through_last_answer(row: Row) -> Row:
    """SFT takes the chosen side of a pair, and has no use for turns that nobody answered."""
    turns = row.prompt + (row.answers[0] if row.answers else [])
    last = max((index for index, message in enumerate(turns) if message["role"] == "assistant"), default=None)
    return replace(row, answers=[]) if last is None else replace(row, prompt=turns[:last], answers=[[turns[last]]])
