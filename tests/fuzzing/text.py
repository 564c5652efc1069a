"""What the grammar builds kernels from."""


class Text:
    """An expression or a statement in both languages."""

    def __init__(self, c, python=None):
        self.c, self.python = c, c if python is None else python
