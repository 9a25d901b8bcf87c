"""Text in and text out. This needs `tokenizers` and `jinja2`, and for a name on the hub `huggingface_hub`."""

from tilefuse.text._generator import Reply, TextGenerator

__all__ = ["Reply", "TextGenerator"]

Reply.__module__ = TextGenerator.__module__ = __name__
