"""One module for each built-in protocol. None of them does I/O."""
