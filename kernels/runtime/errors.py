"""The errors that the argument checks raise, before anything has been launched."""


class ArgumentError(Exception):
    """An argument failed a check, as opposed to an internal error of this library."""


class ArgumentTypeError(ArgumentError, TypeError):
    pass


class ArgumentValueError(ArgumentError, ValueError):
    pass


class UnsupportedError(Exception):
    """A valid configuration that the kernels do not support. Adapters fall back on it alone."""


class UnsupportedTypeError(UnsupportedError, ArgumentTypeError):
    pass


class UnsupportedValueError(UnsupportedError, ArgumentValueError):
    pass
