"""The comments that mark lines of PTX for a launch to choose their form. As they stand, the lines
are right for any launch."""

SLOT = "// atomic at slot "
"""With the slot's number after it."""
IF_STORAGE_MAY_RUN_OUT = "// if storage may run out"
