"""The one form of a chat. Every dialect is read into it, and every template is written from it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from minilora.chat.values import map_leaves
from minilora.system.disk import Json

Escape = Callable[[str], str]  # makes the spelling of a special token plain text
Remarks = list[str]  # what the user is to be told of a row, such as that it was cut


class ToolCall(NamedTuple):
    name: str
    arguments: Json
    id: str = ""


@dataclass(slots=True)
class Turn:
    role: str  # system, user, assistant or tool
    text: str = ""
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    is_context: bool = False  # It belongs to the prompt, even if the assistant said it.
    is_excluded: bool = False  # The user marked it as not to be trained.
    extras: Json = field(default_factory=dict)  # other fields, which a template may use

    @property
    def is_answer(self) -> bool:
        return self.role == "assistant" and bool(self.text.strip() or self.reasoning or self.calls)

    def escape(self, escape: Escape) -> None:
        self.text = escape(self.text)
        self.reasoning = escape(self.reasoning)
        if self.calls or self.extras:
            self.calls = tuple(map(ToolCall._make, map_leaves(self.calls, str, escape)))
            self.extras = map_leaves(self.extras, str, escape)


@dataclass(slots=True)
class Conversation:
    turns: list[Turn]
    tools: list[Json] | None = None  # each as OpenAI writes it

    @property
    def system(self) -> str:
        return self.turns[0].text if self.turns and self.turns[0].role == "system" else ""

    def with_system(self, text: str) -> "Conversation":
        """A system turn of its own wins."""
        if not text or any(turn.role == "system" for turn in self.turns):
            return self
        return Conversation([Turn("system", text), *self.turns], self.tools)


@dataclass(frozen=True)
class Shared:
    """What all of a run's chats had in common, and so what a new prompt needs around it."""

    system: str = ""
    tools: list[Json] | None = None
    thinking: bool = False  # whether any answer had reasoning

    def after(self, earlier: "Shared") -> "Shared":
        """Rows that bring none of their own were trained with an earlier adapter's."""
        return Shared(
            self.system or earlier.system,
            self.tools or earlier.tools,
            self.thinking or earlier.thinking,
        )

    def narrowed(self, other: "Shared") -> "Shared":
        return Shared(
            self.system if self.system == other.system else "",
            self.tools if self.tools == other.tools else None,
            self.thinking or other.thinking,
        )
