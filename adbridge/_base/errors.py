"""Every error that adbridge raises: each is an `Error` and the fitting built-in exception."""


class Error(Exception):
    """Base class of adbridge's errors."""


class ArgumentError(Error, TypeError, ValueError):
    """A call's arguments do not fit: their kind, count, shape, dtype, framework or device."""


class RuleError(Error, TypeError, ValueError):
    """A kernel, a rule or an op's declaration breaks its contract."""


class NoRuleError(Error, NotImplementedError):
    """A derivative is needed that nobody supplied."""


class ConversionError(Error, ValueError, BufferError):
    """An array cannot be handed to another library in the way that was asked for."""


class DuplicateError(Error, ValueError):
    """A name or a rule is claimed twice."""


class UnknownOpError(Error, KeyError):
    """The registry has no op of that name."""

    __str__ = Exception.__str__  # KeyError would print the message in quotes


class MissingDependencyError(Error, ImportError):
    """An optional package is needed and not installed."""


class CompileError(Error, RuntimeError):
    """A kernel's source cannot be compiled, or cannot run on this device."""


class OutOfBoundsError(Error, IndexError):
    """A kernel reached outside one of its arrays."""


class RaceError(Error, RuntimeError):
    """Two threads of a kernel used one element with nothing to order them."""


class NonFiniteError(Error, FloatingPointError):
    """In checked mode, a kernel's derivative has a NaN or an infinity that it was not given."""


class DeviceAssertionError(Error, RuntimeError):
    """An `assert` in a kernel failed, or the kernel trapped."""
