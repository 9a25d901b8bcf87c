"""Text in and text out. Schemas, grammars and tools need `llguidance`, which the extra `serve` brings."""

from tilefuse.text._generator import TextGenerator
from tilefuse.text._replies import Reply
from tilefuse.text._tools import ToolCall

__all__ = ["Reply", "TextGenerator", "ToolCall"]

Reply.__module__ = TextGenerator.__module__ = ToolCall.__module__ = __name__
