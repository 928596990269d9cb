"""One module for each transport: the I/O that sends and receives a protocol's packets."""
