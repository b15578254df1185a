"""Tell an answer's content from the markup of its calls, as it arrives."""

import bisect

from jaxserve.request import CallStart


class ContentSplitter:
    """Markup runs from the space before the first call's tag to the answer's end."""

    def __init__(self, start: CallStart, max_space: float = float("inf")) -> None:
        """Space is held back until it is known what follows, up to `max_space` characters."""
        self.has_markup = False
        self._start, self._max_space = start, max_space
        self._has_content = False
        self._space: list[str] = []  # that may stand before the tag
        self._tag = ""  # what may be the start of it

    def feed(self, text: str, *, is_last: bool = False) -> tuple[str, str]:
        """-> what is now known to be content, and markup."""
        if self.has_markup:
            return "", text
        content: list[str] = []
        for count, character in enumerate(text, 1):
            self._tag += character
            while self._tag and not (self._may_call and self._nearest.startswith(self._tag)):
                first, self._tag = self._tag[0], self._tag[1:]
                self._space.append(first)
                if not (self._may_call and first.isspace() and len(self._space) <= self._max_space):
                    content += self._space
                    self._space, self._has_content = [], self._has_content or not first.isspace()
            if self._tag and self._tag == self._nearest:
                self.has_markup = True
                return "".join(content), "".join([*self._space, self._tag, text[count:]])
        return "".join([*content, *self._space, self._tag] if is_last else content), ""

    @property
    def _nearest(self) -> str:
        """The tag that starts with what is held, if any does."""
        tags = self._start.tags
        return tags[min(bisect.bisect_left(tags, self._tag), len(tags) - 1)]

    @property
    def _may_call(self) -> bool:
        return not (self._has_content and self._start.excludes_content)
