"""A call, its derivatives and its batched forms, and how one is run. No framework is known here."""
