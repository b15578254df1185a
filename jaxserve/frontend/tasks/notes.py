"""The context of a model that thinks in chunks: its prompt, and the notes that it has written.

    head    prompt HEADER "[1] " note GAP "[2] " note ... RESUME
    note    head chunk CUE

Each fixed piece is tokenized alone, and notes stay token ids: text could split a character.
"""

import functools
from collections.abc import Sequence

from jaxserve.request import Thinking
from jaxserve.text.tokenizer.tokenizer import Tokenizer

HEADER = "What I have worked out up to now:\n\n"
GAP = "\n\n"
RESUME = "\n\nI pick the thread up again:\n"
# It stays inside the think block, or the model would address the user.
CUE = (
    "\n\nI must pause before I am done. So that I can go on later, I will write down the exact "
    "values I found, the step I am in, what I ruled out and what is left, leaving out all that "
    "my older notes say.\n\n"
)


class Notes:
    def __init__(self, tokenizer: Tokenizer, prompt_ids: Sequence[int], thinking: Thinking) -> None:
        self.count = 0
        self.head = prompt_ids
        self._tokenizer = tokenizer
        self._tags = (thinking.opening[0], thinking.close_id)
        self._encode = encode = functools.partial(tokenizer.encode, add_special_tokens=False)
        self.cue, self._resume = encode(CUE), encode(RESUME)
        opening = [*thinking.opening, *([] if thinking.opening[1:] else encode("\n"))]
        self._kept = [*prompt_ids, *([] if thinking.is_open else opening)]

    @property
    def growth(self) -> int:
        """What the next note adds to the head, beside its own tokens."""
        return len(self._kept) + len(self._label_ids) + len(self._resume) - len(self.head)

    def add(self, note: Sequence[int]) -> str:
        """-> the note as the reply's reasoning shows it."""
        text = b"".join(map(self._tokenizer.token_bytes, note)).decode(errors="replace")
        shown = "".join(self._label) + text.strip()
        self._kept += [*self._label_ids, *note]
        self.head = self._kept + self._resume
        self.count += 1
        return shown

    def cleaned(self, token_ids: Sequence[int]) -> list[int]:
        """Without special and think tokens, and empty if only white space is left."""
        tokenizer = self._tokenizer
        kept = [i for i in token_ids if not tokenizer.is_special(i) and i not in self._tags]
        return kept if any(tokenizer.token_bytes(i).strip() for i in kept) else []

    @property
    def _label(self) -> tuple[str, str]:
        return GAP if self.count else HEADER, f"[{self.count + 1}] "

    @property
    def _label_ids(self) -> list[int]:
        return [token_id for piece in self._label for token_id in self._encode(piece)]
